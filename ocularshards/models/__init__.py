"""The backbones, the heads, and model files."""
