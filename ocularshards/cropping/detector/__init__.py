"""Face detection: the search for a face, the network, and the edits to its ONNX graph."""
