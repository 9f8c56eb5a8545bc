"""`embed` and `search`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from apmg_fast.cli.data import add_part, add_split
from apmg_fast.cli.options import DATA_HELP, add_settings, command, given, is_first_rank, print_json, print_table, say
from apmg_fast.cli.score import add_false_accepts
from apmg_fast.retrieval.settings import Machine, Sampling
from apmg_fast.text import label

if TYPE_CHECKING:
    from apmg_fast.retrieval.found import Found, Match


def embed(options: argparse.Namespace) -> None:
    """write an embedding for each tracklet"""
    from apmg_fast.retrieval.gallery import embed_data

    choices = {name: getattr(options, name) for name in ("part", "split", "append", "overwrite")}
    done = embed_data(options.checkpoint, options.data, options.out, **choices, **given(options, Sampling, Machine))
    if not is_first_rank():
        return
    if options.append:
        say(f"Added {done.added} embeddings to {options.out}, which now has {done.total}")
    else:
        say(f"Wrote {done.total} embeddings of {done.width} values to {options.out}")
    if done.resumed:
        say(f"{done.resumed} of the new ones were kept from an earlier attempt")


def _described(found: Found) -> list[dict[str, Any]]:
    def described(match: Match) -> dict[str, Any]:
        gallery = found.galleries[match.gallery]
        own = {"name": gallery.name(match.item), "similarity": match.similarity, "hit": match.hit}
        where = {"gallery": label(str(gallery.path)), "row": match.item, **gallery.whereabouts(match.item)}
        return {**own, "decision": found.decision(match), **where}

    rule = {"threshold": found.calibration.threshold, "centred": found.centred}
    return [
        {"query": query, "decision": found.decision(*matches), **rule, "matches": list(map(described, matches))}
        for query, matches in zip(found.queries.names, found.results, strict=True)
    ]


def _rows(results: list[dict[str, Any]], extra: list[str]) -> list[list[Any]]:
    verdicts = {True: "hit", False: "miss", None: ""}
    return [["query", "rank", "match", "similarity", "verdict", *extra]] + [
        [result["query"], rank, m["name"], round(m["similarity"], 4), verdicts[m["hit"]]]
        + ["" if m[name] is None else m[name] for name in extra]
        for result in results
        for rank, m in enumerate(result["matches"], 1)
    ]


def search(options: argparse.Namespace) -> None:
    """find photos, folders of frames or embedded tracklets in one or more galleries"""
    from apmg_fast.data.tables import to_csv
    from apmg_fast.retrieval.search import search_files

    names = ("top", "other_cameras", "false_accepts", "centre_cameras", "report", "report_queries", "checkpoint")
    choices = {name: getattr(options, name) for name in (*names, "overwrite") if name in options}
    found = search_files(options.queries, options.galleries, **choices, **given(options, Machine))
    results = _described(found)
    extra = ["gallery"] if len(found.galleries) > 1 else []
    extra += ["decision", "video", "track", "first_frame", "last_frame"]
    if options.format == "json":
        print_json(results)
    elif options.format == "csv":
        print(to_csv(_rows(results, extra)), end="")
    else:
        filled = [name for name in extra if any(m[name] is not None for r in results for m in r["matches"])]
        print_table(_rows(results, filled))
    sys.stdout.flush()
    print(found.note, file=sys.stderr)


def register(commands: Any) -> None:
    embedding, searching = (command(commands, run.__name__, run) for run in (embed, search))
    embedding.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
    embedding.add_argument("--out", type=Path, metavar="FILE", required=True)
    if_it_exists = embedding.add_mutually_exclusive_group()
    if_it_exists.add_argument("--append", action="store_true", help="add the tracklets that the output file lacks")
    for owner in (if_it_exists, searching):
        owner.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")

    embedding.add_argument(
        "--data", type=Path, metavar="PATH", required=True, help=DATA_HELP + ", or a photo; labels are optional"
    )
    add_part(embedding)
    add_split(embedding)
    add_settings(embedding, "test clips (the checkpoint's unless given)", Sampling)
    add_settings(embedding, "execution", Machine)

    searching.add_argument("queries", type=Path, help="a file from `embed`, photos of one person, or folders of frames")
    searching.add_argument(
        "galleries",
        type=Path,
        nargs="*",
        metavar="gallery",
        help="files from `embed`; with none, a file searches itself",
    )
    searching.add_argument("--top", type=int, default=10, metavar="K", help="matches for each query (10)")
    searching.add_argument("--other-cameras", action="store_true", help="leave out the query's own camera")
    add_false_accepts(searching)
    searching.add_argument(
        "--centre-cameras",
        action=argparse.BooleanOptionalAction,
        help="take each camera's mean off the embeddings (if there are several that the model was not trained on)",
    )
    searching.add_argument("--format", default="table", choices=("table", "json", "csv"), help="(table)")
    searching.add_argument("--json", dest="format", action="store_const", const="json", help="--format json")
    searching.add_argument("--report", type=Path, metavar="HTML", help="also write a page with the frames")
    searching.add_argument("--report-queries", type=int, default=30, metavar="N", help="queries on that page (30)")
    searching.add_argument("--checkpoint", type=Path, help="for photos and the page, if the checkpoint has moved")
    add_settings(searching, "execution, for photos and the page", Machine)
