"""Synthetic faces, laid out as the real data sets are: input of any size for the demo, tests and benchmarks."""
