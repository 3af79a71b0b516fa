"""The manual's recipes in float16, with seeded random weights, and tokenizers and configurations made in code."""

import os
import string
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODE = "reduce-overhead"
WORDS = [first + second for first in string.ascii_lowercase for second in string.ascii_lowercase]
TINY_BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@dataclass
class Recipe:
    """`call(input)` is the user's call, and gives its result as numbers. `run` shows neither of the two `inputs`.

    `compile` applies torch.compile to the program, as its library advises.
    """

    target: Any
    run: Callable[[], Any]
    call: Callable[[Any], Any]
    inputs: tuple[Any, Any]
    compile: Callable[[], Any]


def sentence(words):
    return " ".join(WORDS[index] for index in torch.randint(len(WORDS), (words,)))


def picture(height, width):
    """Smooth patches of colour. In noise, all places would look alike to a model."""
    patches = nn.functional.interpolate(torch.rand(1, 3, 12, 12), (height, width), mode="bilinear")
    return np.ascontiguousarray((255 * patches[0]).byte().permute(1, 2, 0).numpy())


def bert_tokenizer():
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def text_classification(small):
    import transformers as hf

    sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "initializer_range": 0.2} if small else {}
    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**{"initializer_range": 0.04, **sizes}))
    model.classifier.bias.data = torch.tensor([1.0, -1.0])  # Logits near zero would be mostly rounding error.
    pipe = hf.pipeline("text-classification", model.eval().half(), tokenizer=bert_tokenizer(), device=DEVICE)
    short, long = sentence(1), [sentence(120 - 10 * index) for index in range(8)]

    def classify(texts):
        return [each["score"] for each in pipe(texts, batch_size=8)]

    inputs = tuple([sentence(words) for words in (40, 12, 25, 31)] for _ in range(2))
    return Recipe(pipe, lambda: (classify([short]), classify(long)), classify, inputs, lambda: model.compile(mode=MODE))


def object_detection(small):
    import transformers as hf
    from PIL import Image

    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4} if small else {}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1} if small else {}
    backbone = hf.ResNetConfig(out_features=["stage4"], **stages)
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_labels=91, init_std=0.06, **sizes))
    for layer in model.modules():  # So that the signal stays in float16's range.
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    size = {"size": {"shortest_edge": 64, "longest_edge": 128}} if small else {}
    processor = hf.DetrImageProcessor(**size)
    pipe = hf.pipeline("object-detection", model.eval().half(), image_processor=processor, device=DEVICE)
    wide, tall, *inputs = (Image.fromarray(picture(*size)) for size in [(360, 640), (640, 360), *[(480, 640)] * 2])

    def detect(image):
        return [each["score"] for each in pipe(image, threshold=0.0)]

    return Recipe(pipe, lambda: (detect(wide), detect(tall)), detect, tuple(inputs), lambda: model.compile(mode=MODE))


def sentence_transformers(small):
    import transformers as hf
    from sentence_transformers import SentenceTransformer

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    with tempfile.TemporaryDirectory() as folder:
        bert_tokenizer().save_pretrained(folder)
        hf.BertModel(hf.BertConfig(**(TINY_BERT if small else sizes))).save_pretrained(folder)
        model = SentenceTransformer(folder, device=DEVICE, local_files_only=True).half()
    short, long = [sentence(1)], [sentence(120 - 3 * index) for index in range(32)]
    inputs = tuple([sentence(10 + 2 * index) for index in range(16)] for _ in range(2))

    def run():
        return model.encode(short), model.encode(long)

    return Recipe(model, run, model.encode, inputs, lambda: model.compile(mode=MODE))


def yolo(small):
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=tempfile.gettempdir())
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    for layer in model.model.modules():  # The statistics of one picture keep the signal from dying out.
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.ones_(layer.bias)
            nn.init.constant_(layer.weight, 0.5)  # Otherwise the random layers amplify rounding errors.
    with torch.no_grad():
        model.model.train()(torch.from_numpy(picture(480, 640)).permute(2, 0, 1)[None] / 255)
    for branch in model.model.model[-1].cv3:
        nn.init.constant_(branch[-1].bias, -4.0)
    options = {"imgsz": 128 if small else 640, "quantize": 16, "device": DEVICE, "verbose": False, "max_det": 300}
    wide, tall, *inputs = (picture(*size) for size in [(360, 640), (640, 360), *[(480, 640)] * 2])
    # Keep about as many candidates as a trained model does.
    lowest = min(model.predict(image, conf=0.0, iou=1.0, **options)[0].boxes.conf[-1] for image in inputs)
    options.update(conf=float(lowest), max_det=10)

    def detect(image):
        return model.predict(image, **options)[0].boxes.conf.tolist()

    def compile():
        model.predictor, options["compile"] = None, MODE

    return Recipe(model, lambda: (detect(wide), detect(tall)), detect, tuple(inputs), compile)


def stable_diffusion(small):
    import diffusers
    import transformers as hf

    text = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
    unet = {"sample_size": 64, "cross_attention_dim": 768}
    vae = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    if small:
        text, vae = TINY_BERT, {"block_out_channels": (32, 32)}
        unet = {"sample_size": 8, "cross_attention_dim": 32, "block_out_channels": (32,), "layers_per_block": 1}
        unet.update(down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",))
    count = len(vae["block_out_channels"])
    vae.update(down_block_types=("DownEncoderBlock2D",) * count, up_block_types=("UpDecoderBlock2D",) * count)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    tokens = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    with torch.device(DEVICE):
        models = {
            "text_encoder": hf.CLIPTextModel(hf.CLIPTextConfig(**text, eos_token_id=len(tokens) - 1)),
            "unet": diffusers.UNet2DConditionModel(**unet),
            "vae": diffusers.AutoencoderKL(**vae),
        }
    pipe = diffusers.StableDiffusionPipeline(
        **{name: model.eval().half() for name, model in models.items()},
        tokenizer=hf.CLIPTokenizer(vocab=tokens, merges=[], model_max_length=77),
        scheduler=diffusers.PNDMScheduler(**betas, skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)

    def draw(request, steps=20):
        prompt, seed = request
        image = pipe(prompt, num_inference_steps=steps, generator=torch.Generator().manual_seed(seed)).images[0]
        return np.asarray(image)

    def compile():
        pipe.unet.compile(mode=MODE)
        pipe.vae.decode = torch.compile(pipe.vae.decode, mode=MODE)

    return Recipe(pipe, lambda: draw(("a cat", 0), 2), draw, (("a dog on a beach", 1), ("a lighthouse", 2)), compile)


def emformer(small):
    from torchaudio.models import Emformer

    width, layers = (32, 2) if small else (512, 20)
    contexts = {"left_context_length": 30, "right_context_length": 1, "activation": "gelu"}
    model = Emformer(width, 8, 4 * width, layers, 4, **contexts).eval().to(DEVICE, torch.half)
    lengths = torch.tensor([5], device=DEVICE)
    # What `state=None` stands for, which torchaudio would make in float32.
    first = [layer._init_state(1, DEVICE) for layer in model.emformer_layers]
    first = [[each.half() if each.is_floating_point() else each for each in layer] for layer in first]

    @torch.no_grad()
    def listen(chunks):
        state, outputs = [list(layer) for layer in first], []
        for chunk in chunks:
            output, _, state = model.infer(chunk, lengths, state)
            outputs.append(output)
        return torch.cat(outputs).cpu()

    def compile():  # Its state is its own earlier output, which a CUDA graph's next replay would overwrite.
        model.infer = torch.compile(model.infer)

    shown, *inputs = (torch.randn(count, 1, 5, width).to(DEVICE, torch.half) for count in (40, 100, 100))
    return Recipe(model, lambda: listen(shown), listen, tuple(inputs), compile)


RECIPES = {
    text_classification: "DistilBERT, 4 texts of up to 42 tokens",
    object_detection: "DETR ResNet-50, a 640 by 480 picture",
    sentence_transformers: "MiniLM-L6's size, 16 texts of up to 42 tokens",
    yolo: "YOLO11n, a 640 by 480 picture",
    stable_diffusion: "Stable Diffusion 1.5's size, 512 by 512, 20 steps",
    emformer: "Emformer with 20 layers, a stream of 100 chunks",
}
