"""The CUDA driver, the choice of a GPU, and the TensorRT variants."""
