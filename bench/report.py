"""Print a results file as Markdown tables, and draw its chart: python -m bench.report RESULTS.json [CHART.svg]"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The first word of a variant that is a baseline, and what it stands for. All other variants are this package's.
BASELINES = {
    "reference": "the paper's",
    "samelayers": "the paper's on our layers",
    "unfused": "the paper's with unfused attention",
    "sameint8": "the paper's in our int8",
    "float": "ours without int8",
    "osnet": "OSNet x1.0",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "classtoken": "class token only",
    "per": "per-frame pipeline",
    "argsort": "argsort alone",
    "dense": "full matrices",
    "bare": "bare steps",
}


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def by_case(rows):
    cases = {}
    for row in rows:
        cases.setdefault(row["case"], []).append(row)
    return cases


def fastest(rows):
    return min(rows, key=lambda row: row["seconds"])


def comparisons(rows):
    """Our fastest variant, and the fastest of each kind of baseline by its name. Beside kernels, `torch` is one."""
    kinds = {}
    for row in rows:
        kinds.setdefault(row["variant"].partition("-")[0], []).append(row)
    names = BASELINES | ({"torch": "plain PyTorch"} if "triton" in kinds else {})
    ours = fastest(row for kind, own in kinds.items() if kind not in names for row in own)
    return ours, {name: fastest(kinds[kind]) for kind, name in names.items() if kind in kinds}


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


def cells(row):
    spread = f" ± {(row['max'] - row['min']) / row['seconds'] / 2:.0%}"
    rate = f", {row['least_bytes'] / row['seconds'] / 1e9:,.0f} GB/s" if "least_bytes" in row else ""
    peak = f"{row['peak_bytes'] / 1e6:,.0f}" if "peak_bytes" in row else ""
    return [row["variant"], duration(row["seconds"]) + spread + rate, peak]


def tables(cases):
    yield "| Case | Variant | Median | Peak MB | Our speed-up |"
    yield "|---|---|--:|--:|--:|"
    for case, rows in cases.items():
        ours, baselines = comparisons(rows)
        yield "| " + " | ".join([case, *cells(ours), ""]) + " |"
        for row in baselines.values():
            yield "| " + " | ".join(["", *cells(row), f"{row['seconds'] / ours['seconds']:.3g}x"]) + " |"


def chart(cases, title, path):
    gains = {}
    for case, rows in cases.items():
        ours, baselines = comparisons(rows)
        gains |= {f"{case}: {name}": row["seconds"] / ours["seconds"] for name, row in baselines.items()}
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(gains)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color="#2b6cb0")
    axes.bar_label(bars, [f"{gain:.3g}x" for gain in gains.values()], padding=3)
    axes.set(xscale="log", xlim=(0.5, 2 * max(gains.values())), title=title)
    axes.set_xlabel("speed-up over the baseline named, each side at its fastest")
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
        machine = f"{record['cores']} cores of {record['cpu']}" if record["device"] == "cpu" else record["device"]
        chart(cases, f"{machine}, in {record['precision']}", picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
