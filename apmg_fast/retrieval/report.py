"""A self-contained HTML page of queries and their matches."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.data import Tracklet
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.images import read_frame
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.embeddings import Embeddings
from apmg_fast.retrieval.found import Found
from apmg_fast.retrieval.originals import Originals
from apmg_fast.retrieval.page import Strip, frame_strip, tracklet_strip, write_page


class _Diagnostics(NamedTuple):
    weights: list[float]
    activations: Strip
    partition: Strip | None


def _overlay(frames: NDArray[Any], values: Tensor, colours: str, mode: str) -> Strip:
    """Tint frames by `values` (T, rows, columns), scaled to each frame's range."""
    values = values.float().cpu()
    values = values - values.amin((1, 2), keepdim=True)
    values = values / values.amax((1, 2), keepdim=True).clamp_min(1e-12)
    shades = F.interpolate(values[:, None], frames.shape[1:3], mode=mode)[:, 0].numpy()
    return frame_strip((0.55 * frames + 0.45 * colormaps[colours](shades, bytes=True)[..., :3]).astype(np.uint8))


@torch.no_grad()
def _diagnostics(embedder: Embedder, tracklet: Tracklet, camera: str | None) -> _Diagnostics:
    """A frame that the clip repeats is shown once, with the sum of its weights."""
    config = embedder.model.config
    indices = even_frames(len(tracklet), embedder.sampling.test_frames)
    distinct, shown, places = np.unique(indices, return_index=True, return_inverse=True)
    frames = np.stack([read_frame(tracklet.path(index), config.height, config.width) for index in distinct])
    video = torch.from_numpy(frames[places])[None].to(embedder.device).movedim(-1, 2)
    seen = embedder.model.explain(video, embedder.camera_indices([camera]).to(embedder.device))
    weights = np.bincount(places, seen.frame_weights[0].float().mean(-1).cpu().numpy())
    return _Diagnostics(
        (weights / weights.sum()).tolist(),
        _overlay(frames, seen.activations[0, shown], "turbo", "bilinear"),
        None if seen.partition is None else _overlay(frames, seen.partition[0, shown], "coolwarm_r", "nearest"),
    )


def write_report(path: Path, found: Found, originals: Originals, count: int) -> None:
    """Show the first `count` queries. The frames are read from where they were embedded."""
    embedder, find = originals.embedder, functools.cache(originals.find)
    picture = functools.cache(tracklet_strip)

    def view(file: Embeddings, row: int, where: str = "") -> dict[str, Any]:
        return {"name": file.name(row) + where, "picture": picture(find(file, row)[0]), "row": file.whereabouts(row)}

    wheres = [f" in {gallery.path}" if len(found.galleries) > 1 else "" for gallery in found.galleries]
    sections = [
        {
            "query": view(found.queries, index),
            "decision": found.decision(*matches),
            "matches": [(m, view(found.galleries[m.gallery], m.item, wheres[m.gallery])) for m in matches],
            "diagnostics": _diagnostics(embedder, *find(found.queries, index)),
        }
        for index, matches in enumerate(found.results[:count])
    ]
    labelled = any(match.hit is not None for matches in found.results[:count] for match in matches)
    write_page(
        path, "retrieval/report.html", sections=sections, found=found, labelled=labelled, model=embedder.model.name
    )
