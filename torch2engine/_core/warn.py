"""Giving a warning at the user's own line of code."""

from __future__ import annotations

import sys
import traceback
import warnings

from ..errors import ConversionWarning
from .graph.origin import user_location


def warn(message: str) -> None:
    """The warning names the innermost caller that is outside this package and torch, however deep the call is."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((level for level, (frame, line) in frames if user_location([(frame.f_code.co_filename, line)])), 1)
    warnings.warn(message, ConversionWarning, level)
