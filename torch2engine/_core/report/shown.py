"""Saving a report as a web page, and showing it in Jupyter."""

from __future__ import annotations

import abc
import copy
import html
from collections.abc import Callable
from typing import Any, Self

from ...errors import InputError
from ..storage.files import PathLike, as_path, replacing


def save_page(path: PathLike, page: Callable[[], str]) -> None:
    """Any other name is refused, as it is likely to be that of a model, which the page would replace."""
    if as_path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is saved as a web page, so its name must end in .html. {path} was not written.")
    with replacing(path) as file:
        file.write(page().encode())


class Shown(abc.ABC):
    """`_snapshots` is no field of a report, so comparisons, `to_dict` and saved files do not have it."""

    _snapshots: Any = None

    @abc.abstractmethod
    def to_html(self) -> str:
        """The page that `save` writes."""

    def save(self, path: PathLike) -> None:
        """Writes the report as one HTML file, which needs no network and no server."""
        save_page(path, self.to_html)

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles and script apart from the notebook's."""
        style = "width:100%;height:760px;border:0;resize:vertical"
        page = html.escape(self.to_html())
        return f'<iframe title="torch2engine report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _with(self, snapshots: Any) -> Self:
        twin = copy.copy(self)
        vars(twin)["_snapshots"] = snapshots
        return twin
