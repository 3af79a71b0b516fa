"""Hand-written decoding loops: the body becomes one engine, which is replayed with its state on the GPU."""
