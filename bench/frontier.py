"""Draw the manual's table of APMG's variants: mAP against training time and against embedding speed.

python -m bench.frontier docs/accuracy.md docs/frontier.svg
"""

import itertools
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COSTS = {"Minutes": "minutes to train and score", "Frames/s": "frames embedded in a second"}


def read_table(page):
    lines = itertools.dropwhile(lambda line: "| Frames/s |" not in line, page.splitlines())
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in itertools.takewhile(bool, lines))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def chart(variants, path):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for axes, (column, label) in zip(panels, COSTS.items(), strict=True):
        for (name, row), marker in zip(variants.items(), itertools.cycle("osD^vPX")):
            scores = [float(score) for score in row["mAP"].split(",")]
            mean = statistics.mean(scores)
            span = [[mean - min(scores)], [max(scores) - mean]]
            axes.errorbar(float(row[column]), mean, span, fmt=marker, capsize=3, label=name)
        axes.set_xlabel(label)
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("mAP, %: the mean and range of the seeds")
    figure.suptitle("apmg_tiny on Market-1501's tracklets, on one CPU thread")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    chart(read_table(Path(sys.argv[1]).read_text(encoding="utf-8")), sys.argv[2])
