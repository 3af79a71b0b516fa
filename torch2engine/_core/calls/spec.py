"""The tensors that an engine takes and gives, and the checks made on each call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ...errors import InputError
from ..arrays import DTYPES, Array, Shape, is_shape
from .conditions import Condition
from .relations import follows_from, size_of

Range = tuple[int, int, int]
Profile = Mapping[str, Range]
ValueRange = tuple[Shape, Shape, Shape]

# Two outputs report which of a graph's guards failed, counting from 1. The first tells by its length, which
# TensorRT works out on the host before running; the second by its value.
SHAPE_CHECK = "t2e.shape_check"
DATA_CHECK = "t2e.data_check"
RANGE_GUARD = "t2e.range."  # How the names of range guards begin, and those of the nodes by which they change a value.

# A graph that draws random numbers has one more input: three int64 below a prime, new at each call.
SEED = "t2e.seed"
SEED_SHAPE = (3,)
SEED_PRIME = 2**24 - 3

_OTHER_BRANCH = (
    "Write that code with tensor operators, such as torch.where. Or convert the nn.Module with "
    "fallback='torch', which runs such calls in PyTorch, though not after save and load."
)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as the user sees it. A string in `shape` names a dynamic axis, or is a formula of such names."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] = ()

    def sized(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(size_of(size, sizes) if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Guard:
    """An assumption that the graph itself tests.

    `kind` is "branch" for a path that Python took, "value" for a number that Python read, "bound" for a limit, and
    "range" for a limit that only reduced precision has. It is waived while one of the axes in `unless_one` has size 1.
    `on_data` says that other data may break it by right. A range guard is not marked so, because it must hold on every
    input that verification tries.
    """

    name: str
    kind: str
    message: str
    on_data: bool = False
    submodule: str = ""
    unless_one: Sequence[str] = ()

    @property
    def is_on_range(self) -> bool:
        """Whether it is a range guard: one on an index, an overflow or clipping, which `guards=False` leaves out."""
        return self.name.startswith(RANGE_GUARD)


class BrokenAssumption(InputError):
    """A call fits the profiles, but not something else that the graph assumes.

    `summary` lacks the `remedy`, which does not apply where verification or a fallback quotes it.
    """

    def __init__(self, message: str, guard: Guard | None = None, remedy: str = "") -> None:
        super().__init__(f"{message} {remedy}".rstrip())
        self.summary, self.guard = message, guard


class OutOfRange(BrokenAssumption):
    """A range guard has tripped: the call has an index out of range, or values that its precision cannot hold."""


@dataclass(frozen=True)
class EngineSpec:
    """`values` holds the range of each small integer input; it binds those in `shape_inputs`.

    Each of `pinned` is a static profile: one point of the profiles, for which the plan is compiled as if static.
    With `fills_nan`, a guard on the data that trips fills every output with NaN, so a call need not wait for it.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...] = ({},)
    values: Mapping[str, ValueRange] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    checks: tuple[Guard, ...] = ()
    shape_inputs: tuple[str, ...] = ()
    pinned: tuple[Mapping[str, int], ...] = ()
    fills_nan: bool = False

    @property
    def plan_profiles(self) -> list[Profile]:
        return [*self.profiles, *({axis: (size,) * 3 for axis, size in sizes.items()} for sizes in self.pinned)]

    @cached_property
    def related(self) -> list[str]:
        """The axes whose sizes follow from others. They have no range of their own."""
        axes = dict.fromkeys(size for spec in self.inputs for size in spec.shape if isinstance(size, str))
        own = {axis for axis in axes if axis in self.profiles[0]}
        return [axis for axis in axes if axis not in own and follows_from(axis, own)]

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """As `convert` takes them."""
        return {s.name: {a: name for a, name in enumerate(s.shape) if isinstance(name, str)} for s in self.inputs}

    def sizes(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> dict[str, int]:
        """The size of each dynamic axis in a call."""
        sizes: dict[str, int] = {}
        owners: dict[str, str] = {}
        for spec, shape, dtype in zip(self.inputs, shapes, dtypes, strict=True):
            if dtype != spec.dtype:
                raise InputError(f"{spec.name!r} has dtype {dtype}, but the engine takes {spec.dtype}. Cast it first.")
            came = f"{spec.name!r} has shape {tuple(shape)}"
            if len(shape) != len(spec.shape):
                raise InputError(f"{came}, of rank {len(shape)}, but the engine takes rank {len(spec.shape)}: {spec}.")
            for axis, (size, wanted) in enumerate(zip(shape, spec.shape, strict=True)):
                if isinstance(wanted, str):
                    owner = owners.setdefault(wanted, f"axis {axis} of {spec.name!r}")
                    if sizes.setdefault(wanted, size) != size:
                        raise InputError(
                            f"{came}, but its axis {axis} ({wanted}) must equal {owner}, which is {sizes[wanted]}. "
                            "To let them differ, give them different names in dynamic_axes."
                        )
                elif size != wanted:
                    raise InputError(
                        f"{came}, but its axis {axis} is fixed at {wanted} ({spec}). "
                        "To let it vary, convert with samples that differ there, or with dynamic_axes."
                    )
        for formula in self.related:
            if (size := sizes.pop(formula)) != size_of(formula, sizes):
                raise InputError(
                    f"The size of {owners[formula]} is {size}, but must be {formula}, "
                    f"which is {size_of(formula, sizes)} in this call."
                )
        return sizes

    def sizes_of(self, arrays: Sequence[Array]) -> dict[str, int]:
        return self.sizes([array.shape for array in arrays], [array.dtype.name for array in arrays])

    def choose_profile(self, sizes: Mapping[str, int]) -> int:
        """Of the profiles that hold these sizes, the one tuned nearest to them."""

        def distance(index: int) -> float:
            return sum(
                abs(math.log((sizes[axis] + 1) / (opt + 1))) for axis, (_, opt, _) in self.profiles[index].items()
            )

        fitting = [index for index, profile in enumerate(self.profiles) if not _outside(profile, sizes)]
        if not fitting:
            axes = {axis for profile in self.profiles for axis in _outside(profile, sizes)}
            came = [f"{spec.name!r} has shape {spec.sized(sizes)}" for spec in self.inputs if axes & set(spec.shape)]
            allowed = "; or ".join(map(show_profile, self.profiles))
            raise InputError(
                f"{' and '.join(came)}, so {show_sizes(sizes)}, but the engine takes {allowed}. "
                "Convert with profiles or samples that cover this size."
            )
        return min(fitting, key=distance)

    def admit(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> int:
        """Checks a call's shapes and types, and gives the plan's profile to run it on."""
        sizes = self.sizes(shapes, dtypes)
        profile = self.choose_profile(sizes)
        self.check_conditions(sizes)
        return len(self.profiles) + self.pinned.index(sizes) if sizes in self.pinned else profile

    def check_conditions(self, sizes: Mapping[str, int]) -> None:
        for condition in self.conditions:
            if not condition.holds(sizes):
                call = self.show_call([spec.sized(sizes) for spec in self.inputs])
                raise BrokenAssumption(f"{call}, but the graph holds only where {condition}.", None, _OTHER_BRANCH)

    def admit_values(self, name: str, values: Sequence[int]) -> None:
        low, _, high = self.values[name]
        if not all(a <= value <= b for a, value, b in zip(low, values, high, strict=True)):
            raise InputError(
                f"{name!r} sets a shape and holds {list(values)}, but the engine takes {list(low)} to {list(high)}. "
                f"Convert with samples that cover it, or with profiles={{{name!r}: (min, opt, max values)}}."
            )

    def raise_if_failed(self, number: int, shapes: Sequence[Shape], is_earlier: bool = False) -> None:
        """Raises for the guard whose number one of the two guard outputs reports. Zero means that all held.

        `is_earlier` says that the call has returned already.
        """
        if number > len(self.checks):  # A raw plan has its guards, but not their descriptions.
            raise BrokenAssumption(
                f"{self.show_call(shapes)}, and breaks assumption {number} of the graph. A raw plan does not say "
                "what that is; its .t2e file does."
            )
        if number:
            guard = self.checks[number - 1]
            if guard.is_on_range:
                earlier = "This thread's previous call tripped a guard, so its outputs are NaN. " * is_earlier
                raise OutOfRange(f"{earlier}{self.show_call(shapes)}, with values out of range. {guard.message}", guard)
            raise BrokenAssumption(
                f"{self.show_call(shapes)}, and breaks an assumption of the graph. {guard.message}",
                guard,
                _OTHER_BRANCH * (guard.kind != "bound"),
            )

    def show_call(self, shapes: Sequence[Shape]) -> str:
        parts = [f"{spec.name!r} of shape {tuple(shape)}" for spec, shape in zip(self.inputs, shapes, strict=False)]
        return f"The call has {', '.join(parts)}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> EngineSpec:
        def specs(items: Sequence[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
            if unknown := [item["dtype"] for item in items if item["dtype"] not in DTYPES]:
                raise ValueError(f"unknown element type {unknown[0]!r}")
            return tuple(TensorSpec(item["name"], item["dtype"], tuple(item["shape"])) for item in items)

        engine_spec = cls(
            specs(data["inputs"]),
            specs(data["outputs"]),
            tuple({axis: (a, b, c) for axis, (a, b, c) in profile.items()} for profile in data["profiles"]),
            {name: (tuple(a), tuple(b), tuple(c)) for name, (a, b, c) in data["values"].items()},
            tuple(Condition(**item) for item in data["conditions"]),
            tuple(Guard(**item) for item in data["checks"]),
            tuple(data["shape_inputs"]),
            tuple(map(dict, data.get("pinned", ()))),
            bool(data.get("fills_nan", False)),
        )
        if not engine_spec.profiles or not set(engine_spec.shape_inputs) <= set(engine_spec.values):
            raise ValueError("a profile is missing")
        for sizes in (corner(profile, which) for profile in engine_spec.plan_profiles for which in range(3)):
            if not is_shape(list(sizes.values())) or not all(
                is_shape(spec.sized(sizes)) for spec in engine_spec.inputs
            ):
                raise ValueError("a shape is malformed")
            for condition in engine_spec.conditions:
                condition.holds(sizes)  # Raises if it is malformed.
        return engine_spec


def _outside(profile: Profile, sizes: Mapping[str, int]) -> list[str]:
    return [axis for axis, (low, _, high) in profile.items() if not low <= sizes[axis] <= high]


def corner(profile: Profile, which: int) -> dict[str, int]:
    """The profile's smallest (0), tuned (1) or largest (2) sizes."""
    return {axis: sizes[which] for axis, sizes in profile.items()}


def show_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items())


def show_profile(profile: Profile) -> str:
    ranges = [f"{axis} {low} to {high} (tuned for {opt})" for axis, (low, opt, high) in profile.items()]
    return ", ".join(ranges) or "static shapes"
