"""The four benchmarks' layouts: small made-up ones, and ones built from the real metadata."""

import json
import lzma
import os
import shutil

import numpy as np
import pytest
from scipy.io import savemat

from apmg_fast.data import read_dataset
from apmg_fast.data.records import identities
from tests.harness.jobs import small_flags

PEOPLE = 8


def link_all(links):
    for target, source in links:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.link(source, target)


def mars(root, frame):
    (root / "info").mkdir(parents=True)
    for split, people in [("train", range(1, 5)), ("test", range(-1, 4))]:
        names, rows = [], []
        for person in people:
            label = person + 12 * (split == "test" and person > 0)
            for camera in (1, 2):
                rows.append([len(names) + 1, len(names) + 3, label, camera])
                new = [f"{str(label).rjust(4, '0')}C{camera}T0001F{n:03d}.jpg" for n in (1, 2, 3)]
                link_all((root / f"bbox_{split}" / name[:4] / name, frame(label % PEOPLE, camera)) for name in new)
                names += new
        (root / "info" / f"{split}_name.txt").write_bytes("\r\n".join(names).encode())
        savemat(root / "info" / f"tracks_{split}_info.mat", {f"track_{split}_info": rows})
    savemat(root / "info" / "query_IDX.mat", {"query_IDX": [[5, 7, 10]]})


def ilids(root, frame):
    sequences = root / "i-LIDS-VID" / "sequences"
    link_all(
        (sequences / f"cam{c}" / f"person{2 * p + 1:03d}" / "1.png", frame(p, c)) for p in range(PEOPLE) for c in (1, 2)
    )
    (root / "train-test people splits").mkdir()
    rows = [np.random.default_rng(seed).permutation(PEOPLE) + 1 for seed in range(10)]
    savemat(root / "train-test people splits" / "train_test_splits_ilidsvid.mat", {"ls_set": rows})


def prid(root, frame):
    # Person 9 has too few frames, and person 201 is two different people.
    for person, length in [*((p, 27) for p in range(1, PEOPLE + 1)), (9, 26), (201, 30)]:
        for camera, name in enumerate(("cam_a", "cam_b"), 1):
            folder = root / "prid_2011" / "multi_shot" / name / f"person_{person:04d}"
            link_all((folder / f"{n:04d}.png", frame(person % PEOPLE, camera)) for n in range(length))


def duke(root, frame):
    splits = [("train", range(4), (1, 2)), ("query", range(4, 8), (1,)), ("gallery", range(4, 8), (1, 2))]
    for split, people, cameras in splits:
        for person in people:
            for camera in cameras:
                gap = "_" if person % 2 else ""
                names = [gap.join([f"{person:04d}", f"C{camera}", f"F{n:04d}", f"X{9 - n}.jpg"]) for n in (1, 2)]
                folder = root / "DukeMTMC-VideoReID" / split / f"{person:04d}" / f"{camera:04d}"
                link_all((folder / name, frame(person, camera)) for name in names)


@pytest.fixture
def frame(figures):
    people = sorted(figures.glob("*/*"))
    return lambda person, camera: people[person] / f"cam{camera}" / "t1" / "0001.jpg"


@pytest.mark.parametrize(
    ("build", "folder", "layout", "protocol", "scored"),
    [
        (mars, "MARS", "mars", "with-queries", 3),
        (ilids, "iLIDS-VID", "ilids-vid", "cross-camera", 4),
        (prid, "prid2011", "prid2011", "cross-camera", 4),
        (duke, "dukemtmc-vidreid", "dukemtmc-videoreid", "cross-camera", 4),
    ],
)
def test_train_and_evaluate(tmp_path, frame, cli, build, folder, layout, protocol, scored):
    root, run = tmp_path / "data" / folder, tmp_path / "run"
    build(root, frame)
    files = set(root.rglob("*"))
    split = ["--split", 3] if build in (ilids, prid) else []
    cli("train", *small_flags(tmp_path, root), "--out", run, *split)
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["layout"], metrics["protocol"], metrics["scored"]) == (layout, protocol, scored)
    assert json.loads(cli("evaluate", run, "--data", root.parent, "--device", "cpu", "--json")) == metrics
    assert "published" in cli("data", "check", root) and set(root.rglob("*")) == files
    if split:
        assert "was trained on people in this split" in cli("evaluate", run, "--data", root, "--split", 4, status=1)


def test_ten_splits_in_one_resumable_command(tmp_path, frame, cli):
    ilids(tmp_path / "data", frame)
    flags = [
        "train",
        *small_flags(tmp_path, tmp_path / "data", epochs=1),
        "--all-splits",
        "--out",
        out := tmp_path / "out",
    ]
    table = cli(*flags)
    summary, stamp = (
        json.loads((out / "metrics.json").read_text()),
        (out / "split-0/model.safetensors").stat().st_mtime_ns,
    )
    scores = [json.loads((out / f"split-{n}" / "metrics.json").read_text())["mAP"] for n in range(10)]
    assert (summary["mAP"], summary["spread"]["mAP"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    shutil.rmtree(out / "split-9")
    assert "--resume" in cli(*flags, status=1)
    assert cli(*flags, "--resume") == table and (out / "split-0/model.safetensors").stat().st_mtime_ns == stamp


def test_prids_splits_are_found_in_the_folder_that_they_come_in(tmp_path, frame):
    prid(tmp_path, frame)
    (folder := tmp_path / "train-test people splits").mkdir()
    savemat(folder / "train_test_splits_prid.mat", {"ls_set": [[8, 2, 4, 6, 1, 3, 5, 7]] * 10})
    for root in (tmp_path, tmp_path / "prid_2011"):
        assert identities(read_dataset(root, 3).test) == [f"person_000{n}" for n in (2, 4, 6, 8)]


def test_a_folder_of_several_benchmarks(tmp_path, frame):
    mars(tmp_path / "mars", frame)
    prid(tmp_path / "prid2011", frame)
    with pytest.raises(ValueError, match="several data sets"):
        read_dataset(tmp_path)


@pytest.fixture(scope="module")
def real_mars(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("mars")
    (root / "info").mkdir()
    for path in (real_data / "mars" / "info").iterdir():
        data = lzma.decompress(path.read_bytes()).replace(b"\n", b"\r\n") if path.suffix == ".xz" else path.read_bytes()
        (root / "info" / path.name.removesuffix(".xz")).write_bytes(data)
    return root


def test_real_mars_counts(real_mars, cli):
    report = json.loads(cli("data", "check", real_mars, "--counts-only", "--json"))
    assert {name: report[name] for name in report["published"]} == report["published"]
    assert [split["tracklets"] for split in report["splits"].values()] == [8298, 1980, 12180]


def test_real_mars_protocols(real_mars, real_data, cli):
    scores = json.loads(
        cli("score", "--data", real_mars, "--features", real_data / "mars/simulated_features.npy", "--json")
    )
    wanted = {
        "with-queries": [0.914763, 0.960101, 0.984343, 0.994444, 1980, 0],
        "official": [0.909564, 0.960101, 0.984343, 0.994444, 1980, 0],
        "without-queries": [0.914655, 0.953804, 0.978804, 0.992935, 1840, 140],
    }
    for name, values in wanted.items():
        got = [scores["protocols"][name][key] for key in ("mAP", "rank1", "rank5", "rank20", "scored", "skipped")]
        assert got == pytest.approx(values, abs=1e-6)
    assert scores["protocol"] == "with-queries" and scores["mAP"] == scores["protocols"]["with-queries"]["mAP"]


def empty_frames(listing, root):
    for line in lzma.decompress(listing.read_bytes()).decode().split():
        (root / line).parent.mkdir(parents=True, exist_ok=True)
        (root / line).touch()


def test_real_ilids(real_data, tmp_path):
    root = tmp_path / "ilids-vid"
    empty_frames(real_data / "ilids-vid/frame_list.txt.xz", root / "i-LIDS-VID/i-LIDS-VID/sequences")
    (root / "train-test people splits").mkdir()
    shutil.copy(real_data / "ilids-vid/train_test_splits_ilidsvid.mat", root / "train-test people splits")
    dataset = read_dataset(root)
    people = identities(dataset.tracklets)
    assert (len(people), len(dataset.train), len(dataset.queries), sum(map(len, dataset.tracklets))) == (
        300,
        300,
        150,
        42459,
    )
    assert people[123 - 1] in identities(dataset.test) and {t.camera for t in dataset.part("query")} == {"cam1"}


def test_real_prid_with_each_split_file_and_with_none(real_data, tmp_path):
    empty_frames(real_data / "prid2011/frame_list.txt.xz", tmp_path / "prid_2011/multi_shot")
    derived = read_dataset(tmp_path, 9)
    assert "no split file" in derived.notes[0] and (len(derived.train), len(derived.queries)) == (178, 89)
    wanted = json.loads((real_data / "prid2011/splits_prid2011.json").read_text())[9]
    for name in ("splits_prid.mat", "splits_prid2011.json"):
        shutil.copy(real_data / "prid2011" / name, tmp_path)
        dataset = read_dataset(tmp_path, 9)
        assert name in dataset.notes[0] and identities(dataset.test) == sorted(wanted["test"])
        assert identities(dataset.tracklets) == identities(derived.tracklets)
