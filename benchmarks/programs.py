"""Times whole programs before and after `accelerate`, in fp16, at full size and with random weights. Needs a GPU.

    python -m benchmarks.programs [NAME ...] [--compile] [--json FILE]

The programs are converted side by side, each in a process of its own, and then timed one at a time, on inputs that
`run` did not show. `--compile` also times `generate` with its compiled static cache.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import transformers as hf

import torch2engine as t2e
from benchmarks.processes import in_turn
from benchmarks.speed import setting

NEW_TOKENS = 100


def generating(model, prompt):
    """The model, its `run`, and the call to time."""
    model = model.eval().to("cuda", torch.half)

    def write(new=NEW_TOKENS, **options):
        return model.generate(prompt(), max_new_tokens=new, min_new_tokens=new, do_sample=False, **options)

    return model, lambda: write(4), write


def text(length):
    return lambda: torch.randint(5, 1000, (1, length), device="cuda")


def gpt2():
    return generating(hf.GPT2LMHeadModel(hf.GPT2Config()), text(16))


def llama_135m():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = hf.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return generating(hf.LlamaForCausalLM(config), text(16))


def t5_small():
    return generating(hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)), text(32))


def whisper_small():
    each = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=768, **sizes))
    return generating(model, lambda: torch.randn(1, 80, 3000, device="cuda", dtype=torch.half))


def tacotron2():
    import torchaudio

    model = torchaudio.models.Tacotron2(decoder_max_step=NEW_TOKENS, gate_threshold=0.99).eval().cuda()

    def speak(length=60):
        return model.infer(torch.randint(100, (1, length), device="cuda"))

    return model, lambda: (speak(8), speak(120)), speak


PROGRAMS = {each.__name__: each for each in (gpt2, llama_135m, t5_small, whisper_small, tacotron2)}


def milliseconds(call, warm_up, count):
    times = []
    for _ in range(warm_up + count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[warm_up:])


def prepare(name, with_compile, eager_calls):
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, run, call = PROGRAMS[name]()
    generates = hasattr(model, "generate")
    options = {"max_tokens": NEW_TOKENS + 28} if generates else {"precision": "fp16"}
    call()
    engines = t2e.accelerate(model, run, cache=False, **options)
    call(), call()

    def measure():
        row = {"accelerate s": engines.report.seconds, "engines ms": milliseconds(call, 1, 3)}
        row["report"] = str(engines.report)
        engines.remove()
        row["eager ms"] = milliseconds(call, 0, eager_calls)
        if with_compile and generates:
            row["compiled ms"] = milliseconds(lambda: call(cache_implementation="static"), 2, 3)
        return row

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(PROGRAMS)}")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--eager-calls", type=int, default=3)
    parser.add_argument("--limit", type=int, default=600, help="seconds for the conversions")
    parser.add_argument("--json", default="programs.json", help="where to write the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {' '.join(unknown)}")
    jobs = {name: (prepare, name, arguments.compile, arguments.eager_calls) for name in arguments.names or PROGRAMS}
    results = {}
    for name, row in in_turn(jobs, arguments.limit):
        figures = (f"{key} {value:.1f}" for key, value in row.items() if isinstance(value, float))
        print(f"{name:15}{row.get('failed') or ', '.join(figures)}", flush=True)
        results[name] = row
        Path(arguments.json).write_text(json.dumps({"setting": setting(), "results": results}, indent=1), "utf-8")


if __name__ == "__main__":
    main()
