"""Full-size architectures with seeded random weights, scaled so that activations stay in float16's range."""

import torch
import transformers
from torch import nn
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


def _images(batch):
    return (torch.randn(batch, 3, 224, 224),)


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
    return output if isinstance(output, torch.Tensor) else first(output[0])
