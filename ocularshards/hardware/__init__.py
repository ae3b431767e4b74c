"""The processor, the GPUs, and the two libraries that run networks on them."""
