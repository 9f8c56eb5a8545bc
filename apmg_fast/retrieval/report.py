"""A self-contained HTML page of queries and their matches."""

from __future__ import annotations

import base64
import functools
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.data import Tracklet
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.images import read_frame
from apmg_fast.files import write_text
from apmg_fast.models.checkpoint import fingerprint
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.embeddings import Embeddings
from apmg_fast.retrieval.originals import Originals
from apmg_fast.retrieval.relations import Match
from apmg_fast.retrieval.settings import Sampling
from apmg_fast.text import printable

_FRAME_SIZE = (128, 64)  # on the page


def _strip(frames: NDArray[Any]) -> str:
    """Frames (T, H, W, 3) side by side, as a data URL."""
    buffer = io.BytesIO()
    row = np.concatenate([read_frame(frame.astype(np.uint8), *_FRAME_SIZE) for frame in frames], axis=1)
    Image.fromarray(row).save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _overlay(frames: NDArray[Any], values: Tensor, colours: str, mode: str) -> str:
    """Tint frames by `values` (T, rows, columns), scaled to each frame's range."""
    values = values.float().cpu()
    values = values - values.amin((1, 2), keepdim=True)
    values = values / values.amax((1, 2), keepdim=True).clamp_min(1e-12)
    shades = F.interpolate(values[:, None], frames.shape[1:3], mode=mode)[:, 0].numpy()
    return _strip(0.55 * frames + 0.45 * colormaps[colours](shades, bytes=True)[..., :3])


@torch.no_grad()
def _view(embedder: Embedder, tracklet: Tracklet, camera: str | None, with_maps: bool) -> dict[str, Any]:
    config = embedder.model.config
    indices = even_frames(len(tracklet), embedder.sampling.test_frames)
    frames = np.stack([read_frame(tracklet.path(index), config.height, config.width) for index in indices])
    cameras = embedder.camera_indices([camera])
    video = torch.from_numpy(frames)[None].to(embedder.device).movedim(-1, 2)
    explanation = embedder.model.explain(video, cameras.to(embedder.device))
    weights = explanation.frame_weights[0].float().mean(-1)
    view: dict[str, Any] = {"frames": _strip(frames), "weights": (weights / weights.sum()).tolist()}
    if with_maps:
        view["activations"] = _overlay(frames, explanation.activations[0], "turbo", "bilinear")
        if explanation.partition is not None:
            view["partition"] = _overlay(frames, explanation.partition[0], "coolwarm_r", "nearest")
    return view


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

        @functools.cache
        def view(file: Embeddings, row: int, is_query: bool) -> dict[str, Any]:
            embedder = originals.embedder_of(file)
            name = file.name(row) + (f" in {file.path}" if len(self.galleries) > 1 and not is_query else "")
            return {"name": printable(name), **_view(embedder, *originals.find(file, row), is_query)}

        sections = [
            {
                "query": view(self.queries, index, True),
                "matches": [(match, view(self.galleries[match.gallery], match.item, False)) for match in matches],
            }
            for index, matches in enumerate(results)
        ]
        template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
        counts = {"queries": len(self.queries), "gallery": sum(map(len, self.galleries))}
        write_text(path, template.render(sections=sections, model=self.embedder.model.name, **counts))
