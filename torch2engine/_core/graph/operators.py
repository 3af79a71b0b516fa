"""Classes of ONNX operators that several layers of the package need."""

RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
# Matmuls, convolutions, and the operators that are made of them. They hold nearly all of a model's FLOPs.
COMPUTE_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", *RECURRENT})

# The entry in a graph's rewrites which says that it rounds as a quantized model does, though it has no Q/DQ nodes.
QUANTIZED_IN_FLOAT = "quantized_in_float"
