"""Around the model: loading frames, scoring and re-ranking, each beside the usual way."""

import tracemalloc

import numpy as np
import pytest
import torch

from apmg_fast import metrics
from apmg_fast.data import read_dataset
from apmg_fast.data.batches.loading import decode
from apmg_fast.data.transforms import flip_and_crop, random_erasing
from apmg_fast.training import loop
from apmg_fast.training.settings import make_job
from apmg_fast.training.splits import read_splits
from bench.baselines import dense_rerank, per_frame_loader
from bench.inputs import clustered, write_tree
from bench.measure import DEVICE, ON_GPU


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_loader(measure, tmp_path, one_thread):
    """Each side ends with what its model takes: normalised floats, or uint8."""
    clips = [[t.path(index) for index in range(8)] for t in read_dataset(write_tree(tmp_path, 4)).train]

    def ours():
        for frames, _ in decode([(clips, None)], 256, 128, torch.device("cpu"), 0):
            video = flip_and_crop(frames, 0.5, 10).movedim(-1, 2)
            random_erasing(video, inplace=True, normalisation=([0.5] * 3, [0.5] * 3))

    calls = {"per-frame": lambda: per_frame_loader(clips, 256, 128), "ours": ours}
    measure.alternating({"Loading and augmenting 64 JPEGs on one core": calls}, {}, rounds=50)


def mars_sized(smoke, scale=1):
    return clustered(20 if smoke else 1980, 256, 9 if smoke else 636, 1), clustered(
        90 if smoke else 12180 * scale, 256, 9 if smoke else 636
    )


@pytest.mark.parametrize("features", ["good", "random"])
@pytest.mark.parametrize("variant", ["argsort", "evaluate"])
def test_scoring(measure, smoke, variant, features):
    (query, query_ids, query_cameras), (gallery, ids, cameras) = mars_sized(smoke)
    distances = metrics.cosine_distances(query, gallery).astype(np.float32)
    ids = ids if features == "good" else np.random.default_rng(5).permutation(ids)
    calls = {
        "argsort": lambda: np.argsort(distances),
        "evaluate": lambda: metrics.evaluate(distances, query_ids, ids, query_cameras, cameras),
    }
    measure(f"CMC and mAP, 1,980 x 12,180, {features} features", variant, calls[variant], memory=False)


@pytest.mark.parametrize("variant", ["dense", "rerank"])
def test_reranking(measure, smoke, variant):
    (query, _, _), (gallery, _, _) = mars_sized(smoke)
    method = dense_rerank if variant == "dense" else metrics.rerank
    tracemalloc.start()
    method(query, gallery)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    case = "Re-ranking, 1,980 x 12,180 x 256"
    measure(case, variant, lambda: method(query, gallery), memory=False, warm=False, peak_bytes=peak)


@pytest.mark.parametrize("variant", ["bare-steps", "from-files"])
def test_trainer(measure, smoke, tmp_path, variant):
    """The training loop on JPEG files against its steps alone, without the saves."""
    steps, full = 2 if smoke else 150 if ON_GPU else 20, ON_GPU and not smoke
    settings = {"pretrained": False, "score_test": False, "epochs": 1} | ({"layers": 1} if smoke else {})
    data = write_tree(tmp_path / "data", steps * (4 if full else 8))
    job = make_job(data, "apmg_base" if full else "apmg_tiny", "default" if full else "quick", **settings)
    run = loop.Run(job, read_splits(job), tmp_path / "run", DEVICE)
    run._save = lambda: None
    clips, (cameras, labels) = next(run._requests(range(1)))
    ((frames, _),) = decode([(clips, None)], job.config.height, job.config.width, DEVICE, 0)

    def bare():
        for _ in range(steps):
            run.learner.step(frames, cameras, labels, 0.01)

    def from_files():
        run.progress = loop.Progress()
        run.fit()

    measure(
        f"{steps} steps of {job.model}, recipe {job.recipe}",
        variant,
        bare if variant == "bare-steps" else from_files,
        memory=False,
    )
