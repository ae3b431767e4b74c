"""Benchmarks of each stage beside its baselines: python -m bench."""
