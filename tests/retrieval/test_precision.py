"""The precision of inference: its default, fp16's overflow, and int8."""

import json
import logging

import numpy as np
import pytest
import torch

from apmg_fast import create_model, load
from apmg_fast.data import read_dataset
from apmg_fast.data.images import read_frame
from apmg_fast.devices import pick_dtype
from apmg_fast.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from apmg_fast.retrieval import export
from apmg_fast.retrieval.embeddings import read_embeddings
from tests.harness.jobs import SMALL_MODELS


@pytest.fixture
def layered(model, tmp_path):
    """A checkpoint with a shared layer, which `model` lacks."""
    site = load_checkpoint(model).site
    quick = {"embedding": "plain", "stripes": (1,), "pooling": "mean"}
    apmg = create_model("apmg_tiny", False, cameras=len(site.cameras), **SMALL_MODELS["apmg_tiny"] | quick)
    save_checkpoint(tmp_path / "layered", Checkpoint(apmg, site, {"test_frames": 3}))
    return tmp_path / "layered"


def test_auto_is_the_16_bit_type_that_the_hardware_has(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    for native, wanted in [(True, torch.bfloat16), (False, torch.float32)]:
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        assert pick_dtype("auto", cpu, training=False) == wanted
    assert [pick_dtype("auto", gpu, training=training) for training in (False, True)] == [torch.float16, torch.bfloat16]


def test_an_overflow_of_fp16_is_computed_again(layered, figures, tmp_path, caplog):
    saved, tracklets = load_checkpoint(layered), read_dataset(figures).test[:5]
    with torch.no_grad():
        saved.model.cameras.weight[1, 3] = 1e5
    save_checkpoint(tmp_path / "large", saved)
    cameras = [saved.site.cameras[index] for index in (0, 0, 1, 1, 0)]
    wanted = load(tmp_path / "large", device="cpu", precision="fp32").embed(tracklets, cameras)
    embedder = load(tmp_path / "large", device="cpu", precision="fp16", batch_frames=1)
    embedder.embed(tracklets[:1], cameras[:1])
    assert embedder.dtype == torch.float16
    assert (embedder.embed(tracklets, cameras) * wanted).sum(1).min() > 0.999
    assert embedder.dtype != torch.float16 and caplog.text.count("overflows fp16") == 1


def test_int8_is_close_and_does_not_depend_on_the_batch(trained, figures, tmp_path, cli):
    options = ["--data", figures, "--device", "cpu", "--precision", "int8"]
    cli("embed", trained, *options, "--part", "test", "--out", tmp_path / "e")
    got, tracklets = read_embeddings(tmp_path / "e").rows(), read_dataset(figures).test
    cameras = [tracklet.camera for tracklet in tracklets]
    wanted = load(trained, device="cpu", precision="fp32").embed(tracklets, cameras)
    alone = load(trained, device="cpu", precision="int8", batch_frames=1).embed(tracklets, cameras)
    distances = np.linalg.norm(got - wanted, axis=1)
    assert distances.min() > 1e-4 and (got * wanted).sum(1).min() > 0.99
    assert np.median(np.linalg.norm(got - alone, axis=1)) < 0.1 * np.median(distances)
    assert json.loads(cli("evaluate", trained, *options, "--json"))["scored"] == 12


def test_int8_stops_if_its_first_clips_fall_short(layered, figures, tmp_path, cli, monkeypatch):
    arguments = ["--data", figures, "--device", "cpu", "--precision", "int8", "--out", tmp_path / "e"]
    monkeypatch.setattr("apmg_fast.ops.int8.weight_steps", lambda weight: weight.abs().amax(1) * 2)
    assert "int8 is too coarse" in cli("embed", layered, *arguments, status=1) and not (tmp_path / "e").exists()
    embedder = load(layered, device="cpu", precision="int8")
    for _ in range(5):
        with pytest.raises(ValueError, match="int8 is too coarse"):
            embedder.embed_boxes(np.eye(40, dtype=np.uint8)[..., None].repeat(3, 2), [[0, 0, 9, 20]], channels="rgb")


def test_training_refuses_int8(figures, tmp_path, cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--data", figures, "--model", "apmg_tiny", "--precision", "int8", "--out", tmp_path / "run")
    assert "int8" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_exported_int8_model_has_integer_products(layered, model, figures, tmp_path, caplog, recwarn):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    export.export_onnx(layered, tmp_path / "m.onnx", precision="int8")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING] and not recwarn
    options = runtime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    session = runtime.InferenceSession(tmp_path / "m.onnx", options, providers=["CPUExecutionProvider"])
    assert sum("MatMulInteger" in node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node) >= 4
    embedder = load(layered, device="cpu", precision="int8")
    tracklets, times = read_dataset(figures).test[:5], range(embedder.sampling.test_frames)
    clips = np.array([[read_frame(t.path(time), *embedder.frame_size) for time in times] for t in tracklets])
    for count in (1, 5):
        (got,) = session.run(None, {"frames": clips[:count]})
        assert (got * embedder(torch.tensor(clips[:count])).numpy()).sum(1).min() > 0.9999
    with pytest.raises(FileExistsError, match="overwrite"):
        export.export_onnx(model, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="only in fp32"):
        export.export_onnx(model.with_name("v1-mitwa.safetensors"), tmp_path / "resnet.onnx", precision="int8")
