"""Parses and builds one engine. Runs in the child process only."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

from ..._core.child import Message, Send
from ..._core.gpu import cuda, tensorrt
from ..._core.storage.files import DISK_FULL, replacing
from ...errors import EnvironmentProblem, InputError

# With no GPU, TensorRT-RTX logs this repeatedly and then builds anyway.
_IRRELEVANT = re.compile(r"cudaError 35|CUDA driver version is insufficient|no CUDA-capable device", re.IGNORECASE)
# Warnings after which the engine is built, but fails or is wrong when it runs.
_BROKEN = re.compile(r"not self-consistent|condition .* violated|will fail at runtime", re.IGNORECASE)


class _RefusedError(Exception):
    def __init__(self, stage: str, problems: list[Message]) -> None:
        self.stage = stage
        self.problems = problems


def work(job: Message, send: Send) -> Message:
    try:
        trt = tensorrt.VARIANTS[job["variant"]].load()
        with contextlib.nullcontext() if job["device"] is None else cuda.Device(job["device"]):
            return {"version": trt.__version__, **_Build(trt, job, send).run()}
    except _RefusedError as refusal:
        return {"version": trt.__version__, "stage": refusal.stage, "problems": refusal.problems}
    except EnvironmentProblem as problem:
        return {"version": "", "stage": "start", "problems": [{"text": str(problem)}]}
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        return {"disk_full": [error.errno, error.strerror]}


class _Build:
    def __init__(self, trt: Any, job: Message, send: Send) -> None:
        self.trt, self.job, self.send = trt, job, send
        self.errors: list[str] = []
        self.logger = _logger(trt, self.errors, send if job["verbose"] else None)

    def require(self, fine: object, stage: str, what: str) -> None:
        """Raises unless the call succeeded and logged no error. Either sign alone misses some failures."""
        if not fine or self.errors:
            raise _RefusedError(stage, [{"text": text} for text in self.errors or [what]])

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
        parsed = parser.parse_from_file(job["graph"])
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
        if job["workspace"] is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job["workspace"])
        if not job["tf32"]:
            config.clear_flag(trt.BuilderFlag.TF32)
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
        self.require(built, "build", "the builder gave no reason")
        if timings is not None:
            with contextlib.suppress(InputError), replacing(job["timings"]) as kept:
                kept.write(timings.serialize())
        del parser, network, inputs
        if job["device"] is not None:
            self.try_loading(Path(job["plan"]).read_bytes())
        return {"shape_inputs": shape_inputs, "refittable": refittable}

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

    def try_loading(self, plan: bytes) -> None:
        """Loads the engine and creates a context. RTX compiles kernels then, which can fail or abort like a build."""
        self.send({"stage": "load"})
        runtime = self.trt.Runtime(self.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        self.require(engine is not None, "load", "the engine does not load on this GPU")
        factory = tensorrt.ContextFactory(self.trt, engine)
        self.require(factory.create(one_shape=False) is not None, "load", "the engine's kernels do not compile")
        Path(self.job["kernels"]).write_bytes(factory.serialized())


def _logger(trt: Any, errors: list[str], send: Send | None) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, text: str) -> None:
            if send:
                send({"log": text})
            failed = int(severity) <= int(trt.ILogger.ERROR)
            broken = severity == trt.ILogger.WARNING and _BROKEN.search(text)
            if (failed or broken) and not _IRRELEVANT.search(text):
                errors.append(text)

    return Logger()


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
