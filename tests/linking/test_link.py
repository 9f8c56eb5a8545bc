"""`link`, from tracks to its files."""

import csv
import json
import math
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import apmg_fast
from apmg_fast.data import read_dataset
from apmg_fast.data.cutting.importing import import_tracks
from apmg_fast.errors import StoppedError
from apmg_fast.linking.objective import TrackLoss, TrackRun
from tests.harness.jobs import small_flags, torchrun

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"backbone": "test_vit", "height": 64, "width": 32, "layers": 2, "stripes": [4], "pretrained": False}
SMALL |= {"epochs": 4, "identities_per_batch": 10, "padding": 2, "test_frames": 3, "device": "cpu"}


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def linked(figures, tmp_path_factory):
    apmg_fast.link(figures, out=(out := tmp_path_factory.mktemp("linked") / "people"), **SMALL)
    return out


@pytest.fixture
def own(linked):
    """A copy at the same depth, so that the manifest's paths hold."""
    yield shutil.copytree(linked, linked.with_name("copy"))
    shutil.rmtree(linked.with_name("copy"))


def test_its_files_serve_the_other_commands(linked, figures, tmp_path, cli):
    people, summary = rows(linked / "people.csv"), json.loads((linked / "link.json").read_text())
    assert [row["tracklet"] for row in people] == [tracklet.name for tracklet in read_dataset(figures).tracklets]
    assert summary["people"] == len({row["person"] for row in people}) < 30 and summary["pairs"]["f1"] > 0.6
    manifest = read_dataset(linked / "manifest.csv").tracklets
    assert sorted(t.identity for t in manifest) == sorted(row["person"] for row in people)
    cli(
        "train", *small_flags(tmp_path, linked / "manifest.csv", epochs=1), "--no-score-test", "--out", tmp_path / "run"
    )
    photo = next(figures.rglob("*.jpg"))
    found = json.loads(
        cli("search", photo, linked / "embeddings.safetensors", "--json", "--report", tmp_path / "r.html")
    )
    assert photo.parts[-4] in found[0]["matches"][0]["name"]
    page = (linked / "report.html").read_text("utf-8")
    weakest = min((row for row in people if row["confidence"]), key=lambda row: float(row["confidence"]))
    assert page.index('id="person-') == page.index(f'id="person-{weakest["person"]}"') and "guess" in page


def test_its_checkpoint_exports(linked, tmp_path, cli):
    pytest.importorskip("onnxscript")
    assert "model.onnx" in cli("export", linked, "--out", tmp_path / "model.onnx")


def test_names_order_and_labels_change_nothing(linked, figures, tmp_path):
    tracklets = list(read_dataset(figures).tracklets)
    random.Random(0).shuffle(tracklets)
    lines = [f"{t.path(i)},{t.camera},<b>{n}" for n, t in enumerate(tracklets) for i in range(len(t))]
    (tmp_path / "data.csv").write_text("\n".join(["path,camera,tracklet", *lines]))
    assert apmg_fast.link(tmp_path / "data.csv", out=tmp_path / "out", **SMALL)["pairs"] is None
    one, other = (apmg_fast.load(folder).model.state_dict() for folder in (linked, tmp_path / "out"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    before = {row["tracklet"]: row["person"] for row in rows(linked / "people.csv")}
    after = {int(row["tracklet"].rpartition(">")[2]): row["person"] for row in rows(tmp_path / "out" / "people.csv")}
    pairs = {(before[tracklet.name], after[number]) for number, tracklet in enumerate(tracklets)}
    assert len(pairs) == len(set(before.values())) == len(set(after.values()))
    assert "&lt;b&gt;" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_stopped_run_resumes_exactly(linked, figures, tmp_path, monkeypatch, cli):
    def begin(run, begin=TrackRun._begin_epoch):
        begin(run)
        if run.progress.step:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(TrackRun, "_begin_epoch", begin)
        apmg_fast.link(figures, out=tmp_path, **SMALL)
    assert "holds a run of `link`" in cli("train", "--out", tmp_path, "--resume", status=1)
    cli("link", "--out", tmp_path, "--resume")
    for name in ("model.safetensors", "people.csv"):
        assert (tmp_path / name).read_bytes() == (linked / name).read_bytes()


def test_two_ranks_equal_one_process(figures, tmp_path):
    plain = SMALL | {"flip_probability": 0, "padding": 0, "erasing": "none", "epochs": 2}
    (tmp_path / "small.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in plain.items()))
    wanted = apmg_fast.link(figures, out=tmp_path / "one", **plain)
    got = torchrun("link", "--data", figures, "--config", tmp_path / "small.toml", "--out", tmp_path / "two", "--json")
    assert json.loads(got) == wanted
    one, two = ((tmp_path / name / "log.jsonl").read_text().splitlines() for name in ("one", "two"))
    assert list(map(json.loads, two)) == [pytest.approx(json.loads(line), rel=1e-3) for line in one]


def test_a_threshold_regroups_without_training_and_spares_edits(own, cli):
    stamps = [(own / name).stat().st_mtime_ns for name in ("model.safetensors", "embeddings.safetensors")]
    assert "30 tracklets make 30 people" in cli("link", "--out", own, "--threshold", 1)
    assert stamps == [(own / name).stat().st_mtime_ns for name in ("model.safetensors", "embeddings.safetensors")]
    (own / "manifest.csv").write_text(edited := (own / "manifest.csv").read_text().replace(",2,", ",1,"))
    assert "manifest.csv has been edited" in cli("link", "--out", own, "--threshold", 0.5, status=1)
    assert (own / "manifest.csv").read_text() == edited


@pytest.mark.parametrize("name", ["v2-apmg", "v1-mitwa"])
def test_a_checkpoint_links_without_learning(figures, tmp_path, cli, name):
    source = STORED / f"{name}.safetensors"
    assert "F1" in cli("link", "--data", figures / "test", "--from", source, "--epochs", 0, "--out", tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == source.read_bytes()


def test_it_learns_on_from_its_own_checkpoint(linked, figures, tmp_path):
    apmg_fast.link(figures, out=tmp_path, from_checkpoint=linked, epochs=1, device="cpu")
    before, after = (apmg_fast.load(folder).model.blocks[0].mlp.fc1.weight for folder in (linked, tmp_path))
    assert 0 < (before - after).abs().max() < 1e-3


def test_a_videos_boxes_come_back_under_person_numbers(linked, figures, tmp_path):
    """Ten people stand in a row twice, with new track numbers. The second time, the first stands there twice."""
    people, lines = sorted(figures.glob("*/*/cam1/t1")), []
    (video := tmp_path / "hall").mkdir()
    for time in range(4):
        frame = Image.new("RGB", (64 * 11, 128))
        for place, person in enumerate(people + people[:1] * (time // 2)):
            frame.paste(Image.open(person / f"{time + 1 + place // 10:04d}.jpg"), (64 * place, 0))
            lines.append(f"{time},{100 * (time // 2) + place},{64 * place + 1},1,64,128,0.9")
        frame.save(video / f"{time}.png")
    (tmp_path / "hall.txt").write_text("\n".join(lines))
    import_tracks(video, tmp_path / "hall.txt", tmp_path / "tracks", first_frame=0)
    apmg_fast.link(tmp_path / "tracks", out=tmp_path / "out", from_checkpoint=linked, epochs=0, device="cpu")
    person = {int(row["track"]): row["person"] for row in rows(tmp_path / "out" / "people.csv")}
    assert person[100] != person[110] and sum(person[track] == person[100 + track] for track in range(10)) >= 7
    wanted = [
        [int(time) + 1, int(person[int(track)]), *map(float, box), -1, -1, -1]
        for time, track, *box in csv.reader(lines)
    ]
    got = [list(map(float, row)) for row in csv.reader((tmp_path / "out" / "mot" / "hall.txt").read_text().split())]
    assert got == sorted(wanted)


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        ("test", {}, "12 distinct tracklets.*--epochs 0"),
        ("test/synthetic006", {"epochs": 0}, "3 distinct tracklets.*search"),
        ("", {"threshold": math.nan}, "from 0 to 1"),
        ("", {"validation": 0.2}, "no setting 'validation'"),
    ],
)
def test_mistakes_are_named_before_the_work(figures, tmp_path, part, settings, message):
    with pytest.raises(ValueError, match=message):
        apmg_fast.link(figures / part, out=tmp_path, **SMALL | settings)
    assert not list(tmp_path.iterdir())


def test_the_loss_pulls_a_group_together_and_pushes_known_strangers_hardest():
    def pull(groups, cameras=(0, 0, 1, 1), apart=()):
        """How the first clip is moved along each tracklet's memory."""
        loss = TrackLoss(torch.tensor(cameras), torch.tensor(apart, dtype=torch.int64).view(-1, 2), 4)
        loss.memory.copy_(torch.eye(4))
        loss.groups.copy_(torch.tensor(groups))
        clip = F.normalize(torch.ones(1, 4)).requires_grad_()
        loss(torch.cat([clip, -clip.detach()]), torch.tensor([0, 1])).backward()
        return -clip.grad[0]

    alone, grouped = pull([0, 1, 2, 3]), pull([0, 1, 0, 3])
    assert alone[0] > 0 > alone[1] and alone[2] == pytest.approx(0, abs=1e-5) and grouped[2] > 0 > grouped[3]
    unknown, known = (pull([0, 1, 2, 3], (0, 0, 0, 0), apart) for apart in ([], [(0, 3)]))
    assert unknown[3] == pytest.approx(unknown[2]) and known[3] < unknown[3] < known[2]
