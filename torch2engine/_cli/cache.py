"""torch2engine cache"""

from __future__ import annotations

import argparse
import time

from .._core.storage.archive import read_report
from .._core.storage.cache import Cache
from ..errors import LoadError
from .main import Result

_OTHER_ENTRIES = {".timings": "TensorRT's timings", ".exporter": "which exporter suits a model"}


def run(arguments: argparse.Namespace) -> Result:
    cache = Cache.of(arguments.folder or True)
    assert cache is not None
    before = len(cache.entries())
    if clears := arguments.clear or arguments.action == "clear":
        cache.trim(0)
    rows = []
    for entry in cache.entries():
        try:
            report = read_report(entry.path)
            holds = f"{'; '.join(report.inputs)}, {report.precision}"
        except LoadError:
            holds = _OTHER_ENTRIES.get(entry.path.suffix, "damaged, and will be rebuilt")
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        rows.append({"file": entry.path.name, "bytes": entry.size, "used": used, "holds": holds})
    total, removed = sum(entry.size for entry in cache.entries()), before - len(rows)
    lines = [f"{row['file']:.12}  {row['used']}  {row['bytes']:>13,} bytes  {row['holds']}" for row in rows]
    lines += [f"Removed {removed}."] * clears
    lines.append(f"{len(rows)} in {cache.folder}: {total / 2**20:,.1f} of {cache.limit / 2**20:,.0f} MiB")
    data = {"folder": str(cache.folder), "bytes": total, "limit": cache.limit, "entries": rows, "removed": removed}
    return Result(data, "\n".join(lines))
