"""Embedding, searching, reporting and exporting with a trained model of each kind."""

import csv
import io
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from apmg_fast import load, metrics
from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.images import read_frame
from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.retrieval.embeddings import read_embeddings


def test_the_command_and_python_agree_on_paths_and_arrays(trained, figures, tmp_path, cli):
    cli("embed", trained, "--data", figures, "--part", "test", "--device", "cpu", "--out", out := tmp_path / "e")
    saved, embedder = read_embeddings(out), load(trained, device="cpu")
    paths = sorted((figures / saved.names[1]).iterdir())
    arrays = [np.asarray(Image.open(path)) for path in paths]
    sources = [paths[0].parent, paths, arrays, np.stack(arrays), torch.tensor(np.stack(arrays))]
    np.testing.assert_allclose(embedder.embed(sources, ["cam2"] * 5), saved.rows(1, 2).repeat(5, 0), atol=1e-5)
    assert len(saved) == 12 and np.linalg.norm(saved.rows(), axis=1) == pytest.approx(1, abs=1e-5)
    assert "--overwrite" in cli("embed", trained, "--data", figures, "--out", out, status=1)
    with pytest.raises(ValueError, match="pass a list of them"):
        embedder.embed(np.stack(arrays))


def test_long_tracklets_go_in_batches_whose_size_does_not_matter(trained, figures):
    short = read_dataset(figures).test[0]
    long = Tracklet("long", None, None, short.folder, short.frames * 184)
    results, sizes = [], []
    for batch_frames in (21, 300):
        embedder = load(trained, device="cpu", sampling="dense", batch_frames=batch_frames)
        embedder.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[:2].numel()))
        results.append(embedder.embed([short, long, short]))
        assert max(sizes) == batch_frames
    np.testing.assert_allclose(*results, atol=1e-5)


def test_flipping_at_test_time_makes_mirror_images_equal(trained):
    frames = np.random.default_rng(0).integers(0, 256, (3, 64, 32, 3), np.uint8)
    for flip in (True, False):
        one, mirrored = load(trained, device="cpu", test_flip=flip).embed([frames, frames[:, :, ::-1]])
        assert np.allclose(one, mirrored, atol=1e-6) == flip


def test_another_sites_cameras_are_neutral(trained, figures, tmp_path, cli):
    write_synthetic(other := tmp_path / "other", train=6, test=4, frames=5, seed=1)  # the same names throughout
    moved = shutil.copytree(figures, tmp_path / "moved")
    for data, known in [(other, []), (moved, ["cam1", "cam2", "cam3"])]:
        assert json.loads(cli("evaluate", trained, "--data", data, "--json"))["known_cameras"] == known
    cli("embed", trained, "--data", other, "--device", "cpu", "--out", tmp_path / "e")
    neutral = load(trained, device="cpu").embed(read_dataset(other).tracklets)
    np.testing.assert_allclose(read_embeddings(tmp_path / "e").rows(), neutral, atol=1e-6)


def test_saved_features_and_distances_score_as_the_model_does(trained, figures, tmp_path, cli):
    cli("embed", trained, "--data", figures, "--part", "test", "--device", "cpu", "--out", tmp_path / "e")
    saved = read_embeddings(tmp_path / "e")
    assert [
        row["tracklet"] for row in csv.DictReader(io.StringIO(cli("data", "list", figures, "--part", "test")))
    ] == saved.names
    np.save(tmp_path / "features.npy", saved.rows())
    np.save(tmp_path / "distances.npy", metrics.cosine_distances(saved.rows(), saved.rows()))
    for kind in ("features", "distances"):
        scores = json.loads(cli("score", "--data", figures, f"--{kind}", tmp_path / f"{kind}.npy", "--json"))
        assert scores["mAP"] == json.loads((trained / "metrics.json").read_text())["mAP"]
    assert "re-ranked" in cli("evaluate", trained, "--data", figures, "--rerank")
    np.save(tmp_path / "features.npy", saved.rows(1))
    assert "needs 12 rows" in cli("score", "--data", figures, "--features", tmp_path / "features.npy", status=1)


def test_names_stay_text_and_the_report_stands_alone(trained, figures, tmp_path, cli):
    data = shutil.copytree(figures / "test", tmp_path / "data")
    (data / "synthetic006").rename(data / '=1+1,"<script>')
    cli("embed", trained, "--data", data, "--out", out := tmp_path / "e")
    rows = list(csv.DictReader(io.StringIO(cli("search", out, "--top", 11, "--format", "csv"))))
    assert rows[0]["query"] == "'=1+1,\"<script>/cam1/t1" and [r["verdict"] for r in rows[:11]].count("hit") == 2
    results = json.loads(
        cli("search", out, "--top", 11, "--json", "--report", tmp_path / "r.html", "--report-queries", 2)
    )
    assert results[0]["query"] == '=1+1,"<script>/cam1/t1' and len(results) == 12
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<img") == page.count('src="data:') > 24
    assert (page.count('<li class="hit"'), page.count('<li class="miss"')) == (4, 18)
    assert ("partition" in page) == ("apmg" in json.loads((trained / "run.json").read_text())["model"])


def test_the_exported_model_gives_the_same_embedding(trained, figures, tmp_path, cli):
    runtime = pytest.importorskip("onnxruntime")
    embedder, tracklets = load(trained, device="cpu"), read_dataset(figures).test[:5]
    cli("export", trained, "--out", tmp_path / "m.onnx", *(["--with-cameras"] if embedder.has_cameras else []))
    session = runtime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    clips = np.array([[read_frame(tracklet.path(index), 64, 32) for index in (0, 2, 4)] for tracklet in tracklets])
    cameras = [tracklet.camera for tracklet in tracklets]
    inputs = {"frames": clips} | ({"cameras": embedder.camera_indices(cameras).numpy()} if embedder.has_cameras else {})
    for count in (1, 5):
        (got,) = session.run(None, {name: value[:count] for name, value in inputs.items()})
        np.testing.assert_allclose(got, embedder.embed(tracklets, cameras)[:count], atol=1e-5)
    assert b"apmg_fast/" not in (tmp_path / "m.onnx").read_bytes()


def test_export_names_its_extra(tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert '".[onnx]"' in cli("export", "absent", "--out", tmp_path / "m.onnx", status=1)
