"""Real processes, really killed."""

import ipaddress
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvpress_like.evaluation import evaluate
from kvpress_like.evaluation.store import Store

from .conftest import SWEEP, records_in


@pytest.fixture(scope="module")
def settings(data, model_folder):
    presses = ["random", f"{Path(__file__).with_name('own_presses.py')}:Fatal"]
    return {**SWEEP, "model": model_folder, "dataset": str(data), "presses": presses, "device": "cpu", "stopping": True}


@pytest.fixture(scope="module")
def undisturbed(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    evaluate(**settings, output_dir=folder, progress=False)
    return records_in(folder)


@pytest.fixture
def charges(undisturbed, tmp_path, monkeypatch):
    """Arms the Fatal press to kill one process."""
    (folder := tmp_path / "charges").mkdir()
    (folder / "one").touch()
    monkeypatch.setenv("FATAL_CHARGES", str(folder))
    return folder


def test_a_killed_run_resumes(settings, undisturbed, charges, tmp_path):
    (suite := tmp_path / "suite.yaml").write_text(json.dumps({**settings, "output_dir": str(tmp_path / "out")}))
    killed = subprocess.run([sys.executable, "-m", "kvpress_like", "eval", "--suite", suite], timeout=600, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert 0 < len(records_in(tmp_path / "out")) < len(undisturbed)
    assert evaluate(suite, progress=False)["missing"] == 0
    assert records_in(tmp_path / "out") == undisturbed


def test_ray_redoes_a_killed_workers_context_and_stays_on_loopback(
    settings, undisturbed, charges, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    commands, addresses, statistics, append = set(), set(), set(), Store.append

    def look_then_append(self, records):
        for process in psutil.Process().children(recursive=True):
            try:
                commands.add(" ".join(process.cmdline()))
                addresses.update(end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end)
                if "raylet" in process.name():
                    statistics.add(process.environ()["RAY_USAGE_STATS_ENABLED"])
            except psutil.Error:  # It has just ended.
                continue
        return append(self, records)

    monkeypatch.setattr(Store, "append", look_then_append)
    summary = evaluate(**settings, workers=2, output_dir=tmp_path / "out", progress=False)
    assert not list(charges.iterdir()), "no worker was killed"
    assert records_in(tmp_path / "out") == undisturbed
    assert summary["hardware"]["workers"] == 2 and statistics == {"0"}
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), (
        addresses
    )
    # That process is the one that would ask the cloud metadata addresses.
    assert not any("dashboard/dashboard.py" in command for command in commands)
