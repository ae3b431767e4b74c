"""The shard format: write it, open it, verify it."""
