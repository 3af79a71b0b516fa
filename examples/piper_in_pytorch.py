"""A Piper voice is a VITS model. This loads a medium-quality one's weights into Hugging Face's `VitsModel`."""

import re

import onnx
import torch
import transformers
from torch import nn

KERNELS, DILATIONS = [3, 5, 7], [[1, 2], [2, 6], [3, 12]]
RENAMES = [
    (r"^enc_p\.encoder\.attn_layers\.(\d+)", r"text_encoder.encoder.layers.\1.attention"),
    (r"^enc_p\.encoder\.norm_layers_1\.(\d+)", r"text_encoder.encoder.layers.\1.layer_norm"),
    (r"^enc_p\.encoder\.norm_layers_2\.(\d+)", r"text_encoder.encoder.layers.\1.final_layer_norm"),
    (r"^enc_p\.encoder\.ffn_layers\.(\d+)", r"text_encoder.encoder.layers.\1.feed_forward"),
    (r"^enc_p\.proj", "text_encoder.project"),
    (r"conv_o\.", "out_proj."),
    (r"conv_([qkv])\.", r"\1_proj."),
    (r"^dp\.flows\.0\.m", "duration_predictor.flows.0.translate"),
    (r"^dp\.flows\.(\d+)", lambda match: f"dp.flows.{(int(match[1]) + 1) // 2}"),
    (r"^flow\.flows\.(\d+)", lambda match: f"flow.flows.{int(match[1]) // 2}"),
    (r"\.convs\.(?=convs_|norms_)", ".conv_dds."),
    (r"convs_sep", "convs_dilated"),
    (r"convs_1x1", "convs_pointwise"),
    (r"\.(pre|proj|post)\.", r".conv_\1."),
    (r"\.enc\.", ".wavenet."),
    (r"^dp\.", "duration_predictor."),
    (r"^dec\.ups", "dec.upsampler"),
    (r"^dec\.", "decoder."),
    (r"gamma$", "weight"),
    (r"beta$", "bias"),
]


class LightBlock(nn.Module):
    """HiFi-GAN's lighter residual block, which Piper uses and Hugging Face lacks."""

    def __init__(self, channels, kernel, dilations):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(channels, channels, kernel, 1, d * (kernel // 2), d) for d in dilations)

    def forward(self, x):
        for conv in self.convs:
            x = x + conv(nn.functional.leaky_relu(x, 0.1))
        return x


def load_vits(path):
    graph = onnx.load(path).graph
    tensors = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    for node in graph.node:  # Export left some weights without their names; their place in the graph tells them.
        if node.op_type == "Conv" and node.input[1].startswith("onnx::"):
            tensors[node.input[2].replace("bias", "weight")] = tensors.pop(node.input[1])
        elif node.op_type == "Exp" and node.input[0] in tensors:
            tensors["duration_predictor.flows.0.log_scale"] = -tensors.pop(node.input[0])
        elif node.op_type == "Gather" and node.input[1] == "input":
            tensors["text_encoder.embed_tokens.weight"] = tensors.pop(node.input[0])
    config = transformers.VitsConfig(
        vocab_size=len(tensors["text_encoder.embed_tokens.weight"]),
        upsample_initial_channel=256,
        upsample_rates=[8, 8, 4],
        upsample_kernel_sizes=[16, 16, 8],
        resblock_kernel_sizes=KERNELS,
    )
    model = transformers.VitsModel(config)
    blocks = (LightBlock(width, *shape) for width in (128, 64, 32) for shape in zip(KERNELS, DILATIONS, strict=True))
    model.decoder.resblocks = nn.ModuleList(blocks)
    for layer in list(model.modules()):
        if nn.utils.parametrize.is_parametrized(layer):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
    state = model.state_dict()
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        state[name].copy_(tensor.view_as(state[name]))
    return model.eval()
