"""Files of embeddings: making them without losing work, adding to them, and searching several."""

import json
import multiprocessing
import os
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from apmg_fast import archive
from apmg_fast.data.provenance import Track, write_track
from apmg_fast.metrics.distances import unit_rows
from apmg_fast.retrieval import search as searching
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.embeddings import Origin, Source, label_table, read_embeddings, write_embeddings
from apmg_fast.retrieval.gallery import embed_data
from apmg_fast.retrieval.journal import Journal


def stored(path, vectors, checkpoint="a", first=0):
    names = [str(first + n) for n in range(len(vectors))]
    columns = {"name": names, "key": names, "camera": [str(int(n) % 2) for n in names], "source": [0] * len(names)}
    origin, sources = Origin("", checkpoint, {}), [Source("data", 0, {"name": ["frame"]})]
    write_embeddings(path, origin, sources, label_table(columns), vectors.shape[1], [vectors])
    return read_embeddings(path)


@pytest.fixture
def embedded(monkeypatch):
    """The names of the tracklets that were embedded."""
    names, embed = [], Embedder.embed

    def spy(self, tracklets, *arguments, **options):
        vectors = embed(self, tracklets, *arguments, **options)
        names.extend(tracklet.name for tracklet in tracklets)
        return vectors

    monkeypatch.setattr(Embedder, "embed", spy)
    return names


@pytest.mark.parametrize("other_cameras", [False, True])
@pytest.mark.parametrize("top", [1, 4, 100])
def test_search_is_exact_across_blocks_and_overlapping_galleries(tmp_path, monkeypatch, top, other_cameras):
    monkeypatch.setattr(searching, "_QUERY_BLOCK", 7)
    monkeypatch.setattr(searching, "_GALLERY_BLOCK", 9)
    vectors = np.random.default_rng(0).choice(np.float32([-0.5, 0.5]), (40, 4))  # with many exact ties
    queries = stored(tmp_path / "q", vectors)
    for galleries in (
        [queries],
        [stored(tmp_path / "a", vectors[:25]), stored(tmp_path / "b", vectors[20:], first=20)],
    ):
        for query, matches in enumerate(
            searching.search(queries, galleries, top, other_cameras, centre_cameras=False).results
        ):
            order = np.argsort(-(vectors @ vectors[query]), kind="stable")
            wanted = [item for item in order if item != query and not (other_cameras and item % 2 == query % 2)]
            assert [int(galleries[match.gallery].name(match.item)) for match in matches] == wanted[:top]


def test_search_refuses_embeddings_of_different_checkpoints(tmp_path, cli):
    files = [stored(tmp_path / str(n), np.eye(2, dtype=np.float32), name).path for n, name in enumerate("aab")]
    assert "different checkpoints" in cli("search", *files, status=1)


def test_a_large_gallery_has_a_small_header_which_is_read_once(tmp_path, monkeypatch, cli):
    vectors = unit_rows(np.random.default_rng(0).standard_normal((600_000, 8)), np.float32)
    gallery, queries = stored(tmp_path / "g", vectors), stored(tmp_path / "q", vectors[-1:], first=10**6)
    assert int.from_bytes(gallery.path.read_bytes()[:8], "little") < 1000
    opened, open_file = [], archive.safe_open
    monkeypatch.setattr(archive, "safe_open", lambda path, *rest: opened.append(path) or open_file(path, *rest))
    assert json.loads(cli("search", queries.path, gallery.path, "--json"))[0]["matches"][0]["name"] == "599999"
    assert len(opened) == 2


@pytest.mark.parametrize(("value", "message"), [(np.nan, "holds NaN"), (0, "is all zeros"), (9, "has length 12.7")])
def test_a_broken_row_is_refused_by_name(tmp_path, cli, value, message):
    good, broken = (
        stored(tmp_path / "a", np.eye(2, dtype=np.float32)),
        stored(tmp_path / "b", np.float32([[1, 0], [value] * 2])),
    )
    for files in ([good, broken], [broken, good]):
        assert f"b is broken: the embedding of 1 {message}" in cli("search", *(file.path for file in files), status=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, header: header.pop("origin"), "'origin' is missing"),
        (lambda tensors, header: header.update(format_version="2"), "format version is '2'"),
        (lambda tensors, header: tensors.update(embeddings=tensors["embeddings"][:1]), "1 embeddings, but labels"),
        (lambda tensors, header: tensors.update(embeddings=np.ones(2)), "F64 of shape"),
        (lambda tensors, header: tensors.update(tracklets=tensors["tracklets"][:-9]), "malformed"),
        (lambda tensors, header: tensors.update(sources=np.frombuffer(b"[]", np.uint8)), "other sources"),
    ],
)
def test_a_malformed_file_gets_one_line(tmp_path, cli, change, message):
    path = stored(tmp_path / "e", np.eye(2, dtype=np.float32)).path
    with safe_open(path, "np") as file:
        tensors, header = load_file(path), json.loads(file.metadata()["apmg_fast"])
    change(tensors, header)
    save_file(tensors, tmp_path / "bad", {"apmg_fast": json.dumps(header)})
    (line,) = cli("search", tmp_path / "bad", status=1).splitlines()
    assert message in line


def test_other_tools_read_the_vectors_and_where_each_track_came_from(data, embed):
    write_track(folder := data / "synthetic006/cam1/t1", Track("hall.mp4", "id", 2**63 + 1, 1, 25), [])
    (folder / "0001.jpg").unlink()
    tensors = load_file(path := embed(data, "e"))
    rows = pq.read_table(pa.BufferReader(tensors["tracklets"])).to_pylist()
    assert np.array_equal(tensors["embeddings"], read_embeddings(path).rows()) and len({r["key"] for r in rows}) == 12
    where = [[row[name] for name in ("video", "track", "first_frame", "last_frame")] for row in rows]
    assert where == [["hall.mp4", 2**63 + 1, 2, 5]] + [[None] * 4] * 11


def test_append_adds_only_what_is_new(data, figures, strangers, embed, embedded, search):
    before = read_embeddings(path := embed(data, "e", "--append", "--test-flip"))
    (data / "synthetic006").rename(data / "anna")
    shutil.copytree(figures / "train" / "synthetic000", data / "new")
    embedded.clear()
    embed(data, "e", "--append")
    assert embedded == [f"new/cam{n}/t1" for n in (1, 2, 3)]
    after, stamp = read_embeddings(path), path.stat().st_ino
    assert after.names == before.names + embedded and np.array_equal(after.rows(0, 12), before.rows())
    assert embed(data, "e", "--append").stat().st_ino == stamp and len(after.sources) == 1
    whole = read_embeddings(embed(data, "whole", "--test-flip"))
    np.testing.assert_allclose(after.rows(12), whole.rows(3, 6), atol=1e-5)
    embed(strangers / "test", "e", "--append")
    verdicts = [match["hit"] for match in search(path)["new/cam1/t1"]]
    assert list(map(verdicts.count, (True, False, None))) == [2, 12, 12]


def test_append_refuses_to_mix_embeddings(data, model, embed, tmp_path, cli):
    path, old = embed(data, "e"), shutil.copy(model.with_name("v1-apmg.embeddings.safetensors"), tmp_path / "old")
    before, other = path.read_bytes(), model.with_name("v1-apmg.safetensors")
    for checkpoint, out, options, message in [
        (other, path, [], "different checkpoint"),
        (model, path, ["--test-frames", 2], "other test clips"),
        (other, old, [], "format version 1"),
    ]:
        assert message in cli("embed", checkpoint, "--data", data, "--out", out, "--append", *options, status=1)
    assert path.read_bytes() == before


def test_a_report_shows_matches_from_several_galleries(figures, strangers, embed, tmp_path, cli):
    files = [
        embed(figures, "q", "--part", "test"),
        embed(figures, "a", "--part", "train"),
        embed(strangers, "b", "--test-frames", 2),
    ]
    options = ["--top", 48, "--format", "csv", "--report", tmp_path / "page.html", "--report-queries", 1]
    assert cli("search", *files, *options).startswith('"query","rank","match","similarity","verdict","gallery",')
    page = (tmp_path / "page.html").read_text()
    assert (page.count(f"in {files[1]}<small>"), page.count(f"in {files[2]}<small>")) == (18, 30)


def test_a_bad_frame_costs_no_other_tracklets_embedding(data, model, embed, embedded, tmp_path, cli):
    (bad := data / "synthetic008/cam1/t1/0003.jpg").write_bytes(b"not a picture")
    arguments = ["embed", model, "--data", data, "--out", tmp_path / "e", "--device", "cpu", "--batch-frames", 6]
    warning, error = cli(*arguments, status=1).splitlines()
    assert str(bad) in warning and str(bad) in error and len(embedded) == 11 and not (tmp_path / "e").exists()
    bad.unlink()
    embedded.clear()
    assert "11 of the new ones were kept" in cli(*arguments) and embedded == ["synthetic008/cam1/t1"]
    assert not list(tmp_path.glob(".*"))
    np.testing.assert_allclose(*(read_embeddings(p).rows() for p in (tmp_path / "e", embed(data, "whole"))), atol=1e-5)


def embed_until_killed(model, data, out):
    add = Journal.add

    def add_and_die(journal, tags, vectors):
        add(journal, tags, vectors)
        if len(tags) > 2:
            os.truncate(journal.path, journal.path.stat().st_size - 9)  # in the middle of a write
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.add = add_and_die
    embed_data(model, data, out, device="cpu", batch_frames=6)


def test_a_killed_embed_goes_on_from_where_it_was(data, strangers, model, embed, embedded, tmp_path):
    process = multiprocessing.get_context("spawn").Process(
        target=embed_until_killed, args=(model, data, tmp_path / "e")
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (journal,) = tmp_path.glob(".e.*.progress")
    kept = journal.stat().st_size // (4 * 128 + 16)
    shutil.copy(strangers / "test/synthetic006/cam1/t1/0001.jpg", data / "synthetic006/cam1/t1")  # so it is stale
    resumed = read_embeddings(embed(data, "e"))
    assert kept > 2 and embedded == resumed.names[:1] + resumed.names[kept:]
    np.testing.assert_allclose(resumed.rows(), read_embeddings(embed(data, "whole")).rows(), atol=1e-5)
