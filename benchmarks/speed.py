"""Times torch2engine beside its peers on one GPU, in half precision, and checks every result.

    python -m benchmarks.speed [CASE ...] [--contenders ...] [--json FILE]

All contenders are prepared at once, each in its own process, and then timed one at a time. A time is the median of
7 rounds of back-to-back calls. Whole calls rotate through four inputs; the plain pipeline's bare replay binds one.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import torch2engine as t2e
from benchmarks import models
from benchmarks.processes import PROCESSES
from torch2engine._builder.choice import choose_flavour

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
# Sizes in these depend on the data, and no peer converts them whole.
END_TO_END = {"faster_rcnn-800x1066": ("faster_rcnn", 800, 1066), "vits-100": ("vits", 100)}
ROUNDS, CALLS, TOLERANCE = 7, 20, 1e-2


def ours(model, args):
    # In float16, rounding changes which random proposals win and how long each phoneme is. `error_of` says how much.
    chaotic = type(model).__name__ in ("FasterRCNN", "VitsModel")
    return t2e.convert(model, args, fallback="error", verify=not chaotic)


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
    trt = choose_flavour(0).load()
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


def error_of(expected, actual):
    """The relative L2 error. For a detector, the share of boxes that no box of the same label overlaps by 0.9."""
    if isinstance(expected, list) and isinstance(expected[0], dict):
        from torchvision.ops import box_iou

        want, got = expected[0], actual[0]
        overlaps = box_iou(want["boxes"].float(), got["boxes"].float()) * (want["labels"][:, None] == got["labels"])
        return {
            "detections": [len(want["boxes"]), len(got["boxes"])],
            "unmatched": 1 - (overlaps > 0.9).any(1).float().mean().item(),
        }
    want, got = models.first(expected).float(), models.first(actual).float()
    if want.shape != got.shape:
        return {"shapes": [want.shape, got.shape]}
    error = ((got - want).norm() / want.norm()).item()
    return {"error": error, "right": error < TOLERANCE}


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


def compete(pipe, case, contender):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        name, *sizes = {**CASES, **END_TO_END}[case]
        model, draw = models.make(name, torch.half)
        inputs = [draw(*sizes) for _ in range(4)]
        with torch.no_grad():
            call = CONTENDERS[contender](model, inputs[0])
            for args in inputs:
                call(*args)
            result = error_of(model(*inputs[0]), call(*inputs[0]))
            pipe.send({"ready": True})
            pipe.recv()
            pipe.send({"ms": milliseconds(call, inputs), **result})
    except Exception as error:
        pipe.send({"failed": f"{type(error).__name__}: {error}"[:600]})


def receive(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else {"failed": "not ready in time"}
    except EOFError:
        return {"failed": "its process crashed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}; also: {' '.join(END_TO_END)}")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--limit", type=int, default=1800, help="seconds for preparing")
    parser.add_argument("--json", default="speed.json")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    workers = {}
    for case in arguments.cases or CASES:
        for contender in arguments.contenders:
            if case in CASES or contender in ("eager", "torch2engine"):
                mine, theirs = PROCESSES.Pipe()
                workers[case, contender] = PROCESSES.Process(target=compete, args=(theirs, case, contender)), mine
                workers[case, contender][0].start()
                theirs.close()
    deadline = time.monotonic() + arguments.limit
    states = {key: receive(pipe, deadline - time.monotonic()) for key, (_, pipe) in workers.items()}
    for key in (key for key, state in states.items() if "failed" in state):
        workers[key][0].kill()
    results = {}
    for (case, contender), (process, pipe) in workers.items():
        if "ready" in states[case, contender]:
            pipe.send("go")
            states[case, contender] = receive(pipe, 120)
            process.kill()
        results.setdefault(case, {})[contender] = states[case, contender]
        print(f"{case:22}{contender:16}{states[case, contender]}", flush=True)
    setting = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tensorrt": choose_flavour(0).load().__version__,
    }
    Path(arguments.json).write_text(json.dumps({**setting, "results": results}, indent=1), encoding="utf-8")
    mine = [row["torch2engine"] for row in results.values() if "torch2engine" in row]
    return int(any("failed" in result or result.get("right") is False for result in mine))


if __name__ == "__main__":
    sys.exit(main())
