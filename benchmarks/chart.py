"""Draws the results of benchmarks.speed: python -m benchmarks.chart speed.json docs/speed.svg"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PEERS = {"torch.compile": "#4477aa", "torch-tensorrt": "#ee7733", "plain": "#999999"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("picture")
    arguments = parser.parse_args()
    data = json.loads(Path(arguments.results).read_text(encoding="utf-8"))
    rows = {
        case: row
        for case, row in data["results"].items()
        if all("ms" in row.get(n, {}) for n in (*PEERS, "torch2engine"))
    }
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure = Figure((7.5, 5), layout="constrained")
    axes = figure.subplots()
    for number, (peer, colour) in enumerate(PEERS.items()):
        ratios = [row[peer]["ms"] / row["torch2engine"]["ms"] for row in rows.values()]
        bars = axes.barh(
            [index + 0.28 * (number - 1) for index in range(len(rows))], ratios, 0.26, color=colour, label=peer
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set(xlabel="speed-up of torch2engine over each peer", title=f"{data['gpu']}, TensorRT {data['tensorrt']}")
    axes.legend()
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
