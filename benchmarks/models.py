"""Full-size architectures with seeded random weights, scaled so that activations stay in float16's range."""

import timm
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision import models


def _rescaled(model, gain):
    for layer in model.modules():
        if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Linear)):
            nn.init.normal_(layer.weight, std=gain * layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.ConvTranspose1d):
            nn.init.normal_(layer.weight, std=gain * (layer.weight[:, 0].numel() / layer.stride[0]) ** -0.5)
    return model


def _vit():
    model = models.vit_b_16()
    _rescaled(model.heads, 1.0)  # torchvision starts it at zero.
    return model


def _with_biases(model):
    """The biases keep the signal from dying out, at a gain at which rounding errors do not grow from layer to layer."""
    model = _rescaled(model, 1.0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.bias)
    return model


def _detector(classes=11):
    model = _rescaled(models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=classes), 1.0)
    _rescaled(model.rpn.head, 0.5)
    _rescaled(model.roi_heads.box_predictor.cls_score, 3.0)
    return model


def _detr():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, num_labels=91))
    _rescaled(model.model.backbone, 1.0)
    return model


def _graph_network(name, **options):
    import torch_geometric.nn

    return getattr(torch_geometric.nn, name)(128, 128, 3, **options)


def _unet():
    import diffusers

    return diffusers.UNet2DModel(sample_size=64)


def _transformer(name, configuration, **settings):
    return lambda: getattr(transformers, name)(getattr(transformers, configuration)(**settings))


def _images(batch, side=224):
    return (torch.randn(batch, 3, side, side),)


def _graph(nodes, edges):
    return torch.randn(nodes, 128), torch.randint(nodes, (2, edges))


def _sound(batch, samples):
    return (torch.randn(batch, samples),)


def _picture(height, width):
    return ([torch.rand(3, height, width)],)


def _tokens(batch, length, vocabulary=30_000):
    return torch.randint(1, vocabulary, (batch, length)), torch.ones(batch, length, dtype=torch.long)


MODELS = {
    "resnet50": (lambda: _rescaled(models.resnet50(), 1.0), _images),
    "mobilenet_v3_large": (lambda: _with_biases(models.mobilenet_v3_large()), _images),
    "convnext_tiny": (models.convnext_tiny, _images),
    "efficientnet_b0": (lambda: _with_biases(models.efficientnet_b0()), _images),
    "gpt2": (
        lambda: transformers.GPT2Model(transformers.GPT2Config(use_cache=False)),
        lambda *size: _tokens(*size)[:1],
    ),
    "whisper_tiny_encoder": (
        lambda: transformers.WhisperModel(transformers.WhisperConfig(decoder_layers=0)).encoder,
        lambda batch: (torch.randn(batch, 80, 3000),),
    ),
    "vit_b_16": (_vit, _images),
    "bert": (lambda: transformers.BertModel(transformers.BertConfig()), _tokens),
    "hifigan": (
        lambda: _rescaled(transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), 0.7),
        lambda frames: (torch.randn(1, frames, 80),),
    ),
    "faster_rcnn": (_detector, _picture),
    "faster_rcnn_91": (lambda: _detector(91), _picture),
    "vits": (
        lambda: _rescaled(
            transformers.VitsModel(transformers.VitsConfig(noise_scale=0.0, noise_scale_duration=0.0)), 0.5
        ),
        lambda length: _tokens(1, length, 38),
    ),
    "convnextv2_tiny": (lambda: timm.create_model("convnextv2_tiny"), _images),
    "dac_decoder": (
        lambda: _rescaled(transformers.DacModel(transformers.DacConfig()).decoder, 0.5),
        lambda batch, frames: (torch.randn(batch, 1024, frames),),
    ),
    "deberta_v3_base": (
        _transformer(
            "DebertaV2Model",
            "DebertaV2Config",
            hidden_size=768,
            num_hidden_layers=12,
            num_attention_heads=12,
            intermediate_size=3072,
            relative_attention=True,
            position_buckets=256,
            pos_att_type=["p2c", "c2p"],
            share_att_key=True,
            position_biased_input=False,
        ),
        _tokens,
    ),
    "deeplabv3_resnet50": (
        lambda: _rescaled(models.segmentation.deeplabv3_resnet50(weights_backbone=None), 1.0),
        _images,
    ),
    "densenet121": (lambda: _rescaled(models.densenet121(), 1.4), _images),
    "detr": (_detr, _images),
    "electra_small": (_transformer("ElectraModel", "ElectraConfig"), _tokens),
    "graph_attention": (lambda: _graph_network("GAT", heads=4), _graph),
    "graph_sage": (lambda: _graph_network("GraphSAGE"), _graph),
    "hubert": (_transformer("HubertModel", "HubertConfig"), _sound),
    "regnet_y_1_6gf": (lambda: _rescaled(models.regnet_y_1_6gf(), 1.2), _images),
    "segformer_b0": (_transformer("SegformerForSemanticSegmentation", "SegformerConfig", num_labels=150), _images),
    "swin_t": (models.swin_t, _images),
    "t5_small_encoder": (_transformer("T5EncoderModel", "T5Config"), _tokens),
    "unet": (_unet, lambda batch, side: (*_images(batch, side), torch.randint(1000, (batch,)))),
    "univnet": (
        _transformer("UnivNetModel", "UnivNetConfig"),
        lambda batch, frames: (torch.randn(batch, frames, 100), torch.randn(batch, frames, 64)),
    ),
    "wavlm": (_transformer("WavLMForCTC", "WavLMConfig"), _sound),
    "yolos_small": (
        _transformer(
            "YolosForObjectDetection",
            "YolosConfig",
            hidden_size=384,
            num_attention_heads=6,
            intermediate_size=1536,
            num_labels=91,
        ),
        _images,
    ),
}


def make(name, dtype, device="cuda"):
    """The model, and a function from sizes to arguments."""
    build, draw = MODELS[name]
    torch.manual_seed(0)

    def placed(value):
        if isinstance(value, (tuple, list)):
            return type(value)(map(placed, value))
        return value.to(device, dtype if value.is_floating_point() else None)

    return build().eval().requires_grad_(False).to(device, dtype), lambda *sizes: placed(draw(*sizes))


def first(output):
    """The main tensor of a result."""
    return tree_leaves(output)[0]
