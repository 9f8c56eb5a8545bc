"""Videos and MOT boxes into tracklets."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from apmg_fast.data import read_dataset
from apmg_fast.data.cutting.tracks import Box, read_tracks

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


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", ", ").replace("1, 7", "1.000e+00, 7.0"),
        "\ufeffTracks of the hall\r\n\r\nFrame,ID,bb_left,bb_top,bb_width,bb_height,conf\r\n"
        + CLEAN.replace("\n", "\r\n\r\n"),
    ],
    ids=["clean", "decimal-commas", "spaces", "savetxt", "title-and-header"],
)
def test_track_files_as_people_save_them(tracks, text):
    tracks.write_bytes(text.encode())
    assert read_tracks(tracks) == (
        {0: [Box(7, 10, 20, 10.5, 20)], 1: [Box(7, -5, 40, 10, 20)], 2: [Box(9, 499, 0, 9, 9)]},
        1,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,7,x,1,9,9\n" + CLEAN, "line 1: expected"),
        (CLEAN + "4,7,1,1\n", "line 5: expected"),
        (CLEAN + "0,7,1,1,9,9\n", "--first-frame 0"),
        ("1,-1,1,1,9,9,0.9\n", "run a tracker"),
        (CLEAN + "1,7,1,1,9,9\n", "already has a box in frame 1, on line 1"),
        ("frame,id,x1,y1,x2,y2\n" + CLEAN, "columns must begin"),
        ("id,frame,x,y,w,h\n" + CLEAN, "columns must begin"),
    ],
)
def test_bad_track_files_name_the_cause(tracks, text, message):
    tracks.write_text(text)
    with pytest.raises(ValueError, match=message):
        read_tracks(tracks)


def test_real_videos(real_data, tmp_path, cli):
    for video in ("PETS09-S2L1/vtest.avi", "TUD-Campus/TUD-Campus.mp4"):
        path = real_data / "mot" / video
        cli("data", "import-tracks", path, path.parent / "gt" / "gt.txt", "--out", tmp_path)
    report = json.loads(cli("data", "check", tmp_path, "--json"))
    assert (report["tracklets"], report["frames"]) == (19 + 8, 4476 + 359)
