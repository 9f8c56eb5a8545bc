"""Market-1501's layout, made up from synthetic figures."""

import json
import shutil

import numpy as np
import pytest

from apmg_fast.data import read_dataset
from apmg_fast.metrics.protocols import score_distances
from tests.harness.jobs import small_flags


@pytest.fixture
def market(figures, tmp_path):
    """4 training and 4 test people with 2 images in each of 2 cameras. Each query is a copy of a gallery image."""
    root, people = tmp_path / "data" / "Market-1501-v15.09.15", sorted(figures.glob("*/*"))
    labels = [*(f"{number:04d}" for number in range(1, 9)), "0000", "-1"]
    for folder in ("bounding_box_train", "bounding_box_test", "query"):
        (root / folder).mkdir(parents=True)
        (root / folder / "Thumbs.db").touch()
    for index, (person, label) in enumerate(zip(people, labels, strict=True)):
        folder = root / ("bounding_box_train" if index < 4 else "bounding_box_test")
        for camera in (1, 2):
            for frame, ending in [(1, ".jpg"), (2, ".jpg.jpg")]:
                source = person / f"cam{camera}" / "t1" / f"000{frame}.jpg"
                shutil.copy(source, folder / f"{label}_c{camera}s1_00000{frame}_01{ending}")
        if 4 <= index < 8:
            shutil.copy(folder / f"{label}_c1s1_000001_01.jpg", root / "query" / f"{label}_c1s1_000001_00.jpg")
    return root


def test_a_querys_copy_and_junk_do_not_count_and_distractors_do(market):
    dataset = read_dataset(market)
    gallery = dataset.part("gallery")
    assert len(gallery) == 4 * 4 + 4 and {len(tracklet) for tracklet in dataset.test} == {1}

    def distance(query, item):
        own = item.identity == query.identity
        return 0 if own and item.camera == query.camera else 1 if item.identity == "0000" else 2 if own else 3

    scores = score_distances(dataset, [[distance(query, item) for item in gallery] for query in dataset.part("query")])
    assert (scores["rank1"], scores["rank5"], scores["mAP"]) == (0, 1, pytest.approx((1 / 5 + 2 / 6) / 2))
    assert scores["protocols"]["single-image-official"]["mAP"] == pytest.approx((0 + 1 / 5 + 1 / 5 + 2 / 6) / 4)
    with pytest.raises(ValueError, match="protocols fix what is excluded"):
        score_distances(dataset, np.ones((4, 20)), "self")


def test_one_run_is_scored_both_ways(market, tmp_path, cli):
    run, tracklets = tmp_path / "run", f"{market}:tracklets"
    assert read_dataset(market).train == read_dataset(f"{market}/:tracklets").train
    assert "0 frames cannot be read" in cli("data", "check", market)
    cli("train", *small_flags(tmp_path, tracklets), "--out", run)
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["layout"], metrics["protocol"], metrics["scored"]) == ("market1501-tracklets", "tracklets", 8)
    assert json.loads(cli("evaluate", run, "--data", tracklets, "--device", "cpu", "--json")) == metrics
    single = json.loads(cli("evaluate", run, "--data", market.parent, "--device", "cpu", "--json"))
    assert (single["layout"], single["protocol"], single["scored"]) == ("market1501", "single-image", 4)
    assert single["known_cameras"] == ["c1", "c2"]


def test_a_training_image_in_the_gallery_is_a_leak(market, cli):
    shutil.copy(market / "bounding_box_train/0001_c1s1_000001_01.jpg", market / "bounding_box_test/0005_c2s1_9_1.jpg")
    assert "0005_c2s1_9_1.jpg has the same frames as training tracklet" in cli("data", "check", market, status=1)


def test_mistakes_are_named(market, figures):
    with pytest.raises(ValueError, match="is for Market-1501's folder"):
        read_dataset(f"{figures}:tracklets")
    (market / "query" / "photo.jpg").touch()
    with pytest.raises(ValueError, match=r"photo\.jpg is not named as"):
        read_dataset(market)


def test_a_manifest_with_the_junk_label_gets_a_note(tmp_path):
    (tmp_path / "list.csv").write_text("path,identity\na/1.jpg,-1\nb/1.jpg,1\n")
    assert "-1 counts as a person" in read_dataset(tmp_path / "list.csv").notes[0]
