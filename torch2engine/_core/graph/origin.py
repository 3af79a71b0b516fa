"""Where in the user's model a node came from. It is kept in the node's doc string, which onnxsim preserves."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType

from ..paths import PACKAGE_ROOT

_FORM = re.compile(r"submodule '(.*)' at (.*)")
_OURS = f"{PACKAGE_ROOT}{os.sep}"
_PLUMBING = re.compile(
    r"-packages[\\/](torch|onnxscript|torchvision[\\/]ops)[\\/]|contextlib.py$|^<(?!ipython|stdin|string)"
)


@dataclass(frozen=True)
class Origin:
    submodule: str = ""
    location: str = ""

    @classmethod
    def parse(cls, doc: str | None) -> Origin:
        match = _FORM.fullmatch(doc or "")
        return cls(*match.groups()) if match else cls()

    @classmethod
    def of_frames(cls, frames: Sequence[tuple[FrameType, int]], paths: Mapping[int, str]) -> Origin:
        """The origin of a node, from a stack, innermost frame first. `paths` has the submodules' names by their ids."""
        owners = (id(frame.f_locals.get("self")) for frame, _ in frames)
        submodule = next((paths[owner] for owner in owners if owner in paths), "")
        return cls(submodule, user_location((frame.f_code.co_filename, line) for frame, line in frames))

    @property
    def doc(self) -> str:
        return f"submodule '{self.submodule}' at {self.location}"


def user_location(frames: Iterable[tuple[str, object]]) -> str:
    """Of (file, line) pairs, innermost first, the first that is in the model's own code."""
    return next(
        (f"{file}:{line}" for file, line in frames if not (file.startswith(_OURS) or _PLUMBING.search(file))), ""
    )
