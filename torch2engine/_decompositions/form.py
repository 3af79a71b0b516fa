"""The form that every decomposition has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Takes the replaced function's arguments. Gives its result, or NotImplemented to leave the call as it is.
Decomposition = Callable[..., Any]


def key_of(function: Any) -> object:
    """All overloads of an operator share one key."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    return function._qualified_op_name if isinstance(function, torch._ops.OpOverloadPacket) else function
