"""Print a results file as Markdown tables, and draw its chart: python -m bench.report RESULTS.json [CHART.svg]"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BASELINES = ("reference", "per-frame", "argsort", "dense", "bare-steps")
OURS = ("torch", "triton", "cuda", "auto", "decode", "evaluate", "rerank", "from-files")


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def megabytes(row, key):
    return f"{row[key] / 1e6:,.0f}" if key in row else ""


def by_case(rows):
    cases = {}
    for row in rows:
        cases.setdefault(row["case"], []).append(row)
    return cases


def fastest(rows, kinds):
    return min((row for row in rows if row["variant"].startswith(kinds)), key=lambda row: row["seconds"], default=None)


def every_row(rows):
    for case, own in by_case(rows).items():
        yield f"{case}: " + ", ".join(f"{row['variant']} {duration(row['seconds'])}" for row in own)


def best_tiles(rows):
    """For each kernel of a sweep: the shipped tile, the three fastest, and any that were wrong."""
    kernels = {}
    for row in rows:
        kernels.setdefault(row["kernel"], []).append(row)
    kept = []
    for own in kernels.values():
        fastest = sorted((row for row in own[1:] if "microseconds" in row), key=lambda row: row["microseconds"])[:3]
        kept += [own[0], *fastest, *(row for row in own[1:] if row.get("fault", "too large") != "too large")]
    return kept


def tile_lines(rows):
    for kernel in dict.fromkeys(row["kernel"] for row in rows):
        own = [f"{row['tiles']} {row.get('microseconds', row.get('fault'))}" for row in rows if row["kernel"] == kernel]
        yield f"{kernel}, in microseconds, the shipped tile first: {', '.join(own)}"


def tables(cases):
    yield "| Case | Variant | Median | Range | Speed-up | Peak MB | Kept MB |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for case, rows in cases.items():
        baseline = fastest(rows, BASELINES)
        for row in rows:
            speed_up = f"{baseline['seconds'] / row['seconds']:.2f}x" if baseline else ""
            spread = f"{(row['max'] - row['min']) / row['seconds']:.0%}"
            rate = f" ({row['moved_bytes'] / row['seconds'] / 1e9:,.0f} GB/s)" if "moved_bytes" in row else ""
            cells = [case if row is rows[0] else "", row["variant"], duration(row["seconds"]) + rate, spread, speed_up]
            yield "| " + " | ".join([*cells, megabytes(row, "peak_bytes"), megabytes(row, "activation_bytes")]) + " |"


def chart(cases, title, path):
    pairs = {case: (fastest(rows, BASELINES), fastest(rows, OURS)) for case, rows in cases.items()}
    gains = {case: base["seconds"] / ours["seconds"] for case, (base, ours) in pairs.items() if base and ours}
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(gains)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color="#2b6cb0")
    axes.bar_label(bars, [f"{gain:.3g}x" for gain in gains.values()], padding=3)
    axes.set(xscale="log", xlim=(0.5, 2 * max(gains.values())), title=title)
    axes.set_xlabel("fastest variant of ours against the fastest baseline")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})


def main(results, picture=None):
    record = json.loads(Path(results).read_text())
    cases = by_case(record["benchmarks"])
    print("\n".join(tables(cases)))
    if picture:
        chart(
            cases,
            f"{record['cores']} cores of {record['cpu']}" if record["device"] == "cpu" else record["device"],
            picture,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
