"""Classes of ONNX operators that several layers of the package need."""

# Matmuls, convolutions, and the operators that are made of them. They hold nearly all of a model's FLOPs.
COMPUTE_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN"})
