"""Feed a tracker with embeddings: python examples/tracking.py CHECKPOINT VIDEO DETECTIONS > tracks.txt

DETECTIONS has MOTChallenge's rows, `frame, id, left, top, width, height, ...`, which count frames and pixels from 1.
Its ids are ignored. The output has the same form, and `apmg-fast data import-tracks` reads it. Needs ".[video]".
"""

import itertools
import sys
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

import apmg_fast


@dataclass
class Track:
    number: int
    centre: np.ndarray
    vector: np.ndarray
    unseen: int = 0  # frames


class Tracker:
    """Gives each box to the track that looks most like it, among those that could have got there."""

    def __init__(self, patience=30):
        self.patience, self.tracks, self.numbers = patience, [], itertools.count(1)

    def update(self, boxes, vectors):
        """Each box's track number; None for one outside the frame, whose vector is zero."""
        centres, heights = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 3] - boxes[:, 1]
        costs = np.full((len(self.tracks), len(boxes)), 10.0)
        for row, track in zip(costs, self.tracks, strict=True):
            near = np.linalg.norm(centres - track.centre, axis=1) < heights * (0.6 + 0.05 * track.unseen)
            np.copyto(row, 1 - vectors @ track.vector, where=near & vectors.any(1))
            track.unseen += 1
        owners = {
            box: self.tracks[i] for i, box in zip(*linear_sum_assignment(costs), strict=True) if costs[i, box] < 10
        }
        for box in np.flatnonzero(vectors.any(1)):
            if box not in owners:
                owners[box] = Track(next(self.numbers), centres[box], vectors[box])
                self.tracks.append(owners[box])
            track = owners[box]
            blend = 0.9 * track.vector + 0.1 * vectors[box]
            track.centre, track.vector, track.unseen = centres[box], blend / np.linalg.norm(blend), 0
        self.tracks = [track for track in self.tracks if track.unseen <= self.patience]
        return [owners[box].number if box in owners else None for box in range(len(boxes))]


def main(checkpoint, video, detections):
    import av

    embedder, tracker = apmg_fast.load(checkpoint), Tracker()
    table = np.loadtxt(detections, delimiter=",", usecols=range(6), ndmin=2)
    with av.open(video) as container:
        for time, frame in enumerate(itertools.islice(container.decode(video=0), int(table[:, 0].max())), 1):
            rows = table[table[:, 0] == time, 2:]
            boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]]) - 1
            vectors = embedder.embed_boxes(frame.to_ndarray(format="rgb24"), boxes, channels="rgb")
            for number, row in zip(tracker.update(boxes, vectors), rows, strict=True):
                if number:
                    print(time, number, *(f"{value:g}" for value in row), 1, -1, -1, -1, sep=",")


if __name__ == "__main__":
    main(*sys.argv[1:])
