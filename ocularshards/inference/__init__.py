"""Using a trained model: descriptors, similarity, decisions and export."""
