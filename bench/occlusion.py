"""The weight that MI-TWA gives to covered legs: python -m bench.occlusion CHECKPOINT DATA"""

import sys

import numpy as np
import torch

from apmg_fast import load
from apmg_fast.data import read_dataset
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.images import read_frame


@torch.no_grad()
def occlusion(embedder, tracklets):
    """Cover the lowest third of one frame in four, and give the model no mask."""
    height, width = embedder.model.config.height, embedder.model.config.width
    clips = np.array([[read_frame(t.path(i), height, width) for i in even_frames(len(t), 4)] for t in tracklets])
    third = height // 3
    strangers = np.roll(clips[:, 1], len(clips) // 2, axis=0)
    covers = {
        "nothing": clips[:, 1, -third:],
        "grey": 128,
        "background": clips[:, 1, -third:].take(
            np.arange(width) % (width // 8), axis=2
        ),  # the frame's left edge, repeated
        "another person": strangers[:, height // 8 :][:, :third],  # their upper body
    }
    for name, cover in covers.items():
        covered = clips.copy()
        covered[:, 1, -third:] = cover
        video = torch.from_numpy(covered).to(embedder.device).movedim(-1, 2)
        legs = embedder.model.explain(video).frame_weights[:, 1, -2:].mean(1)
        print(f"{name}: {legs.mean():.3f} +- {legs.std() / len(legs) ** 0.5:.3f}")


if __name__ == "__main__":
    checkpoint, data = sys.argv[1:]
    occlusion(load(checkpoint, precision="fp32"), read_dataset(data).test)
