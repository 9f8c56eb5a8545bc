"""Videos, image sequences and boxes into tracklets."""

import json
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from apmg_fast.data import read_dataset
from apmg_fast.data.cutting.importing import import_tracks
from apmg_fast.data.cutting.tracks import read_tracks
from apmg_fast.data.provenance import provenance
from apmg_fast.data.staging import staged
from tests.harness.jobs import files_limited_to

CLEAN = "1,7,11,21,10.5,20,1,-1,-1,-1\n2,7,-4,41,10,20,1,-1,-1,-1\n2,8,1,1,9,9,0,-1,-1,-1\n3,9,500,1,9,9,0.4,-1,-1,-1\n"


def write_video(path, blue=0):
    """Three frames whose red is 4 x and whose green is 80 t."""
    av = pytest.importorskip("av")
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
        for time in range(3):
            pixels = np.dstack(np.broadcast_arrays(np.arange(64) * 4, np.full((48, 1), 80 * time), blue))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def tracks(tmp_path):
    (tmp_path / "tracks.txt").write_text(CLEAN)
    return tmp_path / "tracks.txt"


def test_boxes_are_cut_from_the_right_place_and_clipped(tmp_path, tracks, cli):
    video, out = write_video(tmp_path / "hall.avi"), tmp_path / "out"
    assert "1 rows marked ignore and 1 boxes outside" in cli(
        "data", "import-tracks", video, tracks, "--out", out, "--camera", "east"
    )
    (tracklet,) = read_dataset(out).test
    first, second = (np.asarray(Image.open(tracklet.path(index))) for index in (0, 1))
    assert (tracklet.camera, first.shape, second.shape) == ("east", (20, 10, 3), (8, 5, 3))
    assert first.mean((0, 1))[:2] == pytest.approx([4 * 14.5, 0], abs=1.5) and second[..., 1].mean() == pytest.approx(
        80, abs=2
    )


def test_a_track_number_is_not_an_identity_across_videos(tmp_path, tracks, cli):
    videos, out = [write_video(tmp_path / str(blue) / "video.avi", blue) for blue in (0, 99)], tmp_path / "out"
    for video in videos:
        cli("data", "import-tracks", video, tracks, "--out", out)
    assert "already holds" in cli("data", "import-tracks", videos[0], tracks, "--out", out, status=1)
    report = json.loads(cli("data", "check", out, "--json"))
    assert (report["identities"], report["cameras"], report["frames"]) == (2, 2, 4)


def test_a_failed_import_adds_nothing(tmp_path, tracks, cli, monkeypatch):
    video, out = write_video(tmp_path / "v.avi"), tmp_path / "out"
    assert "cannot decode" in cli(
        "data", "import-tracks", tracks.with_name("tracks.txt"), tracks, "--out", out, status=1
    )
    assert "slash" in cli("data", "import-tracks", video, tracks, "--out", out, "--camera", "../x", status=1)
    tracks.write_text(CLEAN + "9,7,1,1,9,9\n")
    assert "has 3 frames, but the tracks need 9" in cli("data", "import-tracks", video, tracks, "--out", out, status=1)
    monkeypatch.setitem(sys.modules, "av", None)
    assert '".[video]"' in cli("data", "import-tracks", video, tracks, "--out", out, status=1)
    assert not list(out.iterdir())


RED, PERSON = (220, 30, 30), "{},1,41,21,24,48"


def scene(scale=1, time=0):
    """A red figure of 24 x 48 at (40, 20) on grey, and a corner that tells the frames apart."""
    pixels = np.full((96, 144, 3), 128, np.uint8)
    pixels[20:68, 40:64], pixels[:8, :8] = RED, 10 * time
    return pixels.repeat(scale, 0).repeat(scale, 1)


def encode(path, frames, codec="mpeg4", title=""):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        container.metadata["title"] = title
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, 25, width=width, height=height, bit_rate=8_000_000)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def person(tmp_path):
    (tmp_path / "person.txt").write_text("".join(PERSON.format(frame) + "\n" for frame in range(1, 5)))
    return tmp_path / "person.txt"


def assert_the_person(out, crops=4):
    (tracklet,) = read_dataset(out).test
    assert len(tracklet) == crops
    for index in range(crops):
        pixels = np.asarray(Image.open(tracklet.path(index)))
        assert pixels.shape == (48, 24, 3) and pixels.mean((0, 1)) == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_and_mirrored_as_it_is_displayed(tmp_path, person, turns, mirrored):
    stored = np.rot90(scene()[:, :: -1 if mirrored else 1], turns)  # anticlockwise, so it is shown turned clockwise
    video = encode(tmp_path / "v.mp4", [stored] * 4)
    clockwise, mirror = np.array([[0, 1], [-1, 0]]), np.diag([-1 if mirrored else 1, 1])
    (a, b), (c, d) = 65536 * np.linalg.matrix_power(clockwise, turns) @ mirror
    data = bytearray(video.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    video.write_bytes(data)
    import_tracks(video, person, tmp_path / "out")
    assert_the_person(tmp_path / "out")


def test_a_stream_that_changes_size_is_cut_at_its_first(tmp_path, person):
    parts = [encode(tmp_path / f"{n}.m2v", [scene(n)] * 3, "mpeg2video").read_bytes() for n in (1, 2)]
    (tmp_path / "v.m2v").write_bytes(b"".join(parts))
    import_tracks(tmp_path / "v.m2v", person, tmp_path / "out")
    assert_the_person(tmp_path / "out")


def test_a_title_in_latin_1_does_not_matter(tmp_path, person):
    video = encode(tmp_path / "v.avi", [scene()] * 4, title="Entree")
    video.write_bytes(video.read_bytes().replace(b"Entree", "Entrée".encode("latin-1")))
    import_tracks(video, person, tmp_path / "out")
    assert b"Entr\xe9e" in video.read_bytes()
    assert_the_person(tmp_path / "out")


def write_sequence(root, names, folder="img1"):
    (root / folder).mkdir(parents=True)
    (root / "seqinfo.ini").write_text(f"\ufeff[Sequence]\r\nimDir = {folder}\r\nframeRate=12.5\r\n", "utf-8")
    for time, name in enumerate(names):
        Image.fromarray(scene(time=time)).save(root / folder / name)
    return root


@pytest.mark.parametrize(
    ("folder", "pattern", "first", "given"),
    [
        ("img1", "{:06d}.png", 1, ""),
        ("img1", "{:06d}.png", 1, "img1"),
        ("frames", "cam2_frame{}.png", 0, "seqinfo.ini"),
        ("frames", "{}.png", 1_700_000_000, "frames"),
    ],
)
def test_image_sequences(tmp_path, person, cli, folder, pattern, first, given):
    root = write_sequence(tmp_path / "seq", [pattern.format(first + n) for n in range(4)], folder)
    cli("data", "import-tracks", root / given, person, "--out", tmp_path / "out")
    assert_the_person(tmp_path / "out")
    assert provenance(read_dataset(tmp_path / "out").test[0])["fps"] == 12.5


@pytest.mark.parametrize("absent", [1, 3])
def test_a_missing_image_never_shifts_the_others(tmp_path, person, cli, absent):
    root = write_sequence(tmp_path / "seq", [f"{n}.png" for n in range(1, 8) if n != absent])
    assert f"no image for frame {absent}" in cli(
        "data", "import-tracks", root, person, "--out", tmp_path / "o", status=1
    )


def test_boxes_stay_beside_the_crops_and_one_persons_tracks_share_a_folder(tmp_path, tracks, cli):
    tracks.write_text("2,7340032118441345025,11,21,10.5,20,0.5\n3,7340032118441345025,9,9,9,9,1\n1,8,1,1,9,9,1\n")
    out = tmp_path / "out"
    for blue in (0, 99):
        cli("data", "import-tracks", write_video(tmp_path / f"{blue}.avi", blue), tracks, "--out", out, "--camera", "c")
    for folder in list(out.iterdir()):
        shutil.copytree(folder, out / "anna", dirs_exist_ok=True)
        shutil.rmtree(folder)
    tracklets = read_dataset(out).test
    assert [(t.identity, t.camera) for t in tracklets] == [("anna", "c")] * 4
    found = {tuple(map(provenance(t).get, ("video", "track", "first_frame", "last_frame"))): t for t in tracklets}
    assert set(found) == {(v, *rest) for v in ("0.avi", "99.avi") for rest in [(8, 1, 1), (7340032118441345025, 2, 3)]}
    boxes = read_tracks(Path(found["0.avi", 7340032118441345025, 2, 3].folder, "boxes.csv")).boxes
    assert [box[1:] for row in boxes.values() for box in row] == [
        box[1:] for n in (1, 2) for box in read_tracks(tracks).boxes[n]
    ]


def test_the_same_footage_is_refused_under_any_name(tmp_path, tracks, cli):
    video, out = write_video(tmp_path / "v.avi"), tmp_path / "out"
    cli("data", "import-tracks", video, tracks, "--out", out)
    next(out.iterdir()).rename(out / "anna")
    for copy in (shutil.copy(video, tmp_path / "copy.avi"), write_video(tmp_path / "other-container.mov")):
        assert "already holds" in cli("data", "import-tracks", copy, tracks, "--out", out, "--camera", "x", status=1)
    assert [path.name for path in out.iterdir()] == ["anna"]


# Sends itself a signal at the second call of a function.
SIGNALLED = """
import os, pathlib, sys
from apmg_fast.cli.main import main
number, name, calls = int(sys.argv.pop(1)), sys.argv.pop(1), []
original = getattr(pathlib.Path, name)
def call(*arguments):
    calls.append(original(*arguments))
    if len(calls) == 2:
        os.kill(os.getpid(), number)
setattr(pathlib.Path, name, call)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("number", "during", "kept"),
    [(signal.SIGTERM, "write_bytes", 0), (signal.SIGKILL, "write_bytes", 0), (signal.SIGKILL, "rename", 2)],
)
def test_a_killed_import_leaves_all_its_tracks_or_none(tmp_path, tracks, cli, number, during, kept):
    tracks.write_text(CLEAN + "3,5,1,1,9,9,1\n")
    arguments = ["data", "import-tracks", write_video(tmp_path / "v.avi"), tracks, "--out", out := tmp_path / "out"]
    status = subprocess.run([sys.executable, "-c", SIGNALLED, str(int(number)), during, *arguments]).returncode
    assert (status, any(out.glob(".*"))) == ((143, False) if number == signal.SIGTERM else (-9, True))
    cli("data", "import-tracks", write_video(tmp_path / "next.avi", 99), tracks, "--out", out)
    assert not any(out.glob(".*")) and len(read_dataset(out).test) == kept + 2


def test_an_import_leaves_a_running_one_alone(tmp_path, tracks, cli):
    with staged(out := tmp_path / "out", "running") as staging:
        (staging / "theirs").mkdir()
        cli("data", "import-tracks", write_video(tmp_path / "v.avi"), tracks, "--out", out)
    assert (out / "theirs").is_dir() and len(list(out.iterdir())) == 2


def test_a_crop_that_the_disk_cuts_short_fails_the_import(tmp_path, tracks, cli):
    video, out = write_video(tmp_path / "v.avi"), tmp_path / "out"
    with files_limited_to(500):
        assert "cannot write" in cli("data", "import-tracks", video, tracks, "--out", out, status=1)
    assert not list(out.iterdir())


def test_real_videos(real_data, tmp_path, cli):
    for video in ("PETS09-S2L1/vtest.avi", "TUD-Campus/TUD-Campus.mp4"):
        path = real_data / "mot" / video
        cli("data", "import-tracks", path, path.parent / "gt" / "gt.txt", "--out", tmp_path)
    report = json.loads(cli("data", "check", tmp_path, "--json"))
    assert (report["tracklets"], report["frames"]) == (19 + 8, 4476 + 359)
