"""Timing one convolution with and without an optimization pass, where the faster form depends on the GPU and shape."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import torch

from .._build.rewrites.form import Rewrite
from .._core.arrays import Array, Calls
from .._core.engine import Engine
from .._core.graph.analysis import static_shape
from .._core.graph.graph import operands
from .._core.graph.onnx_files import read_onnx
from .._core.options import Options
from .._core.progress import log
from .._core.retry import AttemptFailed
from .._core.storage.cache import Cache, digest, environment
from .._runtime.on_tensorrt import TensorRTExecutor
from .._runtime.pytorch.executors import torch_device
from .._runtime.pytorch.memory import TorchMemory, from_numpy
from .._runtime.pytorch.timing import gpu_milliseconds, is_busy
from ..build import compile_graph, finished, rewriting_for, rewritten, settings_for
from ..errors import Error, brief
from .results import Target

_MOST_LAYERS = 4  # For one graph. Each takes two builds.
_WORTH_A_CHANGE = 0.9
_AS_IT_IS = "as it is"


class LayerTimer:
    """Remembers each winner for the rest of the conversion, and in the cache for every model with such a layer."""

    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._cache = target, Cache.of(options.cache)
        self._options = Options(guards=False, cache=False, progress=False)
        self._winners: dict[str, str] = {}
        self._timed = 0

    def is_faster(self, rewrite: Rewrite, node: ir.Node) -> bool | None:
        """None with no GPU, once enough layers have been timed, or if either form fails."""
        target = self._target
        if target.gpu is None or target.variant is None:
            return None
        layer = layer_alone(node)
        key = digest([layer.SerializeToString()], [rewrite.name, environment(target.variant, target.gpu)])
        if key not in self._winners:
            known = self._cache.winner(key, "layer") if self._cache else ""
            self._winners[key] = known if known in (rewrite.name, _AS_IT_IS) else self._winner(rewrite, layer, key)
        return self._winners[key] == rewrite.name if self._winners[key] else None

    def _winner(self, rewrite: Rewrite, layer: onnx.ModelProto, key: str) -> str:
        self._timed += 1
        if self._timed > _MOST_LAYERS:
            return ""
        try:
            before, after = self._milliseconds(rewrite, layer)
        except (AttemptFailed, Error) as failure:
            log.info("A layer could not be timed with %s: %s", rewrite.name, brief(failure))
            return ""
        log.info("A layer takes %.3f ms with %s, and %.3f ms without.", after, rewrite.name, before)
        winner = rewrite.name if after < _WORTH_A_CHANGE * before else _AS_IT_IS
        if self._cache and not is_busy(torch_device(self._target.gpu)):
            self._cache.put_winner(key, "layer", winner)
        return winner

    def _milliseconds(self, rewrite: Rewrite, layer: onnx.ModelProto) -> list[float]:
        gpu, device = self._target.gpu, torch_device(self._target.gpu)
        assert gpu is not None
        engines, data = self.engines(rewrite, layer)
        tensors = [from_numpy(data).to(device)]
        executors = (TensorRTExecutor(engine, TorchMemory(device), gpu, True, ()) for engine in engines)
        with torch.cuda.device(device):
            return [gpu_milliseconds(functools.partial(executor, tensors)) for executor in executors]

    def engines(self, rewrite: Rewrite, layer: onnx.ModelProto) -> tuple[list[Engine], Array]:
        """The layer with random weights, without the rewrite and with it, and an input."""
        filled, random = onnx.ModelProto(), np.random.default_rng(0)
        filled.CopyFrom(layer)
        shapes = {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in filled.graph.input}
        data, *weights = (random.uniform(-0.1, 0.1, shape).astype(np.float16) for shape in shapes.values())
        filled.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, list(shapes)[1:]))
        del filled.graph.input[1:]
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(functools.partial(self._engine, filled, [[data]]), ([], [rewrite]))), data

    def _engine(self, layer: onnx.ModelProto, calls: Calls, optimizations: list[Rewrite]) -> Engine:
        graph, variant, options = read_onnx(layer), self._target.variant, self._options
        assert variant is not None
        rewriting = replace(rewriting_for(graph, calls, options), is_faster=lambda rewrite, node: True)
        graph = finished(rewritten(graph, variant, rewriting, optimizations), variant, calls, options, tf32=True)
        return compile_graph(graph, settings_for(variant, self._target.gpu, options), calls)


def layer_alone(node: ir.Node) -> onnx.ModelProto:
    """A static convolution in float16, with its weights as inputs. Its channels come last, as inside an engine."""
    helper, half = onnx.helper, onnx.TensorProto.FLOAT16
    (batch, channels, *sides), *weights = (static_shape(value) or () for value in operands(node))
    sizes, last = (batch, *sides, channels), len(sides) + 1
    before = helper.make_node("Transpose", ["data"], ["given"], perm=[0, last, *range(1, last)])
    after = helper.make_node("Transpose", ["made"], ["result"], perm=[0, *range(2, last + 1), 1])
    shapes = {"data": sizes, **{f"weight{n}": shape for n, shape in enumerate(weights)}}
    layer = helper.make_node(node.op_type, ["given", *list(shapes)[1:]], ["made"])
    layer.attribute.extend(ir.to_proto(attribute) for _, attribute in sorted(node.attributes.items()))
    inputs = [helper.make_tensor_value_info(name, half, shape) for name, shape in shapes.items()]
    outputs = [helper.make_tensor_value_info("result", half, None)]
    graph = helper.make_graph([before, layer, after], "layer", inputs, outputs)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    return onnx.shape_inference.infer_shapes(model)
