"""Synthetic faces, laid out as VGGFace2 is: input of any size for the demo, tests and benchmarks."""
