from pathlib import Path

import pytest
import torch
from hypothesis import settings

import feint
from feint.cli.main import main
from feint.data.files import open_source
from feint.runs.config import data_set

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def demo_model():
    """The bare network of demo:standard."""
    return feint.load_model("demo:standard", device="cpu").model


@pytest.fixture(scope="session")
def fashion():
    batch = next(data_set(open_source("demo:fashion"), feint.load_model("demo:standard", device="cpu")).batches())
    return batch.images, batch.labels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `feint` in an empty folder; gives the exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run


@pytest.fixture
def faulty(cli, tmp_path, monkeypatch):
    """The MODEL of faulty_model.py, logging to `log`, for runs in blocks of 16 images."""
    monkeypatch.setenv("PASS_LOG", str(tmp_path / "log"))
    monkeypatch.setattr("feint.runs.runner.MOST_PER_BLOCK", 16)
    monkeypatch.setattr("feint.core.checkpoint.Checkpoint.is_due", True)
    return f"{Path(__file__).parent}/faulty_model.py:Logged"
