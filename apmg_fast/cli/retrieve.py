"""`embed`, `search` and `export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.data import add_part, add_split
from apmg_fast.cli.options import DATA_HELP, add_settings, command, given, print_json, print_table, require_new
from apmg_fast.retrieval.settings import Machine, Sampling


def embed(options: argparse.Namespace) -> None:
    """write an embedding for each tracklet"""
    from apmg_fast.data import read_dataset

    require_new(options.out, options.overwrite)
    dataset = read_dataset(options.data, options.split)
    tracklets = dataset.part(options.part)
    if not tracklets:
        raise ValueError(f"{options.data} has no {options.part} tracklets")
    from apmg_fast import ranks
    from apmg_fast.models.checkpoint import fingerprint
    from apmg_fast.retrieval.embedder import load
    from apmg_fast.retrieval.embeddings import Embeddings, Origin
    from apmg_fast.retrieval.evaluation import embed_tracklets

    embedder = load(options.checkpoint, **given(options, Sampling, Machine))
    checkpoint, data = options.checkpoint.resolve(), options.data.resolve()
    origin = Origin(str(checkpoint), fingerprint(checkpoint), str(data), options.split, embedder.sampling.values())
    names, identities, cameras = map(list, zip(*((t.name, t.identity, t.camera) for t in tracklets), strict=True))
    with ranks.joined(embedder.device):
        vectors = embed_tracklets(embedder, tracklets, embedder.site.recognised(dataset.tracklets))
        if ranks.is_first():
            Embeddings(options.out, origin, names, identities, cameras).write(vectors)
            print(f"Wrote {len(vectors)} embeddings of {vectors.shape[1]} values to {options.out}")


def search(options: argparse.Namespace) -> None:
    """rank a gallery for each query"""
    from apmg_fast.data.tables import to_csv
    from apmg_fast.retrieval import search as searching
    from apmg_fast.retrieval.embeddings import read_embeddings

    if options.report:
        require_new(options.report, options.overwrite)
    queries = read_embeddings(options.queries)
    gallery = read_embeddings(options.gallery) if options.gallery else queries
    results = list(searching.search(queries, gallery, options.top, options.other_cameras))
    if options.report:
        from apmg_fast.retrieval.report import write_report

        write_report(options.report, queries, gallery, results[: options.report_queries], options.checkpoint)

    named = zip(queries.names, results, strict=True)
    if options.format == "json":

        def described(match: searching.Match) -> dict[str, Any]:
            return {"name": gallery.names[match.item], "similarity": match.similarity, "hit": match.hit}

        return print_json([{"query": query, "matches": [described(m) for m in matches]} for query, matches in named])
    verdicts = {True: "hit", False: "miss", None: ""}
    rows: list[tuple[Any, ...]] = [("query", "rank", "match", "similarity", "verdict")]
    for query, matches in named:
        rows += [
            (query, rank, gallery.names[m.item], round(m.similarity, 4), verdicts[m.hit])
            for rank, m in enumerate(matches, 1)
        ]
    if options.format == "csv":
        print(to_csv(rows), end="")
    else:
        print_table(rows)


def export(options: argparse.Namespace) -> None:
    """write a checkpoint as ONNX, with normalisation inside"""
    require_new(options.out, options.overwrite)
    from apmg_fast.retrieval.export import export_onnx

    distance = export_onnx(options.checkpoint, options.out, options.with_cameras, **given(options, Sampling))
    print(f"Wrote {options.out}. In ONNX Runtime its embeddings are within {distance:.1e} of PyTorch's.")


def register(commands: Any) -> None:
    embedding, searching, exporting = (command(commands, run.__name__, run) for run in (embed, search, export))
    for parser in (embedding, exporting):
        parser.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
        parser.add_argument("--out", type=Path, metavar="FILE", required=True)
    for parser in (embedding, searching, exporting):
        parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")

    embedding.add_argument("--data", type=Path, metavar="PATH", required=True, help=DATA_HELP + "; labels are optional")
    add_part(embedding)
    add_split(embedding)
    add_settings(embedding, "test clips (the checkpoint's unless given)", Sampling)
    add_settings(embedding, "execution", Machine)

    searching.add_argument("queries", type=Path, help="a file from `embed`")
    searching.add_argument("gallery", type=Path, nargs="?", help="another; without it the queries search each other")
    searching.add_argument("--top", type=int, default=10, metavar="K", help="matches for each query (10)")
    searching.add_argument("--other-cameras", action="store_true", help="leave out the query's own camera")
    searching.add_argument("--format", default="table", choices=("table", "json", "csv"), help="(table)")
    searching.add_argument("--json", dest="format", action="store_const", const="json", help="--format json")
    searching.add_argument("--report", type=Path, metavar="HTML", help="also write a page with the frames")
    searching.add_argument("--report-queries", type=int, default=30, metavar="N", help="queries on that page (30)")
    searching.add_argument("--checkpoint", type=Path, help="for the page, if the checkpoint has moved")

    exporting.add_argument("--with-cameras", action="store_true", help="add an input for the camera's index")
    add_settings(exporting, "test clips (the checkpoint's unless given)", Sampling, without=["sampling"])
