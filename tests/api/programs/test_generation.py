"""transformers' `generate`, with small random models."""

import copy
import gc
import types
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import flop_registry

import torch2engine as t2e
from torch2engine._api.generation.steps import Steps
from torch2engine._build.precision.flops import compute_layers
from torch2engine._core.gpu import cuda
from torch2engine._core.graph.analysis import typed
from torch2engine._core.options import Options
from torch2engine._pipeline.parts.recording import Meter
from torch2engine._verify.new_shapes import ShapeChecks

from ...helpers import DEVICE, QUICK, assert_same
from .test_accelerate import counted

COMMON = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def with_a_sliding_window():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.3}
    return hf.MistralForCausalLM(hf.MistralConfig(**heads, **sizes, **COMMON))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **COMMON))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "initializer_factor": 3.0}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes))


def bart():
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))}
    return hf.BartForConditionalGeneration(hf.BartConfig(d_model=32, init_std=0.3, **sizes, **COMMON))


def ids(*shape):
    return torch.randint(5, 90, shape, device=DEVICE)


def write(model, prompt, new, padding=0, **options):
    mask = torch.ones_like(prompt)
    mask[-1, :padding] = 0
    return model.generate(prompt, attention_mask=mask, max_new_tokens=new, **options)


def accelerated(make, precision="fp32", **options):
    torch.manual_seed(0)
    model = make().eval().to(DEVICE)
    original = copy.deepcopy(model)

    def run():
        return write(model, ids(4, 12), 6, min_new_tokens=6)

    return model, original, t2e.accelerate(model, run, max_tokens=32, precision=precision, cache=False, **options)


@pytest.fixture(scope="module")
def windowed():
    return accelerated(with_a_sliding_window, **QUICK)


@pytest.fixture
def lean_steps(monkeypatch):
    """Gets an item for each step of the loop on the GPU."""
    steps, own = [], Steps.step
    monkeypatch.setattr(Steps, "step", lambda self: steps.append(1) or own(self))
    return steps


def assert_on_engines(model, original, *args, **options):
    torch.manual_seed(1)
    actual, layers = counted(lambda: write(model, *args, **options))
    torch.manual_seed(1)
    assert_same(write(original, *args, **options), actual)
    assert layers == 0
    return actual


def assert_generates(model, original):
    assert_on_engines(model, original, ids(1, 1), 20)
    assert_on_engines(model, original, ids(3, 11), 9, padding=4, repetition_penalty=1.5, min_new_tokens=4)
    assert_on_engines(model, original, ids(1, 7), 9, num_beams=3, no_repeat_ngram_size=2)


def test_grouped_heads_and_a_sliding_window(windowed):
    assert_generates(*windowed[:2])


@pytest.mark.parametrize("make", [t5, *(pytest.param(each, marks=pytest.mark.slow) for each in (gpt2, bart))])
def test_other_families_generate_and_load(make, tmp_path, monkeypatch):
    model, original, engines = accelerated(make)
    assert_generates(model, original)
    engines.save(tmp_path / "model.t2e")
    prompt, step = (len(compute_layers(typed(module._program.parts[0].graph))) for module in engines._converted[:2])
    assert (prompt > step) == model.config.is_encoder_decoder  # Cross-attention's keys and values are made once.
    monkeypatch.setattr("torch2engine._core.child.subprocess.Popen", None)  # A build would need a process.
    t2e.load(tmp_path / "model.t2e", model=(other := copy.deepcopy(original)))
    assert_generates(other, original)


def test_greedy_search_and_sampling_leave_the_loop_of_transformers_after_the_prompt(windowed, monkeypatch):
    model, steps = windowed[0], []
    own = type(model)._update_model_kwargs_for_generation
    monkeypatch.setattr(type(model), own.__name__, lambda *args, **kwargs: steps.append(1) or own(*args, **kwargs))
    for options in ({}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "suppress_tokens": [7]}):
        steps.clear()
        assert write(model, ids(2, 5), 25, min_new_tokens=25, **options).shape == (2, 30)
        assert len(steps) == 1


def test_the_loop_rules_tokens_out_for_as_long_as_transformers_does(windowed):
    model, original, _ = windowed
    prompt = ids(2, 5)
    likely = write(original, prompt, 12, min_new_tokens=12)[:, 5:].unique().tolist()
    for options in (
        {"min_new_tokens": 5, "eos_token_id": list(range(2, 80))},
        {"min_length": 9, "eos_token_id": list(range(2, 80)), "repetition_penalty": 2.0},
        {"suppress_tokens": likely[::2], "begin_suppress_tokens": likely[1::2], "forced_eos_token_id": [2, 3]},
    ):
        assert_on_engines(model, original, prompt, 12, **options)
    with torch.inference_mode():
        assert_on_engines(model, original, ids(4, 5), 12)
    assert_on_engines(model, original, ids(4, 5), 12)


@pytest.mark.gpu
def test_each_token_is_one_replay_on_any_stream_and_after_a_refit(monkeypatch):
    model, original, _ = accelerated(gpt2)
    prompt, launches, launch = ids(1, 5), [], cuda.CudaGraph.launch
    monkeypatch.setattr(cuda.CudaGraph, "launch", lambda graph, stream: launches.append(graph) or launch(graph, stream))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            write(model, prompt, 3, min_new_tokens=3)  # A refit is verified in PyTorch.
            for _ in range(3):
                launches.clear()
                assert_on_engines(model, original, prompt, 20, min_new_tokens=20)
        assert launches.count(launches[-1]) == 19
        for each in (model, original):
            each.transformer.h[1].mlp.c_proj.weight.data.neg_()
        torch.cuda.synchronize()


@pytest.mark.slow
def test_padding_on_the_left_in_float16():
    config = hf.GPT2Config(n_embd=128, n_layer=2, n_head=2, **COMMON)
    model, original, engines = accelerated(lambda: hf.GPT2LMHeadModel(config).half(), precision=None)
    assert [len(each.attempts) for each in engines.report.parts[0].engines] == [1, 1]
    options = {"padding": 4, "return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 2}
    prompt = ids(2, 9)
    ours, layers = counted(lambda: write(model, prompt, 2, **options))
    assert_same(write(original, prompt, 2, **options).logits[0], ours.logits[0], 1e-2)
    assert layers == 0


@pytest.mark.parametrize("make", [t5, pytest.param(with_a_sliding_window, marks=pytest.mark.slow)])
def test_a_cache_with_transposed_values_in_float16(make, lean_steps):
    torch.manual_seed(0)
    model, prompt = make().eval().to(DEVICE), ids(1, 5)
    for weight in model.parameters():  # So that the layers do not amplify rounding.
        nn.init.normal_(weight, 1.0 * (weight.dim() == 1), 0.15)
    original = copy.deepcopy(model.half())
    engines = t2e.accelerate(model, lambda: write(model, prompt, 3, min_new_tokens=3), max_tokens=16, **QUICK)
    assert next(iter(engines._parts.values())).layout.transposes_values
    options = {"min_new_tokens": 9, "repetition_penalty": 9.0}
    whole, layers = counted(
        lambda: write(model, prompt, 9, return_dict_in_generate=True, output_logits=True, **options)
    )
    tokens = whole.sequences[:, :-1]
    expected = original(prompt, decoder_input_ids=tokens) if make is t5 else original(tokens)
    assert_same(expected.logits[:, -9:].float(), torch.stack(whole.logits, 1), 1e-2)
    lean_steps.clear()
    assert_same(whole.sequences, write(model, prompt, 9, **options))
    assert (layers, len(lean_steps)) == (0, 8)


def test_a_cache_of_the_users_own_is_filled(windowed):
    prompt, caches = ids(1, 3), [hf.DynamicCache(config=each.config) for each in windowed[:2]]
    for each, cache in zip(windowed[:2], caches, strict=True):
        write(each, prompt, 9, min_new_tokens=9, past_key_values=cache)
    assert_same(*([cache.get_seq_length(), cache.layers[0].keys] for cache in caches))


def test_rows_finish_at_different_steps(windowed):
    model, original, _ = windowed
    prompt = ids(3, 6)
    tokens = write(original, prompt, 20, min_new_tokens=20)
    for steps in ((8, 11, 19), (6, 6, 6), (6, 7, 7)):
        ends = [tokens[row, step].item() for row, step in enumerate(steps)]
        assert assert_on_engines(model, original, prompt, 20, eos_token_id=ends).shape[1] <= max(steps) + 1


def test_sampling_follows_the_seed_and_pytorchs_distribution(windowed):
    model, original, _ = windowed
    options = {"do_sample": True, "temperature": 0.8, "top_k": 4, "top_p": 0.95, "min_new_tokens": 4}
    prompt = ids(1, 5).expand(4, -1)
    assert_on_engines(model, original, prompt, 12, **options)
    drawn = [torch.cat([write(each, prompt, 4, **options)[:, -1] for _ in range(100)]) for each in (model, original)]
    ours, theirs = (each.bincount(minlength=99).double() for each in drawn)
    seen = ours + theirs > 0
    chi_square, freedom = ((ours - theirs)[seen] ** 2 / (ours + theirs)[seen]).sum(), seen.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_the_users_processors_criteria_and_streamer_see_every_step(windowed):
    model, original, _ = windowed
    prompt, seen = ids(1, 5), {}
    for each in (model, original):
        log = seen[each] = []
        streamer = types.SimpleNamespace(put=lambda ids, log=log: log.append(ids.tolist()), end=lambda: None)
        processor = lambda ids, scores, log=log: log.append(ids.shape) or -scores  # noqa: E731
        criterion = lambda ids, scores: torch.tensor([ids.shape[1] == 15], device=DEVICE)  # noqa: E731
        log.append(write(each, prompt, 20, streamer=streamer).tolist())
        log.append(write(each, prompt, 20, logits_processor=[processor], stopping_criteria=[criterion]).tolist())
    assert seen[model] == seen[original]
    ours, theirs = (write(each, prompt, 9, return_dict_in_generate=True, output_scores=True) for each in seen)
    assert_same((theirs.sequences, theirs.scores), (ours.sequences, ours.scores))


def test_calls_beyond_the_bounds_run_in_pytorch(windowed):
    model, original, engines = windowed
    with pytest.warns(t2e.ConversionWarning) as caught:
        for prompt, new in ((ids(1, 10), 40), (ids(5, 4), 3)):
            assert_same(*(write(each, prompt, new, min_new_tokens=new) for each in (original, model)))
    assert "beyond 32 tokens" in str(caught[0].message) and "batch=5" in str(caught[1].message)
    assert engines.report.missed[0]["submodule"] == "generate"


def test_an_interrupt_leaves_the_model_usable_and_threads_share_no_cache(windowed):
    model, original, _ = windowed

    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        write(model, ids(1, 5), 9, min_new_tokens=9, logits_processor=[interrupt])
    prompts = list(ids(8, 1, 6))
    with ThreadPoolExecutor(2) as pool:
        written = list(pool.map(lambda prompt: write(model, prompt, 20), prompts))
    assert_same([write(original, prompt, 20) for prompt in prompts], written)


@pytest.mark.parametrize("error", [KeyboardInterrupt, t2e.InputError, t2e.VerificationError])
def test_an_error_inside_the_loop_on_the_gpu(windowed, monkeypatch, error):
    """An engine's refusal starts the call again in transformers' loop. Anything else is the caller's."""
    model, original, _ = windowed
    prompt, steps, own = ids(1, 5), [], Steps.step

    def step(self):
        steps.append(1)
        if len(steps) == 3:
            raise error("At the third step.")
        own(self)

    monkeypatch.setattr(Steps, "step", step)
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            write(model, prompt, 9, min_new_tokens=9)
    for _ in range(2):
        assert_on_engines(model, original, prompt, 9, min_new_tokens=9)
    assert len(steps) == (19 if error is KeyboardInterrupt else 11)


def test_a_new_shape_is_checked_once_and_runs_in_pytorch_if_it_fails(windowed, monkeypatch, lean_steps):
    model, original, engines = windowed
    step, checked = engines._converted[1], []
    monkeypatch.setattr(step, "_shape_checks", step._new_shape_checks(Options(), None, ()))
    monkeypatch.setattr(step, "_checks_new_shapes", True)

    def compare(self, tensors, *_):
        checked.append(len(tensors[0]))
        return "It is wrong." * (checked[-1] == 3)

    monkeypatch.setattr(ShapeChecks, "_compare", compare)
    for _ in range(2):
        assert_on_engines(model, original, ids(2, 5), 9, min_new_tokens=9)
    assert (checked, len(lean_steps)) == ([2], 7 + 8)
    prompt = ids(3, 5)
    monkeypatch.setattr(next(iter(engines._parts.values())).dispatchers[1], "missed", Counter())
    with pytest.warns(t2e.ConversionWarning, match="It is wrong"):
        assert_same(*(write(each, prompt, 9, min_new_tokens=9) for each in (original, model)))
    assert (checked, len(lean_steps)) == ([2, 3], 15)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "top_k": 9, "repetition_penalty": 1.2}])
def test_the_host_waits_no_more_often_for_more_tokens(windowed, monkeypatch, options):
    def waits(new):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                write(windowed[0], prompt, new, min_new_tokens=new, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in caught)

    prompt, own = ids(1, 5), cuda.synchronize
    monkeypatch.setattr(cuda, "synchronize", lambda stream: warnings.warn("synchronizing", stacklevel=1) or own(stream))
    *_, few, many = map(waits, (5, 5, 5, 5, 25))
    assert 0 < many <= few


@pytest.mark.parametrize("count", [12, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_is_flat(windowed, count):
    def held(generations):
        for number in range(generations):
            write(windowed[0], ids(1 + number % 2, 5), 4, num_beams=1 + (number % 4 == 2))
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tensors, torch.cuda.memory_allocated() if DEVICE == "cuda" else 0

    before = held(12)
    assert all(now <= then for now, then in zip(held(count), before, strict=True))


def test_the_work_of_fused_attention_with_grouped_heads_is_counted(monkeypatch):
    attention = torch.ops.aten._scaled_dot_product_flash_attention
    monkeypatch.setitem(flop_registry, attention, lambda *_, **__: pytest.fail("torch 2.11 refuses grouped heads"))
    query, key = (
        torch.empty(1, heads, rows, 8, device="meta", dtype=torch.float16) for heads, rows in ((6, 3), (2, 5))
    )
    with Meter() as meter:
        attention(query, key, key)
    assert meter.total.flops == 2 * (2 * 6 * 3 * 5 * 8)
