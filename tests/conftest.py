import os
import secrets
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

import feint
from feint.cli.main import main
from feint.data.files import open_source
from feint.runs.config import data_set

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_cluster_settings():
    """Any Ray that a test starts stays on loopback, and has no dashboard process and no usage reports.

    That process is started even when the dashboard and usage reports are off, and asks the cloud
    providers' metadata addresses where it is. Ray has no option against it, nor one for loopback on Linux.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex()  # without one, Ray writes its own to the home folder
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        yield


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
def no_charts(monkeypatch):
    """For tests that write many reports and look at none."""
    monkeypatch.setattr("feint.report.charts.svg", lambda chart: b"")


@pytest.fixture
def faulty(cli, no_charts, tmp_path, monkeypatch):
    """The MODEL of faulty_model.py, logging to `log`, for runs in blocks of 16 images."""
    monkeypatch.setenv("PASS_LOG", str(tmp_path / "log"))
    monkeypatch.setattr("feint.runs.runner.MOST_PER_BLOCK", 16)
    monkeypatch.setattr("feint.core.checkpoint.Checkpoint.is_due", True)
    return f"{Path(__file__).parent}/faulty_model.py:Logged"
