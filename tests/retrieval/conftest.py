import json
import shutil
from pathlib import Path

import pytest

from apmg_fast.cli.main import main
from apmg_fast.data.synthetic import write_synthetic


@pytest.fixture(scope="session")
def model():
    """A small checkpoint that was trained on `figures`."""
    return Path(__file__).parents[1] / "stored" / "v2-apmg.safetensors"


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    """Other people at another site, under the same names as in `figures`."""
    write_synthetic(root := tmp_path_factory.mktemp("strangers") / "data", train=6, test=4, frames=5, seed=1)
    return root


@pytest.fixture
def data(figures, tmp_path):
    """Twelve tracklets to change at will."""
    return shutil.copytree(figures / "test", tmp_path / "data")


@pytest.fixture
def embed(model, tmp_path, cli):
    def run(data, name, *options):
        cli("embed", model, "--data", data, "--out", tmp_path / name, "--device", "cpu", *options)
        return tmp_path / name

    return run


@pytest.fixture
def search(capsys):
    """Each query's name, and all its matches."""

    def run(*arguments):
        capsys.readouterr()
        assert main(["search", *map(str, arguments), "--top", "99", "--json"]) == 0
        return {found["query"]: found["matches"] for found in json.loads(capsys.readouterr().out)}

    return run
