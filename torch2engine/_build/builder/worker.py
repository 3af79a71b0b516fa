"""Parses and builds one engine. Runs in the child process only."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..._core.child import Message, Send
from ..._core.gpu import cuda, tensorrt
from ..._core.gpu.builder_config import HARDWARE_LEVELS
from ..._core.storage.files import DISK_FULL, replacing
from ...errors import EnvironmentProblem, InputError
from .log import BuildLog


class _RefusedError(Exception):
    def __init__(self, stage: str, problems: list[Message]) -> None:
        self.stage = stage
        self.problems = problems


def work(job: Message, send: Send) -> Message:
    try:
        trt = tensorrt.VARIANTS[job["variant"]].load_supported()
        with contextlib.nullcontext() if job["device"] is None else cuda.Device(job["device"]):
            return {"version": trt.__version__, **_Build(trt, job, send).run()}
    except _RefusedError as refusal:
        return {"version": trt.__version__, "stage": refusal.stage, "problems": refusal.problems}
    except EnvironmentProblem as problem:
        return {"version": "", "stage": "start", "problems": [{"text": str(problem)}]}
    except OSError as failure:
        if failure.errno not in DISK_FULL:
            raise
        return {"disk_full": [failure.errno, failure.strerror]}


class _Build:
    def __init__(self, trt: Any, job: Message, send: Send) -> None:
        self.trt, self.job, self.send = trt, job, send
        self.log = BuildLog(trt, send if job["verbose"] else None)
        self.errors, self.logger = self.log.errors, self.log.logger

    def require(self, fine: object, stage: str, what: str) -> None:
        """Raises unless the call succeeded and logged no error. Either sign alone misses some failures."""
        if not fine or self.errors:
            raise _RefusedError(stage, [{"text": text} for text in self.log.reasons() or [what]])

    def run(self) -> Message:
        trt, job = self.trt, self.job
        try:
            builder = trt.Builder(self.logger)
        except TypeError:  # How the bindings report a null builder.
            builder = None
        self.require(builder, "start", "TensorRT could not create a builder")
        tensorrt.load_plugins(trt, self.logger, job["plugins"])
        self.errors.clear()
        network = tensorrt.create_network(trt, builder)
        parser = trt.OnnxParser(network, self.logger)
        self.send({"stage": "parse"})
        graph = Path(job["graph"])
        with contextlib.chdir(graph.parent):  # On Windows the parser may not open a path that is not ASCII.
            parsed = parser.parse_from_file(graph.name)
        if parser.num_errors:
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            raise _RefusedError("parse", [{"text": error.desc(), "node": error.node_name()} for error in errors])
        self.require(parsed, "parse", "the parser gave no reason")

        self.send({"stage": "build"})
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        shape_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
        config = builder.create_builder_config()
        for shapes in job["profiles"]:
            profile = self.profile(builder, inputs, shapes)
            self.require(config.add_optimization_profile(profile) >= 0, "build", "a profile is invalid")
        self.configure(config)
        refittable = [name for name in job["refittable"] if network.mark_weights_refittable(name)]
        self.errors.clear()  # The parser has merged the others into new weights, and TensorRT says so.
        if refittable:
            config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Layers remember the nodes that they came from.
        timings = self.load_timings(config) if job["timings"] and tensorrt.keeps_timings(trt) else None
        monitor = _monitor(trt, self.send)
        config.progress_monitor = monitor
        with open(job["plan"], "wb") as file:
            built = tensorrt.build_into(trt, builder, network, config, file, job["large"])
        if built and tensorrt.keeps_timings(trt):  # Such a TensorRT needs a GPU, so the plan is loaded below.
            self.log.forget_failed_tactics()
        self.require(built, "build", "the builder gave no reason")
        if timings is not None:
            with contextlib.suppress(InputError), replacing(job["timings"]) as kept:
                kept.write(timings.serialize())
        outputs = {tensor.name: list(tensor.shape) for tensor in map(network.get_output, range(network.num_outputs))}
        del parser, network, inputs
        shape_outputs = [] if job["device"] is None else self.try_loading(Path(job["plan"]).read_bytes(), outputs)
        return {
            "shape_inputs": shape_inputs,
            "shape_outputs": shape_outputs,
            "output_shapes": outputs,
            "refittable": refittable,
        }

    def configure(self, config: Any) -> None:
        trt, job = self.trt, self.job
        if job["workspace"] is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job["workspace"])
        if not job["tf32"]:
            config.clear_flag(trt.BuilderFlag.TF32)
        if job["optimization_level"] is not None:
            config.builder_optimization_level = job["optimization_level"]
        if job["sparse_weights"]:
            config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
        if job["version_compatible"]:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if name := job["hardware_compatibility"]:
            level = getattr(trt.HardwareCompatibilityLevel, HARDWARE_LEVELS[name], None)
            self.require(level is not None, "start", f"TensorRT {trt.__version__} has no hardware compatibility {name}")
            config.hardware_compatibility_level = level
            self.require(config.hardware_compatibility_level == level, "start", f"TensorRT did not take {name}")

    def load_timings(self, config: Any) -> Any:
        """Loads the timing cache. One that is missing, damaged or from another GPU is replaced by an empty one."""
        stored = b""
        with contextlib.suppress(OSError):
            stored = Path(self.job["timings"]).read_bytes()
        for data in (stored, b""):
            timings = config.create_timing_cache(data)
            accepted = timings is not None and config.set_timing_cache(timings, False)
            self.errors.clear()
            if accepted:
                return timings
        return None

    def profile(self, builder: Any, inputs: list[Any], shapes: Message) -> Any:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            try:
                if tensor.is_shape_tensor:
                    known = tensor.name in self.job["values"]
                    self.require(known, "build", f"the values of {tensor.name!r} set a shape, so it needs an example")
                    profile.set_shape_input(tensor.name, *self.job["values"][tensor.name])
                else:
                    profile.set_shape(tensor.name, *shapes[tensor.name])
            except (RuntimeError, ValueError) as error:
                self.require(False, "build", f"the profile of {tensor.name!r} is invalid: {error}")
        return profile

    def try_loading(self, plan: bytes, outputs: Iterable[str]) -> list[str]:
        """Loads the engine, creates a context, and gives those of the outputs that are shape tensors.

        RTX compiles kernels for a context, which can fail or abort like a build.
        """
        self.send({"stage": "load"})
        runtime = self.trt.Runtime(self.logger)
        if self.job["version_compatible"]:
            runtime.engine_host_code_allowed = True
        engine = runtime.deserialize_cuda_engine(plan)
        self.require(engine is not None, "load", "the engine does not load on this GPU")
        factory = tensorrt.ContextFactory(self.trt, engine)
        self.require(factory.create(one_shape=False) is not None, "load", "the engine's kernels do not compile")
        Path(self.job["kernels"]).write_bytes(factory.serialized())
        return [name for name in outputs if engine.is_shape_inference_io(name)]


def _monitor(trt: Any, send: Send) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            send({"phase": phase, "steps": steps})

        def step_complete(self, phase: str, step: int) -> bool:
            send({"phase": phase, "done": step + 1})
            return True

        def phase_finish(self, phase: str) -> None:
            send({"phase": phase, "finished": True})

    return Monitor()
