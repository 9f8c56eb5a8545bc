"""`export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import add_settings, command, given, say
from apmg_fast.retrieval.settings import Export, Sampling


def export(options: argparse.Namespace) -> None:
    """write a checkpoint as ONNX, with normalisation inside"""
    from apmg_fast.retrieval.export import export_onnx

    settings = {"overwrite": options.overwrite, **given(options, Export, Sampling)}
    distance = export_onnx(options.checkpoint, options.out, options.with_cameras, **settings)
    say(f"Wrote {options.out}. In ONNX Runtime its embeddings are within {distance:.1e} of PyTorch's in fp32.")


def register(commands: Any) -> None:
    parser = command(commands, "export", export)
    parser.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")
    parser.add_argument("--with-cameras", action="store_true", help="add an input for the camera's index")
    add_settings(parser, "the model", Export)
    add_settings(parser, "test clips (the checkpoint's unless given)", Sampling, without=["sampling"])
