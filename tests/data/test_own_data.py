"""Folder trees, manifests and frames as people really have them."""

import json
import os
import random
import subprocess
import sys
import unicodedata
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from apmg_fast.data import read_dataset
from apmg_fast.data.images import FrameError, read_frame


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 8)).save(root / path, "JPEG")


def summary(dataset):
    return [
        [(t.name, t.identity, t.camera, [t.path(i) for i in range(len(t))]) for t in dataset.part(p)]
        for p in ("train", "test")
    ]


def test_order_is_numeric_whatever_the_listing(tmp_path, monkeypatch):
    touch(tmp_path, *(f"{person}/c/t/{frame}.jpg" for person in (1, 2, 10) for frame in (1, 2, 10)))
    wanted, scandir = summary(read_dataset(tmp_path)), os.scandir

    @contextmanager
    def shuffled(path):
        entries = list(scandir(path))
        yield random.Random(1).sample(entries, len(entries))

    monkeypatch.setattr(os, "scandir", shuffled)
    dataset = read_dataset(tmp_path)
    assert summary(dataset) == wanted
    assert [t.identity for t in dataset.test] == ["1", "2", "10"] and dataset.test[0].frames == [
        "1.jpg",
        "2.jpg",
        "10.jpg",
    ]


def test_data_check_lists_every_bad_frame(tmp_path, cli):
    touch(tmp_path, *(f"a/c/t/{n}.jpg" for n in range(4)))
    (tmp_path / "a/c/t/1.jpg").write_bytes(b"")
    Image.effect_noise((64, 128), 50).save(cut := tmp_path / "a/c/t/2.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    (tmp_path / "list.csv").write_text("path\n" + "".join(f"a/c/t/{n}.jpg\n" for n in range(5)))
    report = json.loads(cli("data", "check", tmp_path / "list.csv", "--json", status=1))
    assert (report["tracklets"], report["frames"], len(report["problems"])) == (1, 5, 3)
    for problem, text in zip(
        report["problems"], ["1.jpg", "2.jpg: image file is truncated", "4.jpg: the file is missing"], strict=True
    ):
        assert text in problem


def test_clutter_is_ignored(tmp_path):
    touch(tmp_path, "Train/a/c/t/1.JPG", "Train/a/c/t/._1.jpg", "Train/a/c/t/Thumbs.db", "Train/a/.DS_Store")
    touch(tmp_path, "__MACOSX/Train/a/c/t/1.jpg", "preview.png")
    assert [t.frames for t in read_dataset(tmp_path).train] == [["1.JPG"]]


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16", "CMYK"])
def test_image_modes(tmp_path, mode):
    grey = np.tile(np.array([0, 51, 204, 255], np.uint8), (8, 1))
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(path := tmp_path / ("x.tiff" if mode == "CMYK" else "x.png"))
    assert np.array_equal(read_frame(path, 8, 4), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    "pixels", [np.float32([[0, 0.8]]), np.float32([[0, 204]]), np.int32([[0, 204]]), np.uint16([[0, 204]])]
)
def test_an_image_with_no_known_white_is_listed_and_not_read_as_black(tmp_path, cli, pixels):
    Image.fromarray(pixels).save(tmp_path / "x.tiff")
    (problem,) = json.loads(cli("data", "check", tmp_path, "--json", status=1))["problems"]
    assert "x.tiff" in problem and "save it in 8" in problem


def test_a_16_bit_pgm_is_read(tmp_path):
    (tmp_path / "x.pgm").write_bytes(b"P5 2 1 4095 " + np.array([0, 4095], ">u2").tobytes())
    assert read_frame(tmp_path / "x.pgm", 1, 2)[0, :, 0].tolist() == [0, 255]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "x.png", exif=exif)
    assert read_frame(tmp_path / "x.png", 2, 1)[:, 0, 0].tolist() == [0, 255]


def test_an_oversized_image_is_refused(tmp_path):
    Image.new("1", (8000, 7000)).save(tmp_path / "x.png")
    with pytest.raises(FrameError, match="limit of 50,000,000 pixels"):
        read_frame(tmp_path / "x.png", 8, 4)


def test_identities_are_text(tmp_path):
    names = ["7", "007", "122", "bob", "José"]
    touch(tmp_path, *(f"{name}/c/t/1.jpg" for name in names), unicodedata.normalize("NFD", "José/d/t/1.jpg"))
    (tmp_path / "m.csv").write_text("path,identity\n" + "".join(f"{n}/c/t/1.jpg,{n}\n" for n in names), "utf-8")
    for path in (tmp_path, tmp_path / "m.csv"):
        assert {t.identity for t in read_dataset(path).test} == set(names)


def test_names_are_shown_as_text(tmp_path, cli):
    touch(tmp_path, "\x1b[2Jx/c/t/1.jpg", os.fsdecode(b"Jos\xe9/c/t/1.jpg"))
    (tmp_path / "\x1b[2Jx/c/t/2\x9b\u202e.jpg").touch()
    listed, checked = cli("data", "list", tmp_path), cli("data", "check", tmp_path, status=1)
    assert r'"\x1b[2Jx/c/t"' in listed and r'"Jos\xe9"' in listed and r"\x1b[2Jx/c/t/2\x9b\u202e.jpg" in checked
    assert r"\x1b]0;\xff" in cli("data", "list", tmp_path / os.fsdecode(b"\x1b]0;\xff"), status=1)


def test_the_checks_workers_end_with_it(tmp_path):
    touch(tmp_path, *(f"{n}/c/t/1.jpg" for n in range(8)))
    code = """
import os, signal, sys, time
from apmg_fast.data import check, read_dataset, workers
def slow(paths):
    os.kill(parent, signal.SIGKILL)
    time.sleep(60)
parent, check.unreadable, workers.cores = os.getpid(), slow, lambda: 2
check.check_dataset(read_dataset(sys.argv[1]))
"""
    # The workers share the pipe, so it closes only when the last of them has ended.
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, timeout=30).returncode == -9


def test_unlabelled_trees(tmp_path):
    touch(tmp_path, "day1/track1/1.jpg", "day1/track2/1.jpg")
    assert [(t.name, t.identity) for t in read_dataset(tmp_path).test] == [("day1/track1", None), ("day1/track2", None)]
    assert len(read_dataset(tmp_path / "day1" / "track1").test) == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("val/a/c/t/1.jpg", "not one of the splits"),
        ("train/z/c/1.jpg", "not at the depth"),
        ("query/a/c/t/1.jpg", "both a test"),
    ],
)
def test_ambiguous_trees(tmp_path, extra, message):
    touch(tmp_path, "train/a/c/t/1.jpg", "test/b/c/t/1.jpg", extra)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path)


CLEAN = """path,identity,camera,tracklet,frame,split
f/b.jpg,007,c1,t1,1,train
f/a.jpg,007,c1,t1,2,train
g/a.jpg,José,c2,t1,10,test
"""
ROWS = CLEAN.splitlines()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(ROWS[0], ROWS[0].upper()).replace("train", "Train"),
        "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
        "Frames; exported on Monday\nsep=,\n" + CLEAN,
        CLEAN.replace("/", "\\").replace(",10,", ",1.0E+01,"),
        "".join(f'"note, {n}",{row},\n' for n, row in enumerate(ROWS)),
        "\n".join([ROWS[0], ROWS[3], ROWS[0], ROWS[2].replace(",2,", ",2.0,"), ROWS[1]]),
    ],
    ids=["semicolons", "tabs", "spaces", "bom", "case", "blanks", "title", "windows", "extra-columns", "joined"],
)
def test_manifests_as_people_save_them(tmp_path, text):
    (tmp_path / "manifest.csv").write_bytes(text.encode())
    assert summary(read_dataset(tmp_path)) == [
        [("train/007/c1/t1", "007", "c1", [f"{tmp_path}/f/b.jpg", f"{tmp_path}/f/a.jpg"])],
        [("test/José/c2/t1", "José", "c2", [f"{tmp_path}/g/a.jpg"])],
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("path", "file").encode(), "column named path"),
        (CLEAN.replace("camera", "camera_id").encode(), "'camera_id' but none named 'camera'"),
        (CLEAN.replace("test", "val").encode(), "line 4: split must be"),
        (CLEAN.replace(",2,", ",1,").encode(), "lines 2 and 3.*twice"),
        (CLEAN.replace(",10,", ",1.000,").encode(), "line 4: frame must be a whole number"),
        (CLEAN.replace("José", "Smith, J").encode(), "line 4: more cells"),
        (CLEAN.replace("g/", "D:\\g\\").encode(), "Windows drive"),
        (ROWS[0].encode(), "no frames"),
    ],
)
def test_bad_manifests_name_the_cause(tmp_path, data, message):
    (tmp_path / "m.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path / "m.csv")


def test_wards_tree_and_manifest_agree(real_data):
    tree = read_dataset(real_data / "ward")
    assert summary(tree) == summary(read_dataset(real_data / "ward" / "manifest.csv"))
    assert sum(map(len, tree.tracklets)) == 3449
