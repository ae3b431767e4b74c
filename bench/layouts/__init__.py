"""Synthetic faces in the layouts of MS1M and UFPR, for the benchmarks and the tests."""
