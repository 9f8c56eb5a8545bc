"""Searching from pictures, in one command."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from apmg_fast import load
from apmg_fast.data.provenance import Track, write_track
from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.retrieval.embeddings import read_embeddings
from apmg_fast.retrieval.gallery import embed_data
from apmg_fast.retrieval.search import search_files

FIRST = "synthetic006/cam1/t1"


@pytest.fixture(scope="module")
def crowd(tmp_path_factory, model):
    """Enough people to calibrate on, at a new site, and their embeddings."""
    write_synthetic(data := tmp_path_factory.mktemp("crowd") / "data", train=0, test=42, frames=3, seed=2)
    embed_data(model, data, data.with_name("e"), device="cpu")
    return data, data.with_name("e")


def test_photos_are_one_query_and_each_folder_another(data, strangers, model, embed, search):
    gallery, folder = embed(data, "e", "--test-flip"), strangers / "test" / FIRST
    photos, vectors = sorted(folder.iterdir()), read_embeddings(gallery).rows()
    found = search(photos[1], folder, photos[0], gallery) | search(photos[4], gallery)
    assert list(found) == ["0001.jpg and 1 more", str(folder), "0005.jpg"]
    queries = load(model, device="cpu", test_flip=True).embed([photos[:2], photos, photos[4:]])
    for matches, query in zip(found.values(), queries, strict=True):
        np.testing.assert_allclose([m["similarity"] for m in matches], np.sort(vectors @ query)[::-1], atol=1e-5)
    assert read_embeddings(embed(photos[4], "photo", "--test-flip")).rows()[0] == pytest.approx(queries[2], abs=1e-5)


def test_a_folder_from_the_gallery_searches_as_its_stored_embedding_does(data, embed, search):
    gallery = embed(data, "e")
    direct, stored = (search(query, gallery, "--other-cameras")[FIRST] for query in (data / FIRST, gallery))
    assert [(m["name"], m["hit"]) for m in direct] == [(m["name"], m["hit"]) for m in stored] and len(direct) == 8


def test_the_page_shows_a_photo_once_and_says_when_each_track_was_seen(data, embed, tmp_path, cli):
    for track, folder in enumerate([FIRST, "synthetic007/cam1/t1"]):
        write_track(data / folder, Track("hall.mp4", "id", track, 1, 0.001), [])
    arguments = [data / FIRST / "0002.jpg", embed(data, "e"), "--top", 99, "--report", tmp_path / "page.html"]
    (found,) = json.loads(cli("search", *arguments, "--json"))
    assert [(m["track"], m["first_frame"], m["last_frame"]) for m in found["matches"] if m["video"]] == [(0, 1, 5)]
    page = (tmp_path / "page.html").read_text("utf-8")
    pictures = [Image.open(io.BytesIO(base64.b64decode(text))) for text in re.findall(r'base64,([^"]*)', page)]
    assert [2 * p.width // p.height for p in pictures] == [1, *[5] * 11, 1, 1]
    assert "hall.mp4, track 0, frames 1–5, 16:40–1:23:20" in re.sub("</?span.*?>", "", page) and "<details>" in page


def test_pictures_that_cannot_be_searched_get_the_reason(data, model, embed, tmp_path, cli):
    gallery, photo = embed(data, "e"), data / FIRST / "0001.jpg"
    (tmp_path / "bad.png").write_text("text")
    Image.new("RGB", (40, 30)).save(tmp_path / "scene.gif")
    for arguments, message in [
        ([photo], "galleries come last"),
        ([photo, data], "galleries come last"),
        ([gallery, photo], "galleries come last"),
        ([tmp_path / "absent.jpg", gallery], "does not exist"),
        ([tmp_path / "bad.png", gallery], "cannot read frame"),
        ([photo, gallery, "--checkpoint", model.with_name("v1-apmg.safetensors")], "is not the checkpoint"),
    ]:
        assert message in cli("search", *arguments, status=1)
    assert "cropped to one person" in cli("search", tmp_path / "scene.gif", gallery)
    assert "leaves nothing out" in cli("search", photo, gallery, "--other-cameras")


def test_a_photo_gets_a_threshold_of_its_own_while_the_gallerys_frames_are_there(crowd, tmp_path, caplog):
    data, gallery = crowd
    photo = shutil.copy(next(data.rglob("*.jpg")), tmp_path)
    tracklets, photos = (search_files(query, [gallery], 1).calibration.threshold for query in (gallery, photo))
    assert photos < tracklets and not caplog.text
    data.rename(tmp_path / "moved")
    try:
        assert search_files(photo, [gallery]).calibration.threshold == tracklets and "have moved" in caplog.text
    finally:
        (tmp_path / "moved").rename(data)


def test_evaluate_gives_the_open_set_figures(crowd, model, cli):
    arguments = ["evaluate", model, "--data", crowd[0], "--false-accepts", 0.2]
    figures = json.loads(cli(*arguments, "--json"))["open_set"]
    assert figures["centred"] and figures["false_accepts"] == 0.2 and 0.05 < figures["accepted"] < 0.4
    assert f"{figures['accepted']:.4f}" in cli(*arguments).splitlines()[-1]
