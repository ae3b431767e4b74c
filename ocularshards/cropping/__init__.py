"""From a photo and its landmarks to aligned crops."""
