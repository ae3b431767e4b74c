"""One training step, and the fastest route that it can take."""
