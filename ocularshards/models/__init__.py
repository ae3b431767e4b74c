"""The networks, their heads, their files, and fused kernels for training them."""
