"""`generate` for families that the code has no knowledge of."""

import copy
import functools

import pytest
import torch
import transformers as hf

import torch2engine as t2e

from ...helpers import DEVICE, QUICK, assert_same
from .test_accelerate import counted
from .test_generation import COMMON, accelerated, assert_generates, lean_steps  # noqa: F401

pytestmark = pytest.mark.slow

PLAIN = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
PLAIN.update(COMMON, initializer_range=0.3)
GROUPED = {**PLAIN, "num_key_value_heads": 2}
MIXED = {**GROUPED, "sliding_window": 5, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
SIDES = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
PAIRED = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()}
PAIRED.update(COMMON, d_model=32, init_std=0.3, decoder_start_token_id=1)
FAMILIES = {
    "qwen2": {**GROUPED, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gemma": {**GROUPED, "head_dim": 8},
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "phi3": GROUPED,
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "gpt_neox": PLAIN,
    "falcon": PLAIN,
    "opt": {**PLAIN, "ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    # It places its window by the length of the keys.
    "gpt_neo": {**PLAIN, "window_size": 5, "attention_types": [[["global", "local"], 1]]},
    "marian": PAIRED,
    "pegasus": PAIRED,
    "m2m_100": PAIRED,
}


def made(name, settings):
    config = hf.AutoConfig.for_model(name, **settings)
    return (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_config(config)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_gives_pytorchs_tokens_in_both_loops(name, lean_steps):  # noqa: F811
    model, original, _ = accelerated(lambda: made(name, FAMILIES[name]), **QUICK)
    lean_steps.clear()
    assert_generates(model, original)
    assert lean_steps


def test_a_model_that_is_wrong_with_a_cache_of_fixed_length_is_refused():
    class CountsItsKeys(hf.GPT2LMHeadModel):
        @functools.wraps(hf.GPT2LMHeadModel.forward)
        def forward(self, **arguments):
            result = super().forward(**arguments)
            cache = next(each for each in arguments.values() if isinstance(each, hf.Cache))
            result.logits = result.logits * cache.layers[0].keys.shape[2]
            return result

    with pytest.raises(t2e.ExportError, match="With a cache of fixed length"):
        accelerated(lambda: CountsItsKeys(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, **COMMON)), **QUICK)


def speech_to_text():
    """Its decoder takes a mask with a flag for each frame of the encoder's input."""
    config = hf.Speech2TextConfig(**PAIRED, conv_channels=32)
    return hf.Speech2TextForConditionalGeneration(config), lambda batch, length: torch.randn(batch, length, 80)


def moonshine():
    """Its decoder takes the mask from the encoder's result."""
    sides = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    config = hf.MoonshineConfig(**COMMON, **sizes, hidden_size=32, intermediate_size=32, initializer_range=0.3)
    return hf.MoonshineForConditionalGeneration(config), lambda batch, length: torch.randn(batch, 160 * length)


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize("make", [speech_to_text, moonshine])
def test_speech_of_any_length_generates_on_engines_and_loads(make, is_masked, tmp_path):
    model, sound = make()
    original = copy.deepcopy(model.eval().to(DEVICE))

    def listen(model, audio, **options):
        mask = torch.ones(audio.shape[:2], dtype=torch.int64)
        mask[-1, audio.shape[1] // 2 :] = 0
        options.update({"attention_mask": mask.to(DEVICE)} if is_masked else {})
        return model.generate(audio.to(DEVICE), max_new_tokens=12, min_new_tokens=12, **options)

    engines = t2e.accelerate(model, lambda: [listen(model, sound(*n)) for n in ((1, 20), (3, 100))], precision="fp32")
    assert not engines.report.left_in_torch and all(part.calls for part in engines.report.parts)
    engines.save(tmp_path / "model.t2e")
    engines.remove()
    t2e.load(tmp_path / "model.t2e", model=model)
    for audio, options in ((sound(2, 57), {}), (sound(1, 99), {"num_beams": 3})):
        actual, layers = counted(lambda audio=audio, options=options: listen(model, audio, **options))
        assert_same(listen(original, audio, **options), actual)
        assert layers == 0


@pytest.mark.filterwarnings("ignore::torch2engine.ConversionWarning")
def test_a_mask_that_run_did_not_show_is_never_dropped():
    model, sound = speech_to_text()
    original, audio = copy.deepcopy(model.eval().to(DEVICE)), sound(2, 40).to(DEVICE)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    t2e.accelerate(model, lambda: model.generate(audio, max_new_tokens=4), precision="fp32", **QUICK)
    mask = (torch.arange(40) < torch.tensor([[40], [8]])).long().to(DEVICE)
    assert_same(*(each.generate(audio, attention_mask=mask, **options).logits for each in (original, model)))


def test_whispers_timestamps_and_long_audio():
    sizes = {"max_source_positions": 50, "max_target_positions": 24, "begin_suppress_tokens": [3]}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**PAIRED, **sizes)).eval().to(DEVICE)
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=2, pad_token_id=0, no_timestamps_token_id=60, max_length=24
    )
    original, sound = copy.deepcopy(model), torch.randn(1, 80, 330, device=DEVICE)
    engines = t2e.accelerate(model, lambda: model.generate(sound[..., :100]), precision="fp32", max_tokens=24, **QUICK)
    for part in (sound[..., 50:150], sound):
        actual, layers = counted(lambda part=part: model.generate(part, return_timestamps=True))
        assert_same(original.generate(part, return_timestamps=True), actual)
        assert layers == 0 and (actual > 60).any() and not engines.report.missed


def decoder_of_given_features():
    def call():
        return {"input_ids": torch.tensor([[1, 7]]), "encoder_hidden_states": torch.randn(1, 5, 32)}

    return made("gpt2", {**PLAIN, "add_cross_attention": True}), call, 0


def with_an_image_in_the_prompt():
    vision = hf.CLIPVisionConfig(**PLAIN, image_size=16, patch_size=8)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**PLAIN), image_token_index=95)

    def call():
        return {"input_ids": torch.tensor([[95] * 4 + [7, 8]]), "pixel_values": torch.randn(1, 3, 16, 16)}

    return hf.LlavaForConditionalGeneration(config), call, 1


def with_embeddings_for_a_prompt():
    return made("llama", PLAIN), lambda: {"inputs_embeds": torch.randn(2, 6, 32)}, 1


@pytest.mark.filterwarnings("ignore::torch2engine.ConversionWarning")
@pytest.mark.parametrize("make", [decoder_of_given_features, with_an_image_in_the_prompt, with_embeddings_for_a_prompt])
def test_the_steps_after_an_image_or_embeddings_run_on_an_engine(make):
    model, call, missed = make()
    original, unseen = copy.deepcopy(model.eval().to(DEVICE)), call()

    def write(model, call, new):
        call = {name: tensor.to(DEVICE) for name, tensor in call.items()}
        return model.generate(**call, max_new_tokens=new, min_new_tokens=new, suppress_tokens=[95])

    engines = t2e.accelerate(model, lambda: write(model, call(), 16), precision="fp32", **QUICK)
    actual, layers = counted(lambda: write(model, unseen, 12))
    assert_same(write(original, unseen, 12), actual)
    assert layers <= missed * counted(lambda: write(original, unseen, 1))[1], engines.report
