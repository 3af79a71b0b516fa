"""The recipes of the manual, at small sizes and with random weights. The slow ones load pretrained models."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import torch2engine as t2e

from ...helpers import DEVICE, QUICK, assert_same
from .test_accelerate import counted

slow = pytest.mark.slow


def assert_accelerates(target, run, unseen, tolerance=2e-3, **options):
    """`unseen` gives the same result afterwards, with at most 5% of its layers left in PyTorch."""
    expected, layers = counted(unseen)
    engines = t2e.accelerate(target, run, precision="fp32", cache=False, **{**QUICK, **options})
    actual, left = counted(unseen)
    assert_same(expected, actual, tolerance)
    assert left <= 0.05 * layers and not engines.report.missed


def picture(height, width):
    return np.random.default_rng(0).integers(0, 255, (height, width, 3), np.uint8)


@pytest.fixture
def bert(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "dull", "film"]
    hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = hf.BertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(
    "name", ["", pytest.param("distilbert/distilbert-base-uncased-finetuned-sst-2-english", marks=slow)]
)
def test_text_classification(bert, name):
    pipe = hf.pipeline("text-classification", name or bert, device=DEVICE)

    def run():
        return pipe("good"), pipe(["a dull film " * 20, "good"], batch_size=2)

    assert_accelerates(pipe, run, lambda: [each["score"] for each in pipe(["a good film", "dull"], batch_size=2)])


def test_a_converted_model_stands_in_inside_a_pipeline_after_loading_too(bert, tmp_path):
    pipe = hf.pipeline("text-classification", bert, device=DEVICE)
    samples = [pipe.tokenizer(text, return_tensors="pt").to(DEVICE) for text in ("good", "a dull film " * 5)]
    fast = t2e.convert(pipe.model, samples=samples, precision="fp32", **QUICK)
    fast.save(tmp_path / "bert.t2e")
    (expected,) = pipe("a good film")
    for model in (fast, t2e.load(tmp_path / "bert.t2e", backend=QUICK["backend"])):
        (actual,) = hf.pipeline("text-classification", model, tokenizer=pipe.tokenizer, device=DEVICE)("a good film")
        assert actual == {**expected, "score": pytest.approx(expected["score"], rel=2e-3)}


@pytest.mark.parametrize("name", ["", pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=slow)])
def test_sentence_transformers(bert, name):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(name or bert, device=DEVICE)

    def run():
        return model.encode(["good"]), model.encode(["a dull film " * 20, "good", "a"])

    assert_accelerates(model, run, lambda: model.encode(["a good film", "dull"]))


@slow
def test_object_detection():
    stages = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "out_features": ["stage4"]}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))}
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(embedding_size=8, **stages), d_model=32, **sizes)
    processor = hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128})
    pipe = hf.pipeline("object-detection", hf.DetrForObjectDetection(config), image_processor=processor, device=DEVICE)
    pipe.model.eval()

    def detect(height, width):
        return [each["score"] for each in pipe(Image.fromarray(picture(height, width)), threshold=0.0)]

    assert_accelerates(pipe, lambda: (detect(50, 100), detect(100, 50)), lambda: detect(70, 100))


@slow
def test_yolo(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    model = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")

    def detect(height, width):
        return model.predict(picture(height, width), imgsz=128, conf=1e-5, verbose=False)[0].boxes.conf

    assert_accelerates(model, lambda: (detect(100, 200), detect(200, 100)), lambda: detect(150, 200))


@slow
def test_stable_diffusion():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (32,), "layers_per_block": 1, "cross_attention_dim": 16}
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipe = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        unet=diffusers.UNet2DConditionModel(**blocks, **sizes).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **absent,
    ).to(DEVICE)
    first, second = torch.randn(2, 1, 7, 16, device=DEVICE)

    def draw(prompt, steps):
        texts = {"prompt_embeds": prompt, "negative_prompt_embeds": prompt * 0}
        return pipe(**texts, num_inference_steps=steps, output_type="pt", generator=torch.Generator().manual_seed(0))[0]

    assert_accelerates(pipe, lambda: draw(first, 3), lambda: draw(second, 5))


@slow
def test_a_long_stream_through_emformer():
    contexts = {"left_context_length": 8, "right_context_length": 1, "max_memory_size": 2}
    model = pytest.importorskip("torchaudio").models.Emformer(32, 2, 64, 2, 4, **contexts).eval().to(DEVICE)
    chunks, lengths = torch.randn(1000, 1, 5, 32, device=DEVICE), torch.tensor([5], device=DEVICE)

    @torch.no_grad()
    def listen(chunks):
        state = None
        for chunk in chunks:
            output, _, state = model.infer(chunk, lengths, state)
        return output

    assert_accelerates(model, lambda: listen(chunks[:6]), lambda: listen(chunks), backend="auto", simplify=True)


@slow
@pytest.mark.parametrize(
    ("kind", "name", "text"),
    [
        (hf.AutoModelForCausalLM, "openai-community/gpt2", "The lighthouse keeper climbed the stairs and"),
        (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", "translate English to German: The house is very old."),
    ],
)
def test_pretrained_models_give_pytorchs_tokens(kind, name, text):
    model, tokenizer = kind.from_pretrained(name).to(DEVICE), hf.AutoTokenizer.from_pretrained(name)

    def write(text, new):
        return model.generate(**tokenizer(text, return_tensors="pt").to(DEVICE), max_new_tokens=new)

    assert_accelerates(model, lambda: write("Say it once more. " * 5, 4), lambda: write(text, 30), max_tokens=64)
