"""From a PyTorch module to a raw ONNX graph."""
