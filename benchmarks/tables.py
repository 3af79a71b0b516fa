"""The tables of docs/speed.md. Each stands between two comments that name it, and a benchmark replaces only its own."""

import json
import re
from pathlib import Path


def markdown(head, rows):
    lines = [re.sub(" +", " ", f"| {' | '.join(cells)} |") for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def add_options(parser, default):
    parser.add_argument("--json", default=default, help="where to write the results, as they come")
    parser.add_argument("--from-json", help="earlier results to use instead of running")
    parser.add_argument("--page", help="the page whose tables to replace, such as docs/speed.md")


def load(path):
    return json.loads(Path(path).read_bytes())


def save(path, run):
    Path(path).write_text(json.dumps(run, indent=1), encoding="utf-8")


def show(name, table, run, page):
    """Prints the table under the setting of its run, and writes both into the page, if there is one."""
    text = f"{run['gpu']}, TensorRT {run['tensorrt']}, torch {run['torch']}:\n\n{table}"
    print(text, end="\n\n")
    if page:
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        before = Path(page).read_text(encoding="utf-8")
        after, count = re.subn(f"(?s){start}.*{end}", lambda _: f"{start}\n{text}\n{end}", before)
        if not count:
            raise SystemExit(f"{page} has no place for this table. Add the lines {start} and {end}.")
        Path(page).write_text(after, encoding="utf-8")
