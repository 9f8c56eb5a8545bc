"""A tracklet shorter than a clip computes each of its frames once."""

import numpy as np
import pytest
import torch

from apmg_fast import create_model
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.site import Site
from apmg_fast.models.checkpoint import Checkpoint
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.settings import Machine, Sampling
from tests.harness.jobs import SMALL_MODELS


@pytest.mark.parametrize("lengths", [(1, 3, 9, 5, 2, 7), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("apmg_tiny", {"cameras": 2, "raster_path": False}),
        ("apmg_tiny", {"raster_path": False, "compare_to": "all"}),
        ("apmg_tiny", {"embedding": "plain", "cameras": 2}),
        ("mitwa_resnet18", {}),
        ("mitwa_resnet18", {"weighting": "parts"}),
    ],
    ids=str,
)
def test_repeats_are_computed_once_and_still_count(name, settings, lengths, monkeypatch):
    model = create_model(name, False, **SMALL_MODELS[name] | settings)
    if "cameras" in settings:
        torch.nn.init.normal_(model.cameras.weight)
    monkeypatch.setattr(Site, "camera_indices", lambda _, names: [index % 3 - 1 for index in range(len(names))])
    embedder = Embedder(Checkpoint(model), Sampling(test_flip=True), Machine("cpu", precision="fp32", batch_frames=12))
    tracklets = [np.random.default_rng(0).integers(256, size=(n, 64, 32, 3), dtype=np.uint8) for n in lengths]
    clips = torch.tensor(np.stack([frames[even_frames(len(frames), 8)] for frames in tracklets]))
    wanted, computed = embedder(clips, embedder.camera_indices(lengths)), []
    backbone = embedder.model.blocks if name == "apmg_tiny" else embedder.model.trunk
    backbone.register_forward_pre_hook(lambda _, inputs: computed.append(len(inputs[0])))
    np.testing.assert_allclose(embedder.embed(tracklets), wanted, atol=1e-6)
    assert sum(computed) == 2 * sum(min(length, 8) for length in lengths) and max(computed) <= 12
