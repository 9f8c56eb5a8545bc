"""A self-contained HTML page of queries and their matches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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
from apmg_fast.models.checkpoint import fingerprint
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.embeddings import Embeddings
from apmg_fast.retrieval.originals import Originals
from apmg_fast.retrieval.page import Strip, frame_strip, tracklet_strip, write_page
from apmg_fast.retrieval.relations import Match
from apmg_fast.retrieval.settings import Sampling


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


class Report:
    """Reads the checkpoint, and then the frames, from where they were embedded."""

    def __init__(self, queries: Embeddings, galleries: Sequence[Embeddings], checkpoint: Path) -> None:
        if not checkpoint.exists() or fingerprint(checkpoint) != queries.origin.checkpoint_sha256:
            raise ValueError(
                f"{checkpoint} is not the checkpoint that made {queries.path}; name that one with --checkpoint"
            )
        self.queries, self.galleries = queries, galleries
        self.embedder = load(checkpoint, **Sampling.pick(queries.origin.sampling).values())

    def write(self, path: Path, results: Sequence[Sequence[Match]]) -> None:
        """Show the first `len(results)` queries."""
        originals = Originals(self.embedder)

        find = functools.cache(originals.find)

        @functools.cache
        def view(file: Embeddings, row: int, is_query: bool) -> dict[str, Any]:
            name = file.name(row) + (f" in {file.path}" if len(self.galleries) > 1 and not is_query else "")
            return {"name": name, "picture": tracklet_strip(find(file, row)[0]), "row": file.whereabouts(row)}

        sections = [
            {
                "query": view(self.queries, index, True),
                "matches": [(match, view(self.galleries[match.gallery], match.item, False)) for match in matches],
                "diagnostics": _diagnostics(self.embedder, *find(self.queries, index)),
            }
            for index, matches in enumerate(results)
        ]
        counts = {"queries": len(self.queries), "gallery": sum(map(len, self.galleries))}
        write_page(path, "retrieval/report.html", sections=sections, model=self.embedder.model.name, **counts)
