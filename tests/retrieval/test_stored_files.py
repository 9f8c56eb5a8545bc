"""Files written by earlier releases must keep opening. Add to tests/stored with each format version; never replace."""

from pathlib import Path

import numpy as np
import pytest
import torch

from apmg_fast import archive, load
from apmg_fast.files import replacing
from apmg_fast.retrieval.embeddings import read_embeddings

STORED = Path(__file__).parents[1] / "stored"


def probe():
    """The clip whose embedding each stored file holds."""
    return (np.arange(3 * 32 * 16 * 3, dtype=np.int64) ** 2 % 251).astype(np.uint8).reshape(3, 32, 16, 3)


@pytest.mark.parametrize("name", ["v1-apmg", "v1-mitwa"])
def test_a_checkpoint_alone_gives_its_stored_embedding(name, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # so that no download can happen
    stored = read_embeddings(STORED / f"{name}.embeddings.safetensors")
    assert (stored.names, stored.identities, stored.cameras) == (["probe"], [None], ["cam2"])
    embedder = load(STORED / f"{name}.safetensors", device="cpu")
    np.testing.assert_allclose(embedder.embed([probe()], stored.cameras), stored.rows(), atol=1e-5)


def test_other_files_are_refused_with_the_reason(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    (tmp_path / "cut").write_bytes((STORED / "v1-apmg.safetensors").read_bytes()[:-9])
    for path, message in [
        (tmp_path / "pickle", "not a safetensors file"),
        (tmp_path / "cut", "damaged"),
        (STORED / "v1-apmg.embeddings.safetensors", "it holds embeddings"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(path)
    monkeypatch.setitem(archive.VERSIONS, "checkpoint", 0)
    with pytest.raises(ValueError, match=r"format version 1.*upgrade"):
        load(STORED / "v1-apmg.safetensors")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"), replacing(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
