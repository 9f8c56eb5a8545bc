import runpy
from pathlib import Path

import torch

import apmg_fast
from apmg_fast.models.checkpoint import load_checkpoint
from tests.harness.jobs import SMALL_MODELS, SMALL_TRAINING


def test_the_adapters_learn_and_the_checkpoint_computes_what_they_do(figures, tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "lora.py")
    model = example["adapt"](apmg_fast.create_model("apmg_tiny", False, **SMALL_MODELS["apmg_tiny"]))
    layer, video = model.blocks[0].attn.qkv, torch.randn(2, 3, 3, 64, 32)
    before = layer.base.weight.clone()
    settings = SMALL_TRAINING | {"optimizer": "adamw", "learning_rate": 0.01, "score_test": False}
    apmg_fast.train(figures, model, out=tmp_path, merge=example["merge"], **settings)
    saved = load_checkpoint(tmp_path).model
    assert torch.equal(layer.base.weight, before) and (saved.blocks[0].attn.qkv.weight - before).abs().max() > 1e-3
    torch.testing.assert_close(saved(video), model(video), rtol=1e-4, atol=1e-4)
