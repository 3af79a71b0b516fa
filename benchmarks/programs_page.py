"""The page that `benchmarks.programs` writes from its results."""

import statistics
import textwrap

from benchmarks.program_cases import TOLERANCE

SPEED = {
    "eager ms": "eager",
    "compiled ms": "compiled",
    "engines ms": "**engines**",
    "over eager": "speed-up over eager",
    "over compiled": "over compiled",
    "eager first ms": "first token, eager",
    "engines first ms": "first token, engines",
}
COST = {"accelerate s": "`accelerate`, s", "eager MiB": "eager, MiB", "engines MiB": "engines, MiB", "error": "error"}


def with_speed_ups(row):
    peers = [peer for peer in ("eager", "compiled") if f"{peer} ms" in row and "engines ms" in row]
    return {**row, **{f"over {peer}": row[f"{peer} ms"] / row["engines ms"] for peer in peers}}


def cell(key, value):
    if value is None:
        return ""
    return f"{value:.0e}" if key == "error" else f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def table(results, columns=SPEED):
    lines = [f"| program | {' | '.join(columns.values())} |", "|---" * (len(columns) + 1) + "|"]
    for name, row in results.items():
        cells = [cell(key, with_speed_ups(row).get(key)) for key in columns]
        lines.append(f"| {name}{' (no result)' * ('engines ms' not in row)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def findings(results):
    rows = {name: with_speed_ups(row) for name, row in results.items()}
    if gains := [row["over compiled"] for row in rows.values() if "over compiled" in row]:
        yield (
            f"Over the compiled static cache, the speed-up of the {len(gains)} programs that have both times is "
            f"{statistics.geometric_mean(gains):.2f} by geometric mean, and {min(gains):.2f} at least."
        )
    for name, row in rows.items():
        if "growth MiB" in row:
            yield (
                f"Over {row['generations']:,} generations of 4 tokens, the GPU memory of {name} grows by "
                f"{row['growth MiB']:.1f} MiB."
            )
        if "load s" in row:
            yield f"Loading {name} from a file without graphs, and a first generation, take {row['load s']:.1f} s."


def page(run):
    setting, results = run["setting"], run["results"]
    where = "the CPU"
    if setting:
        where = f"an {setting['gpu']} with TensorRT {setting['tensorrt']} and torch {setting['torch']}"
    paragraphs = [
        "# Generation speed",
        f"Milliseconds for a whole call that makes {run['new tokens']} tokens by greedy search, or as many frames, "
        "with random weights. The batch is 1 and the prompt 16 tokens, unless the name says otherwise. T5 reads 32 "
        "tokens, Whisper 30 s, and Tacotron 2 reads 60 symbols. The models are in float16, but for eager Tacotron 2. "
        '"Compiled" is `generate` with `cache_implementation="static"`, once warm. Each time is the median of the '
        "calls that start within about a second, with nothing else running.",
        f"Measured on {where}. `python -m benchmarks.programs --compile --page docs/generation-speed.md` writes this "
        "page.",
        table(results),
        " ".join(findings(results)),
        f"The conversions ran side by side, as {run['jobs']} jobs on {run['cores']} cores. Memory is the peak of "
        "PyTorch's allocator during a call, which includes the model, plus the size of the plans. The error is the "
        "larger of two: the relative L2 error of the logits, and how far PyTorch rates a chosen token below its best, "
        "as a share of that one's lead over the mean. For Tacotron 2 it is the relative L2 error beyond 1.5 times "
        f"that between two runs of PyTorch. The benchmark fails above {TOLERANCE:g}.",
        table(results, COST),
    ]
    wrapped = (p if p[0] == "|" else textwrap.fill(p, 120, break_on_hyphens=False) for p in paragraphs if p)
    return "\n\n".join(wrapped) + "\n"
