"""Running an engine, or its graph on ONNX Runtime. Only torch_memory imports torch."""
