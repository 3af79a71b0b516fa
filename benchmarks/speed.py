"""Times torch2engine beside its peers on one GPU, in half precision, and checks every result.

    python -m benchmarks.speed [CASE ...] [--contenders ...] [--json FILE]

All contenders are prepared at once, each in its own process, and then timed one at a time. A time is the median of
7 rounds of back-to-back calls. Whole calls rotate through four inputs; the plain pipeline's bare replay binds one.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_iou

import torch2engine as t2e
from benchmarks import models
from benchmarks.processes import in_turn
from torch2engine._build.builder.choice import choose_variant
from torch2engine._core.gpu import cuda

CASES = {
    "resnet50-1": ("resnet50", 1),
    "resnet50-32": ("resnet50", 32),
    "mobilenet_v3_large-1": ("mobilenet_v3_large", 1),
    "vit_b_16-1": ("vit_b_16", 1),
    "vit_b_16-32": ("vit_b_16", 32),
    "bert-1x128": ("bert", 1, 128),
    "bert-32x128": ("bert", 32, 128),
    "hifigan-200": ("hifigan", 200),
}
# No rewrite was chosen or measured on these.
HELD_OUT = {
    "convnext_tiny-8": ("convnext_tiny", 8),
    "efficientnet_b0-1": ("efficientnet_b0", 1),
    "gpt2-1x128": ("gpt2", 1, 128),
    "whisper_tiny_encoder-1": ("whisper_tiny_encoder", 1),
}
# Sizes in these depend on the data, and no peer converts them whole.
END_TO_END = {
    "faster_rcnn-800x1066": ("faster_rcnn", 800, 1066),
    "vits-100": ("vits", 100),
    "faster_rcnn-91-classes": ("faster_rcnn_91", 800, 1066),
    "faster_rcnn-any-size": ("faster_rcnn", 800, 1066),
}
# Every other engine is static.
DYNAMIC = {
    "faster_rcnn-any-size": {
        "dynamic_axes": {"images.0": {1: "height", 2: "width"}},
        "profiles": {"height": (200, 800, 1400), "width": (200, 1066, 1400)},
    }
}
ROUNDS, CALLS, REPEATS, TOLERANCE = 7, 20, 400, 1e-2


def ours(model, args, **options):
    # In float16, rounding changes which of a detector's random proposals win. `detection_error` judges that.
    chaotic = type(model).__name__ == "FasterRCNN"
    return t2e.convert(model, args, precision="fp16", fallback="error", verify=not chaotic, cache=False, **options)


def eager(model, args):
    return model


def compiled(model, args):
    return torch.compile(model, mode="reduce-overhead")


def torch_tensorrt_with_graphs(model, args):
    import torch_tensorrt

    program = torch.export.export(model, args)
    module = torch_tensorrt.dynamo.compile(program, arg_inputs=list(args), use_explicit_typing=True, min_block_size=1)
    return torch_tensorrt.runtime.enable_cudagraphs(module).__enter__()


def plain_replay(model, args):
    """torch.onnx.export, TensorRT's defaults, buffers bound once, and a CUDA graph. It ignores its arguments."""
    trt = choose_variant(0).load()
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, args, f"{folder}/model.onnx", verbose=False)
        if not parser.parse_from_file(f"{folder}/model.onnx"):
            raise RuntimeError(parser.get_error(0).desc())
        plan = builder.build_serialized_network(network, builder.create_builder_config())
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    outputs = [
        torch.empty(tuple(engine.get_tensor_shape(name)), dtype=torch.half, device="cuda")
        for name in names[len(args) :]
    ]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    bound = [
        context.set_tensor_address(name, tensor.data_ptr())
        for name, tensor in zip(names, (*args, *outputs), strict=True)
    ]
    if not all(bound) or not context.execute_async_v3(stream.cuda_stream):
        raise RuntimeError("TensorRT did not run the engine")
    with torch.cuda.graph(graph, stream=stream):
        if not context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("TensorRT could not be captured")

    def replay(*_, owners=(runtime, engine, context)):
        graph.replay()
        return outputs

    return replay


CONTENDERS = {
    "eager": eager,
    "torch.compile": compiled,
    "torch-tensorrt": torch_tensorrt_with_graphs,
    "plain": plain_replay,
    "torch2engine": ours,
}


def unmatched(expected, actual):
    """The labels of the expected boxes that no box of the same label overlaps by 0.9."""
    found = [
        (box_iou(want["boxes"], got["boxes"].float()) * (want["labels"][:, None] == got["labels"]) > 0.9).any(1)
        for want, got in zip(expected, actual, strict=True)
    ]
    return torch.cat([want["labels"] for want in expected])[~torch.cat(found)].tolist()


def detection_error(name, call, inputs):
    """A detector is right if it strays from float32 no further than PyTorch's own float16 does."""
    torch.backends.cudnn.allow_tf32 = False
    exact, half = (models.make(name, dtype)[0] for dtype in (torch.float32, torch.half))
    images = [args[0][0] for args in inputs]
    expected, actual = [exact([image.float()])[0] for image in images], [call([image])[0] for image in images]
    lost, allowed = unmatched(expected, actual), unmatched(expected, [half([image.half()])[0] for image in images])
    totals = Counter(label for each in expected for label in each["labels"].tolist())
    return {
        "detections": min(len(each["boxes"]) for each in actual),
        "unmatched": len(lost) / totals.total(),
        "unmatched_by_label": {label: f"{lost.count(label)} of {total}" for label, total in sorted(totals.items())},
        "unmatched_in_pytorch": len(allowed) / totals.total(),
        "right": len(lost) <= len(allowed),
    }


def error_of(expected, actual):
    """The relative L2 error."""
    want, got = models.first(expected).float(), models.first(actual).float()
    if want.shape != got.shape:
        return {"shapes": [want.shape, got.shape]}
    error = ((got - want).norm() / want.norm()).item()
    return {"error": error, "right": error < TOLERANCE}


def unsteady_calls(call, inputs):
    """How many calls give another result than an earlier one on the same input, as a race would make them."""
    known = [tree_leaves(call(*args)) for args in inputs]
    turns = itertools.islice(itertools.cycle(zip(inputs, known, strict=True)), REPEATS)
    return sum(not all(map(torch.equal, tree_leaves(call(*args)), result)) for args, result in turns)


def milliseconds(call, inputs):
    rounds = []
    for _ in range(ROUNDS + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(CALLS):
            call(*inputs[index % len(inputs)])
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) * 1000 / CALLS)
    return statistics.median(rounds[2:])


def compete(case, contender):
    """Peers get the model in float16. torch2engine gets it in float32, and its inputs and outputs stay so."""
    name, *sizes = {**CASES, **HELD_OUT, **END_TO_END}[case]
    model, draw = models.make(name, torch.float32 if contender == "torch2engine" else torch.half)
    inputs = [draw(*sizes) for _ in range(4)]
    torch.set_grad_enabled(False)
    options = DYNAMIC.get(case, {}) if contender == "torch2engine" else {}
    call = CONTENDERS[contender](model, inputs[0], **options)
    for args in inputs * 2:
        call(*args)
    if name.startswith("faster_rcnn"):
        result = detection_error(name, call, inputs)
    else:
        result = error_of(model(*inputs[0]), call(*inputs[0]))
    if contender == "torch2engine":
        result["unsteady_calls"] = unsteady_calls(call, inputs)
        result["right"] = result.get("right", False) and not result["unsteady_calls"]
        result.update(fp16_share=call.report.reduced_share, rewrites=call.report.rewrites, notes=call.report.notes)
    return lambda: {"ms": milliseconds(call, inputs), **result}


def setting():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    return {"torch": torch.__version__, "tensorrt": choose_variant(0).load().__version__, "gpu": cuda.describe(0)}


def speed_ups(results, peer):
    """On each case that both ran."""
    pairs = {case: (row.get(peer, {}), row.get("torch2engine", {})) for case, row in results.items()}
    return {
        case: theirs["ms"] / mine["ms"] for case, (theirs, mine) in pairs.items() if "ms" in theirs and "ms" in mine
    }


def main():
    groups = {"tuned": CASES, "held-out": HELD_OUT, "end-to-end": END_TO_END}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*groups, *CASES, *HELD_OUT, *END_TO_END]
    parser.add_argument("cases", nargs="*", default=["tuned"], help=f"groups or cases: {' '.join(names)}")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--limit", type=int, default=1800, help="seconds for preparing")
    parser.add_argument("--json", default="speed.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"unknown cases: {' '.join(unknown)}")
    facts, results = setting(), {}
    jobs = {
        (case, contender): (compete, case, contender)
        for name in arguments.cases
        for case in groups.get(name, [name])
        for contender in arguments.contenders
        if case not in END_TO_END or contender in ("eager", "torch2engine")
    }
    for (case, contender), result in in_turn(jobs, arguments.limit):
        results.setdefault(case, {})[contender] = result
        shown = {key: value for key, value in result.items() if key != "rewrites"}
        print(f"{case:24}{contender:16}{shown}", flush=True)
        Path(arguments.json).write_text(json.dumps({**facts, "results": results}, indent=1), encoding="utf-8")
    for group, peer in itertools.product(groups, list(CONTENDERS)[:-1]):
        if ratios := [ratio for case, ratio in speed_ups(results, peer).items() if case in groups[group]]:
            mean = statistics.geometric_mean(ratios)
            print(f"{group}: {mean:.2f} times as fast as {peer} over {len(ratios)} cases, least {min(ratios):.2f}")
    mine = [row["torch2engine"] for row in results.values() if "torch2engine" in row]
    return int(any("failed" in result or result.get("right") is False for result in mine))


if __name__ == "__main__":
    sys.exit(main())
