"""`embed` and `search`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.data import add_part, add_split
from apmg_fast.cli.options import DATA_HELP, add_settings, command, given, is_first_rank, print_json, print_table, say
from apmg_fast.retrieval.settings import Machine, Sampling
from apmg_fast.text import label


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


def search(options: argparse.Namespace) -> None:
    """rank one or more galleries for each query"""
    from apmg_fast.data.tables import to_csv
    from apmg_fast.retrieval.search import Match, search_files

    page = {name: getattr(options, name) for name in ("report", "report_queries", "checkpoint", "overwrite")}
    queries, galleries, results = search_files(
        options.queries, options.galleries, options.top, options.other_cameras, **page
    )

    def described(match: Match) -> dict[str, Any]:
        gallery = galleries[match.gallery]
        where = {"gallery": label(str(gallery.path)), "row": match.item}
        return {"name": gallery.name(match.item), "similarity": match.similarity, "hit": match.hit, **where}

    named = [(query, list(map(described, matches))) for query, matches in zip(queries.names, results, strict=True)]
    if options.format == "json":
        return print_json([{"query": query, "matches": matches} for query, matches in named])
    verdicts, extra = {True: "hit", False: "miss", None: ""}, ["gallery"] if len(options.galleries) > 1 else []
    rows: list[tuple[Any, ...]] = [("query", "rank", "match", "similarity", "verdict", *extra)]
    for query, matches in named:
        rows += [
            (query, rank, m["name"], round(m["similarity"], 4), verdicts[m["hit"]], *map(m.get, extra))
            for rank, m in enumerate(matches, 1)
        ]
    if options.format == "csv":
        print(to_csv(rows), end="")
    else:
        print_table(rows)


def register(commands: Any) -> None:
    embedding, searching = (command(commands, run.__name__, run) for run in (embed, search))
    embedding.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
    embedding.add_argument("--out", type=Path, metavar="FILE", required=True)
    if_it_exists = embedding.add_mutually_exclusive_group()
    if_it_exists.add_argument("--append", action="store_true", help="add the tracklets that the output file lacks")
    for owner in (if_it_exists, searching):
        owner.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")

    embedding.add_argument("--data", type=Path, metavar="PATH", required=True, help=DATA_HELP + "; labels are optional")
    add_part(embedding)
    add_split(embedding)
    add_settings(embedding, "test clips (the checkpoint's unless given)", Sampling)
    add_settings(embedding, "execution", Machine)

    searching.add_argument("queries", type=Path, help="a file from `embed`")
    searching.add_argument(
        "galleries", type=Path, nargs="*", metavar="gallery", help="others; with none the queries search each other"
    )
    searching.add_argument("--top", type=int, default=10, metavar="K", help="matches for each query (10)")
    searching.add_argument("--other-cameras", action="store_true", help="leave out the query's own camera")
    searching.add_argument("--format", default="table", choices=("table", "json", "csv"), help="(table)")
    searching.add_argument("--json", dest="format", action="store_const", const="json", help="--format json")
    searching.add_argument("--report", type=Path, metavar="HTML", help="also write a page with the frames")
    searching.add_argument("--report-queries", type=int, default=30, metavar="N", help="queries on that page (30)")
    searching.add_argument("--checkpoint", type=Path, help="for the page, if the checkpoint has moved")
