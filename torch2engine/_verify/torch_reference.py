"""A PyTorch module as the reference. The caller holds `preserve_state` for it."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._core.arrays import DTYPES, Array, Calls, StoredArray, numpy_dtype
from .._core.calls import structure
from .._core.calls.call import Call, list_hint
from .._core.calls.signature import Signature
from .._core.calls.spec import EngineSpec, TensorSpec
from .._core.calls.stored import StoredCalls
from .._core.comparison import compare_arrays
from .._core.graph.origin import Origin
from .._core.graph.ranges import RecordedRanges
from .._core.progress import log
from .._runtime.pytorch.calls import input_tensors
from .._runtime.pytorch.hybrid import private_copy
from .._runtime.pytorch.memory import dtype_name, is_tensor, to_numpy
from .._runtime.pytorch.model_state import ModelChangesStateError, owned_tensors
from ..errors import Error, ExportError, InputError, brief
from .compare import compare_outputs
from .model_runner import ChangesArgumentsError, ModelRunner, home_of
from .perturbed import perturbed_results
from .ranges import RangeRecorder, RoundingSimulator
from .reference import Reference, ReferenceFailedError
from .ties import Key, Ties
from .torch_ties import TieTurner, TieWatch

_Result = TypeVar("_Result")

_REPEAT_TOLERANCE = 1e-5
_HALVES = ("float16", "bfloat16")
_COPY_TOLERANCES = {"float16": 5e-3, "bfloat16": 2.5e-2}  # Half of verification's. For other types, 5e-4.
_MEMORY_FOR_A_COPY = 6  # Times the weights. The builder and the engine need their share of the GPU too.


class TorchReference(Reference):
    """`own` runs the user's model. If that is on the CPU, `gpu_copy` may run a copy of it, which is much faster.

    `calls` has the tensors of each sample, on the host. `ranges`, where asked for, come from the samples' runs.
    """

    name = "PyTorch"

    def __init__(
        self, model: nn.Module, signature: Signature, inputs: Sequence[TensorSpec], devices: Sequence[torch.device]
    ) -> None:
        super().__init__(signature)
        self.model, self.inputs = model, inputs
        self.calls: Calls = ()
        self._hint = ""
        self.ranges: RecordedRanges | None = None
        home = home_of(model)
        moved = home is not None and not any(device.type == "cuda" for device in devices)
        self.own = ModelRunner(model, signature, [home] * len(devices) if home and moved else devices)
        self.gpu_copy: ModelRunner | None = None
        self.on_gpu = self.own.device.type == "cuda"
        apart = zip(inputs, devices, strict=True)
        self.inputs_on_cpu = tuple(s.name for s, device in apart if self.on_gpu and not moved and device.type == "cpu")

    @classmethod
    def of(cls, model: nn.Module, example: Call, samples: Iterable[Call]) -> TorchReference:
        """Stores the calls. `learn` must follow."""
        signature = Signature.of(model.forward, example, is_tensor)
        tensors = input_tensors(signature, example.args, example.kwargs)
        if not tensors:
            raise InputError("The example holds no torch tensor. Pass the model's inputs as tensors.")
        self = cls(model, signature, _specs(signature.tensor_names, tensors, InputError), [t.device for t in tensors])
        numbered = enumerate(itertools.chain([example], samples), 1)
        self.calls = StoredCalls(self._to_store(call, number) for number, call in numbered)
        self._hint = list_hint(example)
        return self

    @classmethod
    def like(
        cls, model: nn.Module, signature: Signature, engine_spec: EngineSpec, on_cpu: Container[str], is_random: bool
    ) -> TorchReference:
        """For a model whose calls and results are known from its conversion."""
        cpu = torch.device("cpu")
        devices = [cpu if spec.name in on_cpu else home_of(model) or cpu for spec in engine_spec.inputs]
        self = cls(model, signature, engine_spec.inputs, devices)
        self.is_random, self.outputs = is_random, tuple(engine_spec.outputs)
        return self

    def _to_store(self, call: Call, number: int) -> list[Array | StoredArray]:
        try:
            tensors = input_tensors(self.signature, call.args, call.kwargs)
        except InputError as error:
            raise InputError(
                f"Call {number} differs from the example: {error} Only tensors may vary between calls.{list_hint(call)}"
            ) from None
        _specs(self.signature.tensor_names, tensors, InputError)
        named = zip(self.signature.tensor_names, tensors, strict=True)
        return [call._stored.get(name) or to_numpy(tensor) for name, tensor in named]

    def learn(self, gpu: int | None, record_ranges: bool, may_write_inputs: bool = False) -> None:
        """Runs the example to learn the result's structure, that the model keeps no state, and where it can run."""
        self.ranges = RecordedRanges() if record_ranges else None
        try:
            copy = None if gpu is None or self.on_gpu else self._copy_to(torch.device("cuda", gpu))
            while (first := self._learn_result_or_changes(may_write_inputs)) is None:
                copy = copy and ModelRunner(copy.model, self.signature, copy.devices, is_copy=True)
            if copy is None:
                self._require_no_state(first)
            elif not self._adopt(copy, first):
                self._require_no_state(self._learn_result())
            self._learn_whether_order_matters()
        except ReferenceFailedError as error:
            raise InputError(f"The model itself fails on the example: {error}.{self._hint}") from error

    def _learn_result_or_changes(self, may_write_inputs: bool) -> list[Array] | None:
        """None if the model has changed an argument. From then on, that argument counts as part of its result."""
        signature = self.signature
        try:
            return self._learn_result()
        except ChangesArgumentsError as error:
            if any(tree.kind == "complex" for name in error.names for tree in signature.arguments[name].walk()):
                raise
            self.signature = replace(signature, changes=error.names)
        except ModelChangesStateError as error:
            if not may_write_inputs or error.argument is None or error.argument in signature.writes:
                raise
            writes = (*signature.writes, error.argument)
            self.signature = replace(signature, changes=(*signature.changes, error.argument), writes=writes)
        self.own.restore()
        self.own = ModelRunner(self.model, self.signature, self.own.devices)
        return None

    def _learn_result(self) -> list[Array]:
        buffers = {name: value for name, value in self.model.state_dict(keep_vars=True).items() if is_tensor(value)}
        first = self.own.call(self.calls[0])
        self.is_random = self.own.drew_random_numbers
        for name, now in self.model.state_dict(keep_vars=True).items():
            if name in buffers and now is not buffers[name] and not torch.equal(now, buffers[name]):
                raise ModelChangesStateError(
                    f"The model replaces its tensor {name!r} as it runs, which an engine cannot reproduce. "
                    "Pass state in as an argument and return the new state."
                )
        self.signature = replace(self.signature, result=structure.describe(first, "output", is_tensor))
        tensors = structure.flatten(self.signature.result, first, is_tensor)
        if not tensors:
            raise ExportError(
                f"The model returns no tensor, but {type(first).__name__}. An engine can only give tensors, "
                "so return the result as one."
            )
        taken = set(self.signature.tensor_names)
        names = [name + ".result" * (name in taken) for name in self.signature.result.tensor_names]
        self.outputs = _specs(names, tensors, ExportError)
        return [to_numpy(tensor).copy() for tensor in tensors]

    def _require_no_state(self, first: Sequence[Array]) -> None:
        """The second call finds the model as the first has left it."""
        again = self.expected(self.calls[0], is_sample=True) if self.ranges is None else self.run(self.calls[0])
        tolerance = 5e-2 if self.on_gpu else _REPEAT_TOLERANCE  # A GPU's atomic additions make small differences.
        for spec, a, b in zip(self.outputs, first, again, strict=True):
            if not self.is_random and compare_arrays(a, b, tolerance, outliers=False).problem:
                raise ModelChangesStateError(
                    f"The model gives a different {spec.name!r} when called twice with the example, so it "
                    "keeps state or draws random numbers outside torch. Pass state in as an argument, and "
                    "take random numbers from torch, as with torch.rand."
                )

    def _copy_to(self, device: torch.device) -> ModelRunner | None:
        size = sum(tensor.nbytes for tensor in owned_tensors(self.model).values() if tensor.layout == torch.strided)
        try:
            if _MEMORY_FOR_A_COPY * size < torch.cuda.mem_get_info(device)[0]:
                devices = [device] * len(self.inputs)
                return ModelRunner(private_copy(self.model, device), self.signature, devices, is_copy=True)
        except (Error, RuntimeError) as error:
            log.info("The reference runs on the CPU, as the model cannot be copied to the GPU: %s", brief(error))
        return None

    def _adopt(self, copy: ModelRunner, wanted: Sequence[Array]) -> bool:
        """Uses the copy from now on, if it gives the model's own result on the GPU, and does so twice in a row."""
        example = self.calls[0]
        tolerance = max(_COPY_TOLERANCES.get(spec.dtype, 5e-4) for spec in (*self.inputs, *self.outputs))

        def ties() -> Ties:
            return replace(self.ties(example, tolerance), nearby=perturbed_results(self, example, first, tolerance))

        try:
            results = self._once(copy, lambda runner: [self._tensors(runner.call(example)) for _ in range(2)])
            first, again = ([to_numpy(tensor) for tensor in result] for result in results)
            self.gpu_copy = copy
            alike = all(t.is_cuda for t in results[0]) and [a.dtype for a in first] == [a.dtype for a in wanted]
            reason = "" if alike else "an output has another type, or is on the CPU"
            if alike and not self.is_random:
                same = [compare_arrays(a, b, _REPEAT_TOLERANCE) for a, b in zip(first, again, strict=True)]
                same += compare_outputs(first, wanted, tolerance, True, ties)  # The ties are those of the copy's run.
                named = zip(self.outputs * 2, same, strict=True)
                reason = next((f"{spec.name!r} {each.problem}" for spec, each in named if each.problem), "")
        except (ReferenceFailedError, Error) as error:
            reason = brief(error)
        if reason:
            log.info("The reference runs on the CPU, as a copy on the GPU fails: %s", reason)
            self.gpu_copy = None
        return not reason

    def _learn_whether_order_matters(self) -> None:
        """A model that goes through a mapping's values gives another result for another order of its keys."""
        arguments = self.signature.arguments
        if not any(tree.kind == "mapping" and len(tree.keys) > 1 for top in arguments.values() for tree in top.walk()):
            return
        try:
            flipped = self._on_fastest(lambda each: self._arrays(each.call(self.calls[0], None, _reversed_mappings)))
            pairs = zip(self.expected(self.calls[0], is_sample=True), flipped, strict=True)
            matters = any(compare_arrays(a, b, 1e-3).problem for a, b in pairs)
        except (ReferenceFailedError, ExportError):
            matters = True
        if matters:
            self.signature = replace(
                self.signature, arguments={n: structure.with_order(t) for n, t in arguments.items()}
            )

    def _tensors(self, result: Any) -> Sequence[torch.Tensor]:
        try:
            return structure.flatten(self.signature.result, result, is_tensor)
        except InputError as error:
            raise ExportError(
                f"The model's result changes in more than its tensors from call to call: {error} "
                "Return a tensor in place of each Python number, and stack lists whose length varies."
            ) from None

    def _arrays(self, result: Any) -> list[Array]:
        return [to_numpy(tensor) for tensor in self._tensors(result)]

    def _once(self, runner: ModelRunner, action: Callable[[ModelRunner], _Result]) -> _Result:
        try:
            return action(runner)
        finally:
            for each in {runner, self.own}:  # A copy's hooks may still write to the model that it was made from.
                each.restore()

    def _on_fastest(self, action: Callable[[ModelRunner], _Result]) -> _Result:
        """On the GPU copy. Where that fails, the model itself decides, as the GPU may only lack memory or a kernel."""
        if self.gpu_copy is not None:
            try:
                return self._once(self.gpu_copy, action)
            except (ReferenceFailedError, ExportError) as error:
                log.info("The copy on the GPU fails, so the model runs on the CPU: %s", error)
        return self._once(self.own, action)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self._on_fastest(lambda runner: self._arrays(runner.call(arrays)))

    def run_sample(self, arrays: Sequence[Array]) -> list[Array]:
        if (ranges := self.ranges) is None:
            return self.run(arrays)

        def record(runner: ModelRunner) -> list[Array] | None:
            recorder = RangeRecorder(runner.model)
            outputs = self._arrays(runner.call(arrays, recorder.watching()))
            recorder.add_to(ranges)
            return None if recorder.changes_result else outputs

        return self._on_fastest(record) or self.run(arrays)

    @property
    def runs_on_gpu(self) -> bool:
        return self.on_gpu or self.gpu_copy is not None

    def run_rounded(
        self, arrays: Sequence[Array], dtype: str, only: Container[Origin] | None = None, *, noise: float = 0
    ) -> list[Array]:
        """The result with the matmuls and convolutions in reduced precision: all of them, or `only` some."""

        def run(runner: ModelRunner) -> list[Array]:
            return self._arrays(runner.call(arrays, RoundingSimulator(runner.model, dtype, only, noise).watching()))

        return self._on_fastest(run)

    def run_in_float32(self, arrays: Sequence[Array]) -> list[Array]:
        if self._float32_copy is None:
            return super().run_in_float32(arrays)
        wide = [array.astype(np.float32) if array.dtype.name in _HALVES else array for array in arrays]
        try:
            outputs = self._once(self._float32_copy, lambda runner: self._arrays(runner.call(wide)))
        except ExportError as error:
            raise ReferenceFailedError(brief(error)) from error
        return [each.astype(numpy_dtype(spec.dtype)) for each, spec in zip(outputs, self.outputs, strict=True)]

    @functools.cached_property
    def _float32_copy(self) -> ModelRunner | None:
        if self.is_random or not any(dtype_name(each) in _HALVES for each in self.model.parameters()):
            return None
        runner = self.gpu_copy or self.own
        try:
            return ModelRunner(private_copy(self.model, runner.device).float(), self.signature, runner.devices, True)
        except (Error, RuntimeError) as error:
            log.info("The model cannot be copied to float32: %s", brief(error))
            return None

    def ties(self, arrays: Sequence[Array], tolerance: float) -> Ties:
        def replay(runner: ModelRunner, key: Key, result: Array) -> Sequence[Array]:
            try:
                return self._once(runner, lambda each: self._arrays(each.call(arrays, TieTurner(key, result))))
            except (ReferenceFailedError, ExportError):
                return ()

        def watch(runner: ModelRunner) -> Ties:
            ties = Ties(tolerance, replay=functools.partial(replay, runner))
            watcher = TieWatch(ties)
            ties.behind = list(map(watcher.behind, self._tensors(runner.call(arrays, watcher))))
            return ties

        return self._on_fastest(watch)

    def submodule_outputs(self, arrays: Sequence[Array]) -> list[tuple[str, Array]]:
        found: list[tuple[str, Array]] = []
        for path, module in self.model.named_modules():

            def record(_module: nn.Module, args: Any, result: Any, path: str = path) -> None:
                tensors = [leaf for leaf in tree_leaves(result) if is_tensor(leaf) and dtype_name(leaf) in DTYPES]
                given = set(map(id, tree_leaves(args)))  # What it only passes on, none of its nodes computes.
                own = [tensor for tensor in tensors if id(tensor) not in given] or tensors[-1:]
                if own and not own[0].is_nested:
                    found.append((path, np.array(to_numpy(own[0]))))

            module.register_forward_hook(record)  # `_once` takes the hooks off again.
        self._once(self.own, lambda runner: runner.call(arrays))
        return found


def _reversed_mappings(value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _reversed_mappings(value[key])) for key in reversed(value))
    return type(value)(map(_reversed_mappings, value)) if type(value) in (list, tuple) else value


def _specs(names: Sequence[str], tensors: Sequence[torch.Tensor], error: type[Exception]) -> tuple[TensorSpec, ...]:
    for name, tensor in zip(names, tensors, strict=True):
        if dtype_name(tensor) not in DTYPES:
            raise error(f"{name!r} has dtype {dtype_name(tensor)}, but engines take and give only {DTYPES}.")
    return tuple(TensorSpec(name, dtype_name(t), tuple(t.shape)) for name, t in zip(names, tensors, strict=True))
