"""Step three: a callable module around the engine."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from ._core.calls import structure
from ._core.calls.call import collect_calls
from ._core.calls.probes import synthetic_call
from ._core.calls.spec import TensorSpec, corner
from ._core.engine import Engine
from ._core.options import Options
from ._core.program import Basis, Part, Program
from ._core.report.report import Report
from ._core.report.snapshot import Timer, Times
from ._core.storage.archive import save_program
from ._core.storage.files import PathLike
from ._core.storage.source_paths import without_folder_names
from ._runtime.executor import Executor
from ._runtime.layer_times import Timing
from ._runtime.pending import LastCall, PendingGuards
from ._runtime.profile import LayerTime, attributed, table
from ._runtime.pytorch.calls import input_tensors
from ._runtime.pytorch.capture import refuse_capture
from ._runtime.pytorch.executors import torch_device
from ._runtime.pytorch.hybrid import ENGINE_CALLS, HybridModule, private_copy, refusal_is_final
from ._runtime.pytorch.memory import from_numpy, is_tensor
from ._runtime.pytorch.replay import Replay
from ._runtime.pytorch.view import view_of_method
from ._runtime.stream_state import capturing
from .errors import BuildError, EnvironmentProblem, InputError, brief

if TYPE_CHECKING:
    from ._verify.new_shapes import ShapeChecks

__all__ = ["EngineModule"]

_WARM_UP_CALLS = 3  # The first compiles kernels, the second captures a CUDA graph, and the third replays it.


class OutOfMemory(EnvironmentProblem, torch.OutOfMemoryError):
    """Code that catches torch's own error catches this too."""


class EngineModule(nn.Module):
    """A converted model, for inference. `convert` and `load` make it.

    Call it with the model's own arguments, from any thread. Its outputs have the same structure and dtypes as the
    model's. A call that the engine was not built for, such as a size outside the profiles, raises `InputError`.

    It cannot be trained, cast, moved or pickled. `copy.deepcopy` gives a module that shares the engines.

    Attributes:
        device: Where the outputs are. Inputs are moved there.
        dtype: The model's floating-point type. Its public attributes that hold no tensors, such as `config`, can be
            read too.
    """

    def __init__(
        self, program: Program, executors: Sequence[Executor], gpu: int | None, model: nn.Module | None = None
    ) -> None:
        """For `convert` and `load`. `model` is a private copy of the original, for whatever runs in PyTorch."""
        super().__init__()
        self.training = False
        self.device = torch_device(gpu)
        self._basis = Basis()
        self._last_call = LastCall()
        self._shape_checks: ShapeChecks | None = None
        self._checks_new_shapes = False
        self._original: HybridModule | None = None  # It takes all calls, where the engines are too slow.
        self._adopt(program, executors, model)

    def _adopt(self, program: Program, executors: Sequence[Executor], model: nn.Module | None) -> None:
        self._hybrid = None if model is None else HybridModule(model, program, executors, self.device)
        self._program = program
        self._signature = program.signature
        self._executors = executors
        self._is_shared = False
        self._timer = Timer(self._times_for_report) if self.backend == "tensorrt" else None

    @property
    def backend(self) -> str:
        """What executes calls: "tensorrt" or "onnxruntime"."""
        return "tensorrt" if self.device.type == "cuda" else "onnxruntime"

    @property
    def engines(self) -> tuple[Engine, ...]:
        """The TensorRT engines: one for a whole model, several for its parts, or none if nothing was built."""
        return tuple(part.engine for part in self._program.parts if part.engine is not None)

    @property
    def report(self) -> Report:
        """What the conversion did and what it checked. Print it, or `save` it as a web page."""
        return self._as_it_runs.whole_report(self.backend, [self._timer])

    @property
    def _as_it_runs(self) -> Program:
        """For the report. What is saved does not say that calls run in PyTorch, as a loaded file's do not."""
        program = self._program
        return program if self._original is None else replace(program, report=program.report._too_slow())

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype`, and a `shape` with names for its dynamic axes."""
        return self._program.engine_spec.inputs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on torch's current stream. Like a PyTorch call, it may return before the GPU has finished."""
        result, guards = self._start(self._tensors(args, kwargs))
        self._last_call.replace(guards)  # This call is under way first, so that the GPU is never idle.
        return self._signature.delivered(result, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """It stands in for the model: `dtype`, and the model's public attributes that hold no weights, can be read."""
        if name.startswith("_") or "_last_call" not in vars(self) or name in self._modules:
            return super().__getattr__(name)
        program = self._program
        if name in program.attributes:
            return program.attributes[name]
        specs = (*program.engine_spec.inputs, *program.engine_spec.outputs)
        if name == "dtype":
            return getattr(torch, next((spec.dtype for spec in specs if "float" in spec.dtype), "float32"))
        raise AttributeError(
            f"An EngineModule has no {name!r}: it takes the model's call, and holds its plain attributes. To keep the "
            "model's other methods and its submodules, use torch2engine.accelerate(model, run)."
        )

    def reset(self) -> None:
        """Returns to the state that the model had at its conversion. Without state, it does nothing."""

    def synchronize(self) -> None:
        """Waits for this thread's calls, and raises `InputError` if the last one tripped a guard.

        A call that does not wait for the GPU cannot raise for a bad index or an overflow. Its outputs are NaN, and the
        thread's next call raises. So call this after a thread's last call.
        """
        refuse_capture()
        self._last_call.replace(None)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def warm_up(self, calls: Iterable[Any]) -> None:
        """Prepares for the shapes of these calls, so that the first real call at each is fast.

        It compiles their kernels and captures their CUDA graphs on the current stream. It also checks the first result
        at each shape, as `check_new_shapes` does.

        Args:
            calls: The calls, each written like `convert`'s example.
        """
        if self._shape_checks is None:
            self._shape_checks = self._new_shape_checks(Options(), None, ())
        for call in collect_calls(None, calls):
            with torch.no_grad(), capturing(True):
                tensors = self._tensors(call.args, call.kwargs)
                for _ in range(_WARM_UP_CALLS):
                    if (guards := self._start(tensors, check=True)[1]) is not None:
                        guards.wait()
        self.synchronize()

    def _check_new_shapes(self, options: Options, model: nn.Module | None, on_cpu: Sequence[str]) -> None:
        """Turns `check_new_shapes` on. `model` is a private copy of the original."""
        self._shape_checks, self._checks_new_shapes = self._new_shape_checks(options, model, on_cpu), True

    def _new_shape_checks(self, options: Options, model: nn.Module | None, on_cpu: Sequence[str]) -> ShapeChecks:
        from ._export.describe import verifier_for  # Running an engine needs none of that.
        from ._verify.new_shapes import ShapeChecks

        # The user's verify function takes the whole model's result, and not a part's.
        chosen = options if model is not None or self._program.host is None else Options()
        return ShapeChecks(
            self._program,
            self.device,
            lambda reference, arrays: verifier_for(reference, [arrays], 1, chosen),
            model,
            on_cpu,
            options.fallback == "torch",
        )

    def _tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[torch.Tensor]:
        signature = self._signature
        tensors = input_tensors(signature, args, kwargs)
        for tensor in tensors:
            if tensor.requires_grad and torch.is_grad_enabled():
                name = next(n for n, each in zip(signature.tensor_names, tensors, strict=True) if each is tensor)
                raise InputError(
                    f"{name!r} requires gradients, but an engine gives none. Use torch.no_grad(), or .detach()."
                )
        return tensors

    def _run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The result, once its guards are known to hold."""
        result, guards = self._start(tensors)
        if guards is not None:
            guards.wait()
        return result

    def _needs_check(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._shape_checks is not None and self._shape_checks.must_see(tensors, self._checks_new_shapes)

    def _replay(self, tensors: Sequence[torch.Tensor]) -> Replay:
        return Replay(
            self._executors[0] if self._program.host is None else None,
            lambda tensors: structure.flatten(self._signature.result, self._run(tensors), is_tensor),
            tensors,
        )

    def _start(self, tensors: Sequence[torch.Tensor], check: bool = False) -> tuple[Any, PendingGuards | None]:
        """The result, and the guards that are still running on the GPU, if any. `check` compares it at a new shape."""
        refuse_capture()
        try:
            try:
                if self._original is not None:
                    return self._original(tensors), None
                checks = self._shape_checks
                if checks is not None and checks.must_see(tensors, check or self._checks_new_shapes):
                    return checks.run(tensors, self._on_engines), None
                if self._program.host is not None:
                    return self._on_engines(tensors), None
                outputs, guards = self._executors[0].start(tensors)
                return structure.assemble(self._signature.result, iter(outputs)), guards
            except (BuildError, InputError) as error:  # Data that takes another branch can stop a run before its guard.
                if refusal_is_final(error) or self._hybrid is None or self._program.host is not None:
                    raise
            return self._hybrid(tensors), None
        except torch.OutOfMemoryError as error:
            call = self._program.engine_spec.show_call([tensor.shape for tensor in tensors])
            raise OutOfMemory(
                f"{call}, and the GPU ran out of memory for it. Free some, or convert with a smaller profile. "
                f"The module still works. {brief(str(error), 160)}"
            ) from error

    def _on_engines(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._program.host is None:
            return structure.assemble(self._signature.result, iter(self._executors[0](tensors)))
        assert self._hybrid is not None
        return self._hybrid(tensors)

    def save(self, path: PathLike, *, graph: bool = True) -> None:
        """Writes the model to one file, for `torch2engine.load`. If that fails, an earlier file there stays whole.

        Args:
            path: The file, by convention named *.t2e.
            graph: Whether to store the ONNX graph, from which `load` rebuilds the engine for another GPU or TensorRT.
                Without it, the file is about half the size.
        """
        save_program(without_folder_names(self._program), path, graph)

    def refit(self, model: nn.Module, *, samples: Iterable[Any] | None = None) -> None:
        """Gives the engine the model's present weights, with no export or build, and verifies the result.

        The module must have been converted with `refittable=True`. After an error, it still has its old weights.

        Args:
            model: A model with the same layers as the one that was converted.
            samples: The calls to verify on. By default they are the first four of the conversion, or after `load` the
                file's own test input.
        """
        from ._export.describe import unwrapped  # Running an engine needs none of that.

        model, site = unwrapped(model), self._program.site
        self._refit(view_of_method(model, site[1]) if site else model, samples, compares_constants=True)

    def _refit(self, model: nn.Module, samples: Iterable[Any] | None, compares_constants: bool = False) -> None:
        from ._pipeline.refit import refit

        gpu = self.device.index

        def wrap(program: Program, executors: Sequence[Executor], model: nn.Module | None) -> Callable[..., Any]:
            return EngineModule(program, executors, gpu, model)._run

        self._adopt(
            *refit(
                self._program,
                self._executors,
                self._basis,
                gpu,
                model,
                samples,
                wrap,
                is_shared=self._is_shared,
                has_fallback=self._hybrid is not None,
                compares_constants=compares_constants,
            )
        )
        if self._original is not None:
            self._original = HybridModule(private_copy(model, self.device).eval(), self._program, (), self.device)
        if (checks := self._shape_checks) is not None:
            original = None if checks.model is None else private_copy(model, self.device).eval()
            self._shape_checks = checks.for_weights(self._program, original)

    def profile(self, /, *args: Any, **kwargs: Any) -> list[LayerTime]:
        """Runs one call, and prints the time that each of the engine's layers takes.

        It also returns the layers, each with its `layer` name, `submodules`, `operators` and `milliseconds`.
        """
        refuse_capture()
        layers = self._layer_times(self._tensors(args, kwargs))
        print(table(layers, f"{self.backend} ({self.device})"))
        return layers

    def _layer_times(self, tensors: Sequence[torch.Tensor]) -> list[LayerTime]:
        return [layer for part, timings in self._timings(tensors) for layer in attributed(timings, part)]

    def _times_for_report(self) -> Times:
        """On noise, at the sizes that the first profile is tuned for."""
        refuse_capture()
        engine_spec = self._program.engine_spec
        arrays = synthetic_call(engine_spec, corner(engine_spec.profiles[0], 1))
        times: dict[str, list[tuple[Sequence[str], float]]] = {}
        with torch.no_grad():
            for part, timings in self._timings([from_numpy(array).to(self.device) for array in arrays]):
                times.setdefault(part.path, []).extend((each.nodes, each.milliseconds) for each in timings)
        return times

    def _timings(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Part, list[Timing]]]:
        calls = [(self._program.parts[0], self._executors[0], list(tensors))]
        if self._program.host is not None:
            calls = []
            token = ENGINE_CALLS.set(calls)
            try:
                self._on_engines(tensors)
            finally:
                ENGINE_CALLS.reset(token)
        return [(part, executor.time_layers(call)) for part, executor, call in calls]

    def train(self, mode: bool = True) -> EngineModule:
        """Changes nothing: an engine is always in eval mode."""
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> EngineModule:
        """`.to()`, `.half()` and their kin come here, from a parent module too."""
        engine_spec = self._program.engine_spec
        kinds = {getattr(torch, spec.dtype) for spec in (*engine_spec.inputs, *engine_spec.outputs)}
        for before in (torch.empty(0, dtype=kind, device=self.device) for kind in kinds):
            after = fn(before)
            if after.dtype != before.dtype:
                raise InputError(
                    f"An engine's types are fixed, so it cannot be cast from {before.dtype} to {after.dtype}. "
                    "Cast the model, and convert it again."
                )
            if after.device != before.device:
                raise InputError(
                    f"This engine is on {self.device}, and cannot move to {after.device}. "
                    "Save it, and load it with device= or backend=."
                )
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> EngineModule:
        """The two share their engines until one of them is refitted."""
        self._is_shared = True
        memo[id(self)] = twin = type(self).__new__(type(self))
        shared = (self._program, self._signature, self._executors, self._hybrid, self._basis, self._shape_checks)
        memo.update({id(each): each for each in (*shared, self._original)})
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise InputError("An EngineModule cannot be pickled. Use its save(path), and torch2engine.load(path).")

    def extra_repr(self) -> str:
        return f"{'; '.join(map(str, self._program.engine_spec.inputs))}, backend={self.backend}, device={self.device}"
