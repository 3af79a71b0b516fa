"""Running an engine, or its graph on ONNX Runtime. Only `pytorch` imports torch."""
