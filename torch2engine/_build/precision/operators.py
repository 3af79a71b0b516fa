"""How each operator stands to reduced precision. One that is not named here stays in float32."""

SEEN_MAXIMUM = "t2e.seen_maximum"  # In a reduced node's metadata, the absolute maximum that the samples gave it.

# These only move numbers, so their results lie in their operands' range.
MOVES = frozenset(
    {
        *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Tile", "Concat", "Split"),
        *("Slice", "Gather", "GatherElements", "GatherND", "Pad", "Where", "DepthToSpace", "SpaceToDepth", "MaxPool"),
        "ScatterElements",
    }
)
# These take the type of what comes in. Not Erf and Gelu, which TensorRT computes in float32 anyway.
FOLLOWERS = MOVES | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softmax", "AveragePool", "Resize"),
}
NORMS = frozenset(
    {f"{kind}Normalization" for kind in ("Layer", "Instance", "Group", "RMS", "Lp", "Batch", "MeanVariance")} | {"LRN"}
)
REDUCTIONS = frozenset(
    {f"Reduce{kind}" for kind in ("Sum", "Mean", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")}
    | {"GlobalAveragePool", "CumSum", "LogSoftmax"}
)
# Their results span many orders of magnitude, which the samples need not show.
STEEP = frozenset({"Pow", "Sqrt", "Reciprocal", "Exp", "Log"})
# Their results are moderate, however large their operands.
SATURATING = frozenset({"Softmax", "Sigmoid", "Tanh", "Exp", "Attention"})

ROUNDINGS = frozenset({"Floor", "Ceil", "Round"})
SELECTIONS = frozenset({"TopK", "ArgMax", "ArgMin", "NonMaxSuppression"})
COMPARISONS = frozenset({"Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"})
# The operands that are positions, angles or ranks, in which a small error has a large effect.
EXACT_OPERANDS = {
    **dict.fromkeys((*ROUNDINGS, "TopK", "ArgMax", "ArgMin", "Sin", "Cos", "Tan"), (0,)),
    **dict.fromkeys((*COMPARISONS, "Mod", "NonMaxSuppression"), (0, 1)),
    **dict.fromkeys(("GridSample", "RoiAlign"), (1,)),
    "DeformConv": (2,),
    "Range": (0, 1, 2),
}
