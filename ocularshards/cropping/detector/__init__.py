"""Face detection: the search for a face, and the network."""
