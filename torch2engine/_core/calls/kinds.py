"""Choosing among the kinds of call that a converted model has, and what it carries from call to call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ..arrays import Array, StoredArray
from .signature import Signature
from .structure import IsTensor

MOST_KINDS = 16
LAYOUT = "#"  # The key, in a state, of the number of its layout.


@dataclass(frozen=True)
class State:
    """Each call gets a mapping of tensors as the keyword `argument`, and returns its result and the next mapping.

    `initial` is the first, with the layout numbered 0. `attributes` are the names that the model has for it.
    """

    argument: str
    attributes: Sequence[str]
    initial: Mapping[str, StoredArray]

    def start(self, make: Callable[[Array], Any]) -> dict[str, Any]:
        return {LAYOUT: 0, **{name: make(stored.read()) for name, stored in self.initial.items()}}


def kind_of(
    signatures: Sequence[Signature], args: Sequence[Any], kwargs: Mapping[str, Any], is_tensor: IsTensor
) -> int:
    """The first that a call fits. With one kind, its own `flatten` says what is wrong."""
    if len(signatures) == 1:
        return 0
    for index, signature in enumerate(signatures):
        try:
            signature.flatten(args, kwargs, is_tensor)
        except InputError:
            continue
        return index
    known = "".join(f"\n  {signature}" for signature in signatures)
    raise InputError(
        "This call's arguments fit none of the kinds that were converted. Add such a call to samples=, and "
        f"convert again. The engines take:{known}"
    )
