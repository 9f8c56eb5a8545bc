"""Measure `link` on labelled data, whose labels it never sees.

    python -m bench.linking ward WARD OUT --people test --seeds 0 1 2

Each seed also draws its own people, gaps and cuts. `pets` needs py-motmetrics.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import random
import time
from pathlib import Path

import numpy as np

import apmg_fast
from apmg_fast.data import read_dataset
from apmg_fast.data.cutting.importing import import_tracks
from apmg_fast.data.records import identities
from apmg_fast.data.tables import to_csv

# PETS09-S2L1 gives someone who returns a new number. These are the same people, model-labelled from their crops.
RETURNS = {19: 1, 13: 2, 11: 3, 12: 4, 9: 5, 10: 6, 14: 8, 15: 8, 18: 8}


def with_gaps(tracklets, rng):
    """A third are missing, and a third of the rest are cut in two."""
    kept = rng.sample(tracklets, len(tracklets) * 2 // 3)
    cut = len(kept) // 3
    halves = [
        dataclasses.replace(tracklet, name=f"{tracklet.name}-{half}", frames=frames)
        for tracklet in kept[:cut]
        for half, frames in enumerate([tracklet.frames[: len(tracklet) // 2], tracklet.frames[len(tracklet) // 2 :]])
    ]
    return halves + kept[cut:]


def seen_once(tracklets, rng):
    """Half of the people keep one tracklet."""
    people = [list(own) for _, own in itertools.groupby(tracklets, lambda tracklet: tracklet.identity)]
    return [t for number, own in enumerate(people) for t in (own if number % 2 else rng.sample(own, 1))]


def write_manifest(case, source, people, folder, rng):
    tracklets = read_dataset(f"{source}:tracklets" if case.startswith("market") else source).part(people)
    if case.startswith("market"):
        chosen = set(rng.sample([name for name in identities(tracklets) if int(name) > 0], 150))
        tracklets = [tracklet for tracklet in tracklets if tracklet.identity in chosen]
    if change := {"gaps": with_gaps, "once": seen_once}.get(case.partition("-")[2]):
        tracklets = change(tracklets, rng)
    rows = [(t.path(index), t.identity, t.camera, t.name) for t in tracklets for index in range(len(t))]
    (folder / "data.csv").write_text(to_csv([("path", "identity", "camera", "tracklet"), *rows]))
    return folder / "data.csv"


def import_pieces(source, folder, rng):
    """Each track in pieces of 20-80 frames, with 10-30 frames lost between them."""
    tracks, lines, numbers = {}, [], itertools.count(1)
    for line in (source / "gt" / "gt.txt").read_text().split():
        frame, track, *rest = line.split(",")
        if float(rest[4]):
            tracks.setdefault(track, []).append((frame, rest[:5]))
    for rows in tracks.values():
        while len(rows) > 5:
            length, number = rng.randint(20, 80), next(numbers)
            lines += [",".join([frame, str(number), *box, "-1,-1,-1\n"]) for frame, box in rows[:length]]
            rows = rows[length + rng.randint(10, 30) :]
    (folder / "pieces.txt").write_text("".join(lines))
    import_tracks(source / "vtest.avi", folder / "pieces.txt", folder / "tracks")
    return folder / "tracks"


def idf1(source, path):
    """Against the published tracks, and against the people."""
    import motmetrics

    np.asfarray = functools.partial(np.asarray, dtype=float)  # py-motmetrics 1.4 needs it, and NumPy 2 has none

    truth, found = motmetrics.io.loadtxt(source / "gt" / "gt.txt", min_confidence=1), motmetrics.io.loadtxt(path)
    truths = truth, truth.rename(index=RETURNS, level="Id")
    events = [motmetrics.utils.compare_to_groundtruth(truth, found, "iou", distth=0.5) for truth in truths]
    return motmetrics.metrics.create().compute_many(events, metrics=["idf1"])["idf1"].round(4).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["ward", "ward-gaps", "market", "market-once", "pets"])
    parser.add_argument("source", type=lambda text: Path(text).absolute())
    parser.add_argument("out", type=Path)
    parser.add_argument("--people", choices=["train", "test", "all"], default="train", help="tune on train")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--settings", type=json.loads, default={}, help="link's, as JSON")
    options = parser.parse_args()
    for seed in options.seeds:
        folder, rng, result = options.out / f"seed-{seed}", random.Random(seed), {"case": options.case, "seed": seed}
        folder.mkdir(parents=True)
        if options.case == "pets":
            data = import_pieces(options.source, folder, rng)
            result["pieces"] = idf1(options.source, folder / "pieces.txt")
        else:
            data = write_manifest(options.case, options.source, options.people, folder, rng)
        for name, settings in [("unlearned", {"epochs": 0}), ("learned", {})]:
            started = time.process_time()
            found = apmg_fast.link(data, out=folder / name, seed=seed, **options.settings | settings)
            result[name] = found | {"cpu_seconds": round(time.process_time() - started)}
            if options.case == "pets":
                result[name]["idf1"] = idf1(options.source, folder / name / "mot" / "vtest.txt")
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
