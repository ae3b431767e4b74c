"""Measuring the fused kernels' tile sizes and algorithms on the card at hand."""
