"""`generate` for families that the code has no knowledge of."""

import copy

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
    """GPT-Neo places its window by the length of the keys."""
    sizes = {"hidden_size": 32, "num_layers": 1, "num_heads": 4, "initializer_range": 0.3, "window_size": 5}
    with pytest.raises(t2e.ExportError, match="With a cache of fixed length"):
        accelerated(lambda: made("gpt_neo", {**sizes, **COMMON, "attention_types": [[["local"], 1]]}), **QUICK)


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
