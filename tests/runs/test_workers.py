"""Real Ray processes, all on this machine's loopback."""

import ipaddress
import json
import os
import socket
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from faulty_model import logged
from feint.cli.request import Request
from feint.cli.site import Order, Site
from folders import contents

import feint.demo
from feint.cli import crew
from feint.search.job import Job

DATA = [
    "demo:fashion",
    "--limit",
    "96",
    "--eps",
    "0.02",
    "--precision",
    "full",
    "--device",
    "cpu",
    "--batch-size",
    "16",
]


def rounded(value):
    """Workers have fewer threads, which add up in another order."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))


def figures(folder):
    found = contents(folder)
    return sorted(found), rounded(found["result.json"])


def test_a_local_run_stays_on_loopback_and_equals_one_process(cli, faulty, monkeypatch):
    words = ["compare", faulty, "demo:adversarial", *DATA, "-a", "fgsm,pgd:steps=5", "--out"]
    assert cli(*words, "alone")[0] == 0
    addresses, commands, parts = set(), [], crew.Crew.parts

    def inspected(*arguments):
        yield from parts(*arguments)
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                commands.append(process.cmdline())
                addresses.update(each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")

    monkeypatch.setattr(crew.Crew, "parts", inspected)
    assert cli(*words, "spread", "--workers", "2")[0] == 0
    assert figures("spread") == figures("alone")
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any(word.endswith("dashboard.py") for command in commands for word in command)


def test_two_nodes_of_which_one_is_killed_in_mid_run(cli, faulty, monkeypatch):
    from ray.cluster_utils import Cluster

    words = ["audit", faulty, *DATA, "--effort", "quick", "--save-images", "--out"]
    assert cli(*words, "alone")[0] == 0
    Path("log").write_text("")
    monkeypatch.setenv("HOLD_UNTIL", str(Path("killed").resolve()))
    with crew.own_cluster_settings():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        second = cluster.add_node(num_cpus=1)
        raylet, killed, over = psutil.Process(second.all_processes["raylet"][0].process.pid), [], threading.Event()

        def kill_its_worker_and_then_the_node():
            while not over.is_set():
                working = {pid for pid, images in logged("log") if images > 4} - {os.getpid()}
                if victims := [child for child in raylet.children(recursive=True) if child.pid in working]:
                    killed.append(victims[0].pid)
                    victims[0].kill()
                    raylet.kill()
                    Path("killed").touch()
                    return
                time.sleep(0.005)

        (killer := threading.Thread(target=kill_its_worker_and_then_the_node)).start()
        try:
            status, printed = cli(*words, "spread", "--ray-address", cluster.address)
        finally:
            over.set()
            killer.join()
            cluster.shutdown()
    assert status == 0, printed
    assert killed and len({pid for pid, _ in logged("log")} - {os.getpid(), *killed}) == 1
    assert figures("spread") == figures("alone")


def test_an_address_where_nothing_listens_is_refused_at_once(cli):
    with socket.socket() as silent, crew.own_cluster_settings():
        silent.bind(("127.0.0.1", 0))
        status, printed = cli("audit", "demo:standard", *DATA, "--ray-address", f"127.0.0.1:{silent.getsockname()[1]}")
    assert status == 2 and "Ray cannot be reached" in printed


def test_a_worker_that_finds_other_files_does_no_work(cli):
    arrays = dict(np.load(feint.demo.DATA["fashion"]))
    np.savez("data.npz", **arrays)
    request = Request(command="attack", arguments=[], model="demo:standard", data="data.npz", limit=4)
    order = Order(request, [request.model], {"fgsm": Job.of(feint.attacks.FGSM(), "linf", 0.1)}, {})
    setting = order, Site(order).recipe, Path.cwd(), torch.get_num_threads()
    (hand := crew.Hand()).prepare(*setting)
    with pytest.raises(feint.InputError, match="other scores"):
        hand.work((request.model, "fgsm"), [0], torch.zeros(2, 10), 1e-5)
    np.savez("data.npz", **arrays | {"x": arrays["x"] ^ 1})
    with pytest.raises(feint.InputError, match="another model, data set or release"):
        hand.prepare(*setting)
