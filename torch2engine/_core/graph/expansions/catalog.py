"""Every expansion, by domain and operator."""

from __future__ import annotations

from . import attention, fused, normalization, plugins, quantized
from .apply import Table

# ONNX Runtime runs these, so the original graph is the reference that their expansions are verified against.
RUNTIME_OPERATORS: Table = {
    **{
        ("com.microsoft", operator): expansion
        for module in (attention, fused, normalization, quantized)
        for operator, expansion in module.EXPANSIONS.items()
    },
    ("", "LayerNormalization"): normalization.layer_norm,  # ONNX Runtime writes it at opsets that lack it.
    ("", "SimplifiedLayerNormalization"): normalization.rms_norm,
}

# Only a plugin library runs these.
PLUGIN_OPERATORS: Table = {
    **{(domain, "EfficientNMS_TRT"): plugins.efficient_nms for domain in ("", "TRT", "trt", "trt.plugins")},
    **{(domain, name): expansion for domain in ("mmcv", "mmdeploy") for name, expansion in plugins.MMCV.items()},
}
