"""The code that writes, pushes, reads and verifies sets of shards."""
