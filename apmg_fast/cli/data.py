"""`data check`, `data list`, `data import-tracks` and `data synthesize`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import DATA_HELP, add_json, command, print_json, print_table, say


def check(options: argparse.Namespace) -> int:
    """count a data set, and list every bad frame and every test tracklet with training frames"""
    from apmg_fast.data import read_dataset
    from apmg_fast.data.check import check_dataset

    report = check_dataset(read_dataset(options.path, options.split), not options.counts_only)
    if options.json:
        print_json(report)
    else:
        say(f"Layout: {report['layout']}", *report["notes"])
        columns = ("identities", "tracklets", "frames", "cameras")
        rows = {**report["splits"], "all": report, "published": report["published"]}
        print_table(
            [["", *columns], *([name, *(row.get(c, "") for c in columns)] for name, row in rows.items() if row)]
        )
        if not options.counts_only:
            say(*report["problems"], f"{len(report['problems'])} frames cannot be read.")
        if report["leaks"]:
            say(*report["leaks"], f"{len(report['leaks'])} test tracklets have training frames.")
    return 1 if report["problems"] or report["leaks"] else 0


def list_tracklets(options: argparse.Namespace) -> None:
    """print the tracklets as CSV, in the order that `score` expects"""
    from apmg_fast.data import read_dataset
    from apmg_fast.data.tables import to_csv

    tracklets = read_dataset(options.path, options.split).part(options.part)
    rows = [(t.name, t.identity or "", t.camera or "", len(t)) for t in tracklets]
    print(to_csv([("tracklet", "identity", "camera", "frames"), *rows]), end="")


def import_tracks(options: argparse.Namespace) -> None:
    """cut a video or an image sequence into tracklets along a tracker's boxes"""
    from apmg_fast.data.cutting import importing
    from apmg_fast.data.cutting.tracks import Selection

    selection = Selection(options.classes or (), options.min_confidence, options.min_visibility)
    columns = options.columns and options.columns.split(",")
    done = importing.import_tracks(
        options.video, options.tracks, options.out, options.camera, options.first_frame, selection, columns
    )
    skipped = " and ".join(f"{count} {reason}" for reason, count in done.skipped.items())
    say(
        f"Added {done.tracklets} tracklets of {done.frames} frames from camera {done.camera}"
        + (f", of class {', '.join(done.classes)}." if done.classes else ".")
        + (f" Skipped {skipped}." if skipped else "")
    )


def synthesize(options: argparse.Namespace) -> None:
    """write a small data set of synthetic walking figures"""
    from apmg_fast.data.synthetic import write_synthetic

    write_synthetic(options.out, seed=options.seed)
    say(f"Wrote synthetic figures, not real people, to {options.out}")


def add_part(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", default="all", choices=("all", "train", "test", "query", "gallery"), help="(all)")


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", type=int, default=0, metavar="N", help="of iLIDS-VID's or PRID-2011's ten (0)")


def register(commands: Any) -> None:
    group = commands.add_parser("data", help="check, list, import or generate data")
    actions = group.add_subparsers(required=True, metavar="ACTION")
    checking, listing = command(actions, "check", check), command(actions, "list", list_tracklets)
    for parser in (checking, listing):
        parser.add_argument("path", type=Path, help=DATA_HELP)
        add_split(parser)
    checking.add_argument("--counts-only", action="store_true", help="do not read the frames")
    add_json(checking)
    add_part(listing)

    parser = command(actions, "import-tracks", import_tracks)
    parser.add_argument("video", type=Path, help="a video, or a folder of its frames such as MOTChallenge's")
    parser.add_argument("tracks", type=Path, help="a table of boxes with a header, or in MOT format")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the data set to create or add to")
    parser.add_argument("--camera", help="the camera's name (the video's)")
    parser.add_argument("--first-frame", type=int, default=1, metavar="N", help="the first frame's number (1)")
    parser.add_argument(
        "--columns", metavar="NAMES", help="what each column is, such as frame,track,left,top,right,bottom,_,class"
    )
    parser.add_argument(
        "--class", dest="classes", action="append", metavar="CLASS", help="keep this class; may be repeated"
    )
    parser.add_argument(
        "--min-confidence", type=float, metavar="X", help="skip boxes below it (those at 0, unless all are)"
    )
    parser.add_argument("--min-visibility", type=float, metavar="X", help="likewise")

    parser = command(actions, "synthesize", synthesize)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True)
    parser.add_argument("--seed", type=int, default=0, metavar="N")
