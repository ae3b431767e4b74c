"""What an evaluation writes for people to read."""
