"""Real worker processes, and a real Ray cluster that conftest.py keeps on this machine's loopback."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from faulty_model import logged
from folders import contents

import feint
from feint.demo import DATA as FILES
from feint.runs.config import Config
from feint.runs.runner import Runner
from feint.search.job import Job

DATA = ["demo:fashion", "--limit", 96, "--eps", 0.02, "--precision", "full", "--device", "cpu", "--batch-size", 16]
UNGUARDED_SCRIPT = """
import os, sys, time, torch, feint
sys.modules["ray"] = None
print("started", flush=True)

def build():
    class Network(torch.nn.Linear):
        def forward(self, x):
            time.sleep(self.pause * (os.getpid() != self.parent and len(x) > 2))
            return super().forward(x.flatten(1) - 0.5)

    network = Network(16, 3, bias=False)
    network.pause, network.parent = 0, os.getpid()
    return network

torch.manual_seed(0)
network, images = build(), torch.rand(40, 1, 4, 4)
alone, spread = (feint.attack(network, images, "pgd:steps=5", eps=0.05, workers=count) for count in (1, 2))
is_same = alone.status == spread.status and torch.allclose(alone.adversarial, spread.adversarial, atol=1e-6)
print(is_same and 0 < alone.robust_accuracy < 1, flush=True)

def show_once(self, amount, shown=[]):
    if amount > 0 and not shown:
        shown.append(print("working", flush=True))

feint.runs.progress.Progress.ahead, network.pause = show_once, 0.01
feint.attack(network, images, "pgd:steps=5000", eps=1e-6, workers=2)
"""


def figures(folder):
    """Workers have fewer threads, which add up in another order."""
    found = contents(folder)
    return sorted(found), json.loads(json.dumps(found["result.json"]), parse_float=lambda text: round(float(text), 4))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def working():
    """The other processes that have begun on a block."""
    return {pid for pid, images in logged("log") if images > 8} - {os.getpid()}


def test_local_workers_equal_one_process_though_one_is_killed(cli, faulty, monkeypatch):
    words = ["compare", faulty, "demo:adversarial", *DATA, "-a", "fgsm,pgd:steps=5", "--out"]
    assert cli(*words, "alone")[0] == 0
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("ACCIDENT", "kill 60")
    monkeypatch.setenv("PARENT", str(os.getpid()))
    status, printed = cli(*words, "spread", "--workers", 2)
    assert status == 0 and Path("log.happened").exists(), printed
    assert figures("spread") == figures("alone")
    assert not any(map(psutil.pid_exists, working()))


def test_a_script_without_a_guard_sends_its_own_class_and_its_workers_die_with_it(tmp_path):
    """It is killed once the progress from inside a worker's block has reached it."""
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as script:
        lines = [script.stdout.readline() for _ in range(3)]
        children = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        assert lines == ["started\n", "True\n", "working\n"] and len(children) >= 2
        wait_for(lambda: not any(map(is_alive, children)))


def test_a_model_that_cannot_be_sent_is_refused(demo_model, fashion):
    demo_model.lock = threading.Lock()
    with pytest.raises(feint.InputError, match="cannot be sent to workers"):
        feint.attack(demo_model, fashion[0][:4], fashion[1][:4], "fgsm", eps=0.1, workers=2)


def test_two_nodes_of_which_one_is_killed_in_mid_run(cli, faulty, monkeypatch):
    from ray.cluster_utils import Cluster

    words = ["audit", faulty, *DATA, "--effort", "quick", "--save-images", "--out"]
    assert cli(*words, "alone")[0] == 0
    monkeypatch.setenv("PARENT", str(os.getpid()))
    monkeypatch.setenv("HOLD_UNTIL", str(Path("killed").resolve()))
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        raylet = psutil.Process(cluster.add_node(num_cpus=1).all_processes["raylet"][0].process.pid)
        killed, addresses, commands = [], set(), []

        def kill_its_worker_and_then_the_node():
            victim = wait_for(lambda: [each for each in raylet.children(recursive=True) if each.pid in working()])[0]
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    commands.extend(process.cmdline())
                    addresses.update(each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")
            killed.append(victim.pid)
            victim.kill()
            raylet.kill()
            Path("killed").touch()

        threading.Thread(target=kill_its_worker_and_then_the_node, daemon=True).start()
        status, printed = cli(*words, "spread", "--ray-address", cluster.address)
    finally:
        cluster.shutdown()
    assert status == 0, printed
    assert killed and len(working() - {*killed}) == 1
    assert figures("spread") == figures("alone")
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any(word.endswith("dashboard.py") for word in commands)


def test_an_address_where_nothing_listens_is_refused_at_once(cli):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, printed = cli("audit", "demo:standard", *DATA, "--ray-address", f"127.0.0.1:{silent.getsockname()[1]}")
    assert status == 2 and "Ray cannot be reached" in printed


def test_a_worker_that_finds_other_files_does_no_work(cli):
    def runner():
        jobs = {"fgsm": Job.of(feint.attacks.FGSM(), "linf", 0.1)}
        return Runner("attack", Config(limit=4, workers=2), {"model": "demo:standard"}, "data.npz", jobs, settings={})

    np.savez("data.npz", **(arrays := dict(np.load(FILES["fashion"]))))
    task = ("model", "fgsm"), [0], runner().recipe, torch.zeros(2, 40)
    with pytest.raises(feint.InputError, match="other scores"):
        runner().work(*task)
    np.savez("data.npz", **arrays | {"x": arrays["x"] ^ 1})
    with pytest.raises(feint.InputError, match="another model, data set or release"):
        runner().work(*task)
