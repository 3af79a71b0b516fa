"""Converting a generating model's encoder, prompt and step, for the sizes that were seen."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._core.calls.call import Call
from ..._core.comparison import compare_arrays
from ..._core.options import Options
from ..._core.retry import Budget
from ..._pipeline.convert import convert_kind
from ..._runtime.pytorch.interception import Site, underneath
from ..._runtime.pytorch.memory import dtype_name, to_numpy
from ..._runtime.pytorch.model_state import preserve_state
from ..._runtime.pytorch.view import view_of
from ..._runtime.stream_state import specializing
from ..._verify.tolerances import tolerance_of
from ...errors import Error, ExportError, brief
from ..dispatch.tracked_engine import Reading, TrackedEngine
from .buffers import Buffers
from .dispatch import Generation, has_few_shapes
from .layout import Layout, NotCoveredError
from .watcher import Inputs, Watcher

_AXES = {
    **dict.fromkeys(("ids", "mask", "positions"), ("batch", "tokens")),
    **dict.fromkeys(("encoded", "source_mask", "source"), ("batch", "source")),
}


@dataclass(frozen=True)
class Plan:
    """The engines to build. Each job adds its own to `generation`, or gives the error."""

    generation: Generation
    jobs: Sequence[Callable[[], Error | None]]


def planned(site: Site, watcher: Watcher, max_tokens: int | None, options: Options, budget: Budget) -> Plan:
    """Raises `ExportError` where the model's decoding cannot take a cache of fixed length."""
    if watcher.layout is None or (watcher.needs_a_step and watcher.refusal):
        raise ExportError(f"It cannot generate on engines, as {watcher.refusal}.")
    layout = replace(watcher.layout, length=max(watcher.length, max_tokens or 0, 3))
    bounds, prompts = _bounds(watcher.prompts.values(), layout), _extremes(list(watcher.prompts.values()))
    layout = replace(layout, source_length=bounds["source"] * layout.masks_source, mask_length=bounds["frames"])
    if not layout.reads_text and len({shape[1:] for shape in watcher.sources}) > 1:  # type: ignore[index]
        layout = replace(layout, encoder=None)  # It is converted as any other part, with the axes that vary.
    if max_tokens and not layout.cross_groups:
        bounds["tokens"] = layout.length
    varies = len({each["encoded"].shape[1] for each in watcher.prompts.values() if "encoded" in each}) > 1
    source = ("source", "frames") if layout.masks_source or varies else ()
    longest = _resized(prompts[0], layout.length - 1, 0)
    padded = _resized(prompts[-1], bounds["tokens"], min(bounds["tokens"] - 1, 2) * (not layout.cross_groups))
    if bounds["batch"] == 1 and (layout.masks_source or not varies) and watcher.model.dtype == torch.half:
        layout = replace(layout, transposes_values=True)  # `one_query_as_sums` is fastest along the last axis.
    if layout.masks_source:  # So that the step is seen to ignore the padding of its source.
        longest.update(_with_shorter_source(longest, bounds["source"], layout))
    generation, steps = _stepping(site, watcher, layout, [*prompts, padded, longest])
    samples = {
        "prompt": ([*prompts, padded], ("batch", "tokens", *source)),
        "step": (steps, ("batch", *(() if layout.masks_source else source))),
    }
    if layout.encoder is not None:
        with contextlib.suppress(NotCoveredError):
            sources = _extremes([layout.encoder_inputs(each) for each in watcher.sources.values()])
            samples["encoder"] = sources, ("batch", *["source"] * layout.reads_text)

    def job(role: str) -> Error | None:
        (module, dispatcher), (inputs, axes) = generation.roles[role], samples[role]
        shapes = _shapes(role, inputs, {axis: bounds[axis] for axis in axes if bounds[axis] > 1}, layout)
        specializes = has_few_shapes(shapes["profiles"])
        calls, chosen = [Call(**each) for each in inputs], replace(options, **shapes, _pins_sizes=specializes)
        try:
            with specializing(specializes):
                made, _ = convert_kind(view_of(module, dispatcher.function), calls, chosen, budget)
        except Error as error:
            return error
        dispatcher.tracked.append(TrackedEngine(made, Reading(module, dispatcher.function, calls[:1]), (), None))
        return None

    # The last job starts first, and the prompt's takes longest.
    return Plan(generation, [functools.partial(job, role) for role in reversed(samples)])


def _extremes(calls: Sequence[Inputs]) -> list[Inputs]:
    """The smallest and the largest."""
    ordered = sorted(calls, key=lambda inputs: sum(each.numel() for each in inputs.values()))
    return ordered[:1] + ordered[1:][-1:]


def _axes(layout: Layout) -> dict[str, Sequence[str]]:
    return {**_AXES, **({"source_mask": ("batch", "frames")} if layout.mask_length else {})}


def _bounds(prompts: Any, layout: Layout) -> dict[str, int]:
    found, axes = {"batch": 1, "tokens": 1, "source": 1, "frames": 0}, _axes(layout)
    for name, tensor in (item for inputs in prompts for item in inputs.items()):
        found.update({axis: max(found[axis], size) for axis, size in zip(axes[name], tensor.shape, strict=False)})
    return found


def _with_shorter_source(prompt: Inputs, longest: int, layout: Layout) -> Inputs:
    """At most half the longest. A mask for frames is cut a little more, so that it fits however the model rounds."""
    encoded, mask = prompt["encoded"], prompt["source_mask"]
    kept = min((longest + 1) // 2, encoded.shape[1])
    flags = max(mask.shape[1] * (kept - 1) // encoded.shape[1], 1) if layout.mask_length else kept
    return {"encoded": encoded[:, :kept], "source_mask": mask[:, :flags]}


def _stepping(
    site: Site, watcher: Watcher, layout: Layout, prompts: Sequence[Inputs]
) -> tuple[Generation, list[Inputs]]:
    """The step after each prompt. Some models take the last key for the newest, and need the past moved up to it."""
    failures = []
    for aligns_right in (False, True):
        generation = Generation(site, watcher.model, replace(layout, aligns_right=aligns_right))
        try:
            with preserve_state(watcher.model):
                return generation, [_step_after(each, watcher.empty_cache, generation) for each in prompts]
        except ExportError as failure:
            failures.append(failure)
    raise failures[0]


def _resized(prompt: Inputs, length: int, padding: int) -> Inputs:
    """The prompt repeated to a length, with padding on the left of its last row."""
    ids = prompt["ids"][:, torch.arange(length) % prompt["ids"].shape[1]]
    mask = torch.ones_like(ids)
    mask[-1, :padding] = 0
    positions = {"positions": (mask.cumsum(1) - 1).clamp(min=0)} if "positions" in prompt else {}
    return {**prompt, "ids": ids, "mask": mask, **positions}


def _step_after(prompt: Inputs, empty_cache: Any, generation: Generation) -> Inputs:
    """The inputs of the step that follows a prompt. It must give what the model does with its own cache."""
    layout, (model, dispatcher), cache = generation.layout, generation.roles["step"], copy.deepcopy(empty_cache)
    if prompt["ids"].shape[1] >= layout.length:
        prompt = _resized(prompt, layout.length - 1, int((prompt["mask"][-1] == 0).sum()) % (layout.length - 1))
    forward, count = underneath(model.forward), prompt["ids"].shape[1] + 1
    try:
        ids = forward(**layout.arguments(prompt, cache))["logits"][:, -1:].argmax(-1)
        inputs = {**prompt, "ids": ids, "mask": torch.cat([prompt["mask"], torch.ones_like(ids)], 1)}
        inputs.update({"positions": prompt["positions"][:, -1:] + 1} if "positions" in prompt else {})
        step = Buffers(layout, cache).step_inputs(inputs)
        expected, actual = forward(**layout.arguments(inputs, cache))["logits"], dispatcher.function(model, **step)[0]
    except Exception as error:
        raise ExportError(f"Its step fails with a cache of fixed length, at {count} tokens: {brief(error)}") from error
    if problem := compare_arrays(
        to_numpy(expected), to_numpy(actual), tolerance_of(dtype_name(expected), True)
    ).problem:
        raise ExportError(f"With a cache of fixed length, its step's result at {count} tokens {problem}.")
    return step


def _shapes(role: str, samples: Sequence[Inputs], bounds: Mapping[str, int], layout: Layout) -> dict[str, Any]:
    """Each axis reaches from 1 to its bound, and is tuned for the smallest sample."""
    first = samples[0]
    names: dict[str, Sequence[str]] = {name: axes for name, axes in _axes(layout).items() if name in first}
    if role == "encoder":
        names = dict.fromkeys(names, _AXES["source"])
    tensors = dict(first)
    for name, axes in (("cache", ("", "batch")), ("cross", ("", "batch", "", "source"))):
        for number, stack in enumerate(first.get(name, ())):
            names[f"{name}.{number}"], tensors[f"{name}.{number}"] = axes, stack
    dynamic = {name: {a: axis for a, axis in enumerate(axes) if axis in bounds} for name, axes in names.items()}
    sizes = {axis: tensors[name].shape[a] for name, axes in dynamic.items() for a, axis in axes.items()}
    profile: dict[str, Any] = {axis: (1, size, bounds[axis]) for axis, size in sizes.items()}
    if role == "step":
        profile["index"] = (1,), (int(first["index"]),), (layout.length - 1,)
    return {"dynamic_axes": dynamic, "profiles": profile}
