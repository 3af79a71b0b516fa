"""Times torch2engine beside its peers on one GPU, in half precision, and checks every result.

    python -m benchmarks.speed [GROUP or CASE ...] [--contenders ...] [--jobs N] [--json FILE] [--page FILE]

Contenders are prepared side by side, each in its own process, and then timed one at a time. A time is the median of
7 rounds of up to 20 calls. Whole calls rotate through four inputs; the plain pipeline's bare replay binds one.
"""

import argparse
import functools
import itertools
import statistics
import sys
import tempfile
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_iou

import torch2engine as t2e
from benchmarks import models, tables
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
# Every third of these, in order of name, is set aside: it is never profiled, and is reported apart.
OTHERS = {
    "convnext_tiny-8": ("convnext_tiny", 8),
    "convnextv2_tiny-16": ("convnextv2_tiny", 16),
    "dac_decoder-1x200": ("dac_decoder", 1, 200),
    "deberta_v3_base-32x128": ("deberta_v3_base", 32, 128),
    "deeplabv3_resnet50-1x512": ("deeplabv3_resnet50", 1, 512),
    "densenet121-64": ("densenet121", 64),
    "detr-1x640": ("detr", 1, 640),
    "efficientnet_b0-1": ("efficientnet_b0", 1),
    "electra_small-64x128": ("electra_small", 64, 128),
    "gpt2-1x128": ("gpt2", 1, 128),
    "graph_attention-5000x40000": ("graph_attention", 5000, 40_000),
    "graph_sage-5000x40000": ("graph_sage", 5000, 40_000),
    "hubert-1x80000": ("hubert", 1, 80_000),
    "regnet_y_1_6gf-64": ("regnet_y_1_6gf", 64),
    "segformer_b0-16x512": ("segformer_b0", 16, 512),
    "swin_t-32": ("swin_t", 32),
    "t5_small_encoder-32x128": ("t5_small_encoder", 32, 128),
    "unet-2x64": ("unet", 2, 64),
    "univnet-16x200": ("univnet", 16, 200),
    "whisper_tiny_encoder-1": ("whisper_tiny_encoder", 1),
    "yolos_small-16x512": ("yolos_small", 16, 512),
}
SET_ASIDE = sorted(OTHERS)[2::3]
# Sizes in these depend on the data, and no peer converts them whole.
END_TO_END = {
    "faster_rcnn-800x1066": ("faster_rcnn", 800, 1066),
    "vits-100": ("vits", 100),
    "faster_rcnn-91-classes-verified": ("faster_rcnn_91", 800, 1066),
    "faster_rcnn-any-size": ("faster_rcnn", 800, 1066),
}
# Every other engine is static and verified. `detection_error` judges the detectors.
OPTIONS = {
    "faster_rcnn-800x1066": {"verify": False},
    "faster_rcnn-any-size": {
        "verify": False,
        "dynamic_axes": {"images.0": {1: "height", 2: "width"}},
        "profiles": {"height": (200, 800, 1400), "width": (200, 1066, 1400)},
    },
}
# The cases of each group, and their contenders.
GROUPS = {
    "tuned": (CASES, ("eager", "torch.compile", "torch-tensorrt", "plain", "torch2engine")),
    "guards": (CASES, ("torch2engine-unguarded", "torch2engine")),
    "others": (OTHERS, ("eager", "torch.compile", "plain", "torch2engine-half", "torch2engine")),
    "end-to-end": (END_TO_END, ("eager", "torch2engine")),
}
EVERY_CASE = {**CASES, **OTHERS, **END_TO_END}
ROUNDS, CALLS, ROUND_MS, REPEATS, TOLERANCE = 7, 20, 40, 400, 1e-2


def ours(model, args, **options):
    return t2e.convert(model, args, precision="fp16", fallback="error", cache=False, **options)


def ours_from_half(model, args, **options):
    return t2e.convert(model, args, fallback="error", cache=False, **options)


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
    "torch2engine-unguarded": functools.partial(ours, guards=False),
    "torch2engine-half": ours_from_half,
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
    rounds, calls = [], len(inputs)
    for _ in range(ROUNDS + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(calls):
            call(*inputs[index % len(inputs)])
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) * 1000 / calls)
        calls = max(len(inputs), min(CALLS, int(ROUND_MS / rounds[-1])))
    return statistics.median(rounds[2:])


def compete(case, contender, profiles):
    """Peers get the model in float16. torch2engine gets it in float32, and its inputs and outputs stay so."""
    name, *sizes = EVERY_CASE[case]
    is_ours, start = contender.startswith("torch2engine"), time.perf_counter()
    model, draw = models.make(name, torch.float32 if is_ours and contender != "torch2engine-half" else torch.half)
    inputs = [draw(*sizes) for _ in range(4)]
    torch.set_grad_enabled(False)
    call = CONTENDERS[contender](model, inputs[0], **(OPTIONS.get(case, {}) if is_ours else {}))
    for args in inputs * 2:
        call(*args)
    if name.startswith("faster_rcnn"):
        result = detection_error(name, call, inputs)
    else:
        result = error_of(model(*inputs[0]), call(*inputs[0]))
    if is_ours:
        result["unsteady_calls"] = unsteady_calls(call, inputs)
        result["right"] = result.get("right", False) and not result["unsteady_calls"]
        result.update(fp16_share=call.report.reduced_share, rewrites=call.report.rewrites, notes=call.report.notes)
    result["ready_s"] = time.perf_counter() - start

    def measure():
        result["ms"] = milliseconds(call, inputs)
        if is_ours and profiles and case not in SET_ASIDE:
            result["layers"] = [(each.layer, each.operators, each.milliseconds) for each in call.profile(*inputs[0])]
        return result

    return measure


def setting():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    return {"torch": torch.__version__, "tensorrt": choose_variant(0).load().__version__, "gpu": cuda.describe(0)}


def measure(arguments):
    run, jobs = {**setting(), "groups": [name for name in arguments.cases if name in GROUPS], "results": {}}, {}
    for name in arguments.cases:
        cases, contenders = GROUPS.get(name) or next(([name], who) for cases, who in GROUPS.values() if name in cases)
        for job in itertools.product(cases, arguments.contenders or contenders):
            jobs[job] = (compete, *job, arguments.profile)
    keys = list(jobs)
    for start in range(0, len(keys), arguments.jobs):
        batch = {key: jobs[key] for key in keys[start : start + arguments.jobs]}
        for (case, contender), result in in_turn(batch, arguments.limit):
            run["results"].setdefault(case, {})[contender] = result
            shown = {key: value for key, value in result.items() if key not in ("rewrites", "layers")}
            print(f"{case:28}{contender:24}{shown}", flush=True)
            tables.save(arguments.json, run)
    return run


def cell(result):
    if "ms" not in result:
        return "failed" if result else ""
    fault = ", not repeatable" if result.get("unsteady_calls") and result.get("error", 1) < TOLERANCE else ", wrong"
    return f"{result['ms']:.{3 if result['ms'] < 10 else 1}f}" + ("" if result.get("right") else fault)


def speed_up(results, cases, peer):
    """torch2engine's over the peer, on the cases that both ran: the geometric mean, the least, and their number."""
    pairs = [[results.get(case, {}).get(each, {}).get("ms") for each in (peer, "torch2engine")] for case in cases]
    ratios = [theirs / mine for theirs, mine in pairs if theirs and mine]
    if peer == "torch2engine" or not ratios:
        return ""
    return f"{statistics.geometric_mean(ratios):.3f} (least {min(ratios):.2f}, of {len(ratios)})"


def table(group, results):
    cases, contenders = GROUPS[group]
    contenders = [each for each in contenders if any(each in results.get(case, {}) for case in cases)]
    rows = [
        [case + ", set aside" * (case in SET_ASIDE), *(cell(results.get(case, {}).get(c, {})) for c in contenders)]
        for case in cases
        if case in results
    ]
    means = {"torch2engine's speed-up": cases, "on those set aside": [case for case in cases if case in SET_ASIDE]}
    rows += [[title, *(speed_up(results, some, c) for c in contenders)] for title, some in means.items() if some]
    return tables.markdown(["case", *contenders], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*GROUPS, *EVERY_CASE]
    parser.add_argument("cases", nargs="*", default=["tuned"], help=f"groups or cases: {' '.join(names)}")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), help="default: those of the group")
    parser.add_argument("--jobs", type=int, default=40, help="how many to prepare at once")
    parser.add_argument("--limit", type=int, default=1800, help="seconds for preparing them")
    parser.add_argument("--profile", action="store_true", help="add the time of each layer to the results")
    tables.add_options(parser, "speed.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"unknown cases: {' '.join(unknown)}")
    run = tables.load(arguments.from_json) if arguments.from_json else measure(arguments)
    for group in run["groups"]:
        tables.show(group, table(group, run["results"]), run, arguments.page)
    mine = [row[name] for row in run["results"].values() for name in row if name.startswith("torch2engine")]
    return int(not all(result.get("right") for result in mine))


if __name__ == "__main__":
    sys.exit(main())
