"""Two measurements of a trained model that the docs quote.

python -m bench.probes halves CHECKPOINT DATA      how often a track's first half retrieves its second
python -m bench.probes occlusion CHECKPOINT DATA   the weight that MI-TWA gives to covered legs
"""

import sys

import numpy as np
import torch

from apmg_fast import load, metrics
from apmg_fast.data import read_dataset
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.images import read_frame


def halves(embedder, tracklets):
    paths = [[tracklet.path(index) for index in range(len(tracklet))] for tracklet in tracklets]
    first = embedder.embed([frames[: len(frames) // 2] for frames in paths])
    second = embedder.embed([frames[len(frames) // 2 :] for frames in paths])
    tracks = range(len(paths))
    scores = metrics.evaluate(metrics.cosine_distances(first, second), tracks, tracks, tracks, tracks, exclude="none")
    print(f"{len(paths)} tracks: rank-1 {scores.rank(1):.3f} (chance {1 / len(paths):.3f}), mAP {scores.mean_ap:.3f}")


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
    probe, checkpoint, data = sys.argv[1:]
    {"halves": halves, "occlusion": occlusion}[probe](load(checkpoint, precision="fp32"), read_dataset(data).test)
