"""What every package builds on: files, records, threads and progress."""
