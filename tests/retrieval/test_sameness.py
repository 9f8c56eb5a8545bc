"""Tracklets, people and cameras are known by their frames, not by their names."""

import hashlib
import json
import os
import shutil

import pytest
from PIL import Image
from safetensors.numpy import save_file

from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.content import read_content, read_contents
from apmg_fast.data.tables import to_csv
from apmg_fast.retrieval.embeddings import read_embeddings

FIRST = "synthetic006/cam1/t1"


def as_version_1(path):
    file = read_embeddings(path)
    origin = vars(file.origin) | {"data": file.sources[0].data, "split": 0}
    labels = {"names": file.names, "identities": file.identities, "cameras": file.cameras}
    header = {"kind": "embeddings", "format_version": 1, "written_by": "0.1.0", "origin": origin, **labels}
    save_file({"embeddings": file.rows()}, path, {"apmg_fast": json.dumps(header)})
    return path


@pytest.fixture(params=[1, 2], ids="version-{}".format)
def either(request, embed):
    """`embed`, in each format."""
    return embed if request.param == 2 else lambda *arguments: as_version_1(embed(*arguments))


def test_a_key_is_the_frames_bytes_and_costs_the_same_however_long(data, tmp_path, monkeypatch):
    tracklet = read_dataset(data).test[0]
    copy = Tracklet("x", "y", "z", str(shutil.copytree(tracklet.folder, tmp_path / "copy")), tracklet.frames)
    assert read_content(copy).key == read_content(tracklet).key
    shutil.copy(copy.path(0), copy.path(3))
    assert read_content(copy).key != read_content(tracklet).key
    read = []
    monkeypatch.setattr(Tracklet, "path", lambda self, index: read.append(index) or "absent")
    read_content(Tracklet("long", None, None, "", ["x"] * 920))
    assert len(read) == 17 and (read[0], read[-1]) == (0, 919)


def test_keys_are_the_same_from_worker_processes(data, monkeypatch):
    monkeypatch.setattr("apmg_fast.data.content.CHUNK", 2)
    monkeypatch.setattr("apmg_fast.data.workers.cores", lambda: 2)
    tracklets = read_dataset(data).test
    assert read_contents(tracklets) == {tracklet: read_content(tracklet) for tracklet in tracklets}


def test_a_refilled_folder_hides_no_match(data, strangers, either, search):
    monday = either(data, "monday")
    shutil.copytree(strangers / "test", data, dirs_exist_ok=True)
    assert [len(matches) for matches in search(either(data, "tuesday"), monday).values()] == [12] * 12


def test_names_in_a_refilled_folder_are_other_peoples_even_if_a_tracklet_stays(data, strangers, embed, search):
    monday, kept = embed(data, "monday"), shutil.ignore_patterns("synthetic009")
    shutil.copytree(strangers / "test", data, dirs_exist_ok=True, ignore=kept)
    assert {match["hit"] for match in search(embed(data, "tuesday"), monday)[FIRST]} == {None}


def test_a_tracklet_never_matches_itself_however_it_was_read(figures, data, embed, search):
    rows = [(t.path(n), t.identity, t.camera) for t in read_dataset(data).test for n in range(len(t))]
    (data / "list.csv").write_text(to_csv([("path", "identity", "camera"), *rows]))
    whole = embed(figures, "whole")
    for queries in (embed(data, "folder"), embed(data / "list.csv", "manifest")):
        for matches in search(queries, whole).values():
            assert len(matches) == 29 and [match["hit"] for match in matches].count(True) == 2


def test_files_of_version_1_never_offer_the_query_itself(figures, data, embed, search):
    old = as_version_1(embed(figures, "whole"))
    for queries in (old, embed(data, "folder")):
        assert {len(matches) for matches in search(queries, old).values()} == {29}
    assert [match["hit"] for match in search(old)[f"test/{FIRST}"]].count(True) == 2


def test_names_count_only_within_a_data_set(data, strangers, either, search, cli):
    here, there = either(data, "here"), either(strangers / "test", "there")
    for matches in search(here, there, "--other-cameras").values():
        assert len(matches) == 12 and {match["hit"] for match in matches} == {None}
    assert "different data sets" in cli("search", here, there)
    matches = search(here, here, there, "--other-cameras")[FIRST]
    assert sorted((str(m["hit"]), m["gallery"]) for m in matches) == (
        [("False", str(here))] * 6 + [("None", str(there))] * 12 + [("True", str(here))] * 2
    )


@pytest.mark.parametrize("whole", [True, False])
def test_parts_of_one_data_set_share_names_though_they_share_no_frames(data, tmp_path, embed, search, whole):
    for tracklet in read_dataset(data).test:
        os.renames(
            tracklet.folder, tmp_path / "split" / ("query" if tracklet.camera == "cam1" else "gallery") / tracklet.name
        )
    queries = embed(tmp_path / "split", "q", "--part", "query") if whole else embed(tmp_path / "split" / "query", "q")
    gallery = embed((tmp_path / "split").rename(tmp_path / "moved") / "gallery", "g")
    assert [[m["hit"] for m in matches].count(True) for matches in search(queries, gallery).values()] == [2] * 4


@pytest.mark.parametrize("exclude", ["self", "same_camera"])
def test_a_copy_of_the_query_is_no_hit_in_a_score(data, model, cli, exclude):
    for person in data.iterdir():
        for camera in ("cam2", "cam3"):
            shutil.rmtree(person / camera)
        shutil.copytree(person / "cam1", person / "copy")
    assert "another tracklet" in cli("evaluate", model, "--data", data, "--exclude", exclude, status=1)
    os.renames(data / "synthetic009" / "copy", data / "synthetic006" / "other")
    scores = json.loads(cli("evaluate", model, "--data", data, "--exclude", exclude, "--json"))
    assert (scores["scored"], scores["skipped"]) == (3, 5)


def test_a_report_refuses_replaced_frames(data, strangers, either, tmp_path, cli):
    file, page = either(data, "e"), tmp_path / "page.html"
    cli("search", file, "--report", page, "--report-queries", 1)
    before = page.read_bytes()
    shutil.copytree(strangers / "test" / FIRST, data / FIRST, dirs_exist_ok=True)
    assert f"{FIRST} has changed" in cli("search", file, "--report", page, "--overwrite", status=1)
    assert page.read_bytes() == before


def test_a_report_refuses_one_replaced_frame_of_a_long_tracklet_and_follows_a_renamed_one(data, embed, tmp_path, cli):
    for number in range(6, 101):
        shutil.copy(data / FIRST / "0001.jpg", data / FIRST / f"{number:04d}.jpg")
    arguments = ["search", embed(data, "e"), "--report", tmp_path / "page.html", "--report-queries", 1, "--overwrite"]
    (data / "synthetic006").rename(data / "anna")
    cli(*arguments)
    shutil.copy(data / "anna/cam2/t1/0001.jpg", data / "anna/cam1/t1/0017.jpg")  # in the clip, but not in the key
    assert FIRST in cli(*arguments, status=1)


def test_trained_people_are_known_after_deletions_and_renaming(figures, model, tmp_path, cli):
    data = shutil.copytree(figures / "train", tmp_path / "data", ignore=shutil.ignore_patterns("synthetic000", "0001*"))
    (data / "synthetic001").rename(data / "anna")
    assert "trained on every identity" in cli("evaluate", model, "--data", data, status=1)
    shutil.copytree(figures / "test", data, dirs_exist_ok=True)
    for person in data.iterdir():
        (person / "cam1").rename(person / "hall")
    scores = json.loads(cli("evaluate", model, "--data", data, "--json"))
    assert (scores["scored"], scores["known_cameras"]) == (12, ["cam2", "cam3", "hall"])
    assert scores["mAP"] == json.loads(cli("evaluate", model, "--data", figures, "--json"))["mAP"]
    os.renames(data, tmp_path / "split" / "test")
    assert "frames of 15 test tracklets" in cli("evaluate", model, "--data", tmp_path / "split", status=1)


def test_data_check_reports_any_frame_in_both_splits_but_a_blank_one(figures, tmp_path, cli):
    data = shutil.copytree(figures, tmp_path / "data")
    for folder in ("train/synthetic000/cam1/t1", f"test/{FIRST}"):
        Image.new("RGB", (64, 128)).save(data / folder / "0009.jpg")
    cli("data", "check", data)
    shutil.copy(data / "train/synthetic002/cam1/t1/0003.jpg", data / "test/synthetic007/cam2/t1/0008.jpg")
    assert json.loads(cli("data", "check", data, "--json", status=1))["leaks"] == [
        "test tracklet test/synthetic007/cam2/t1 has the same frames as training tracklet train/synthetic002/cam1/t1"
    ]


def test_a_checkpoint_confirms_no_name(trained):
    stored, name = (trained / "model.safetensors").read_bytes(), b"synthetic000"
    assert name not in stored and hashlib.sha256(name).hexdigest()[:16].encode() not in stored
    assert b'people\\": []' in stored


def test_names_that_are_not_text_reach_the_terminal_and_the_page_as_text(data, embed, tmp_path, cli):
    (data / "synthetic006").rename(data / os.fsdecode(b"\x1b[2J\xe9"))
    file = embed(data.rename(tmp_path / os.fsdecode(b"caf\xe9")), os.fsdecode(b"\xe9"))
    shown = [cli("search", file, "--format", kind) for kind in ("table", "csv")]
    cli("search", file, "--report", tmp_path / "page.html", "--report-queries", 1)
    for text in [*shown, (tmp_path / "page.html").read_text("utf-8")]:
        assert r"\x1b[2J\xe9/cam1/t1" in text and "\x1b" not in text
