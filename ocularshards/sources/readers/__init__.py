"""Readers of containers and tables. They know file formats, and no data set."""
