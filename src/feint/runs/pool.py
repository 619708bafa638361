"""Workers on Ray, each with its own copy of the models and its own view of the data."""

import math
import os
import re
import secrets
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from feint.cli.site import Order, Pairing, Site
from feint.comparing.bout import Part
from feint.core.extras import require_extra
from feint.errors import InputError, first_line
from feint.io.journal import answers_alike
from feint.runs.schema import Recipe

MOST_DEATHS = 4  # on one block, or while starting
SECONDS_WITHOUT_A_WORKER = 600
TOKEN = secrets.token_hex()  # for a local cluster; without one, Ray writes its own to the home folder
SAME_FILES = "every machine needs this release of feint, and the same MODEL and DATA at the same paths"


class Hand:
    """Lives in a worker process."""

    def prepare(self, order: Order, recipe: Recipe, folder: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        try:
            os.chdir(folder)
            self.site = Site(order)
        except (InputError, OSError) as error:
            raise InputError(f"A worker could not start ({first_line(error)}); {SAME_FILES}.") from error
        if self.site.recipe != recipe:
            raise InputError(f"A worker found another model, data set or release; {SAME_FILES}.")

    def work(self, pairing: Pairing, indices: Sequence[int], logits: Tensor, rounding: float) -> Part:
        bout, _ = self.site.prepared(pairing)
        if not answers_alike(bout.worker.evaluator, logits, rounding):
            raise InputError(f"A worker's model gives other scores; {SAME_FILES}.")
        return next(self.site.parts(pairing, indices, len(indices)))


class Crew:
    """By default a worker per GPU, or else per machine. One that dies is replaced, and its block done again."""

    def __init__(self, ray: Any, site: Site) -> None:
        self._ray, self._site, request = ray, site, site.order.request
        cores = [
            int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
        if not cores:
            raise InputError("The Ray cluster has no machine with CPUs to work on.")
        gpus = int(ray.cluster_resources().get("GPU", 0)) * (request.device in ("auto", "cuda"))
        self.size, self.on_gpu = request.workers or gpus or len(cores), gpus > 0
        self._threads = max(1, min(sum(cores) // self.size, *cores))
        share = 1 / math.ceil(self.size / gpus) if gpus else 0
        self._kind = ray.remote(num_cpus=self._threads, num_gpus=share, scheduling_strategy="SPREAD")(Hand)
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, int | None]] = {}  # by call: the worker, and its block unless it is starting
        self._failed_starts = 0
        for _ in range(self.size):
            self._hire()

    def parts(self, pairing: Pairing, indices: Sequence[int], size: int) -> Iterator[Part]:
        """In order. Workers get only so far ahead of the slowest block, which bounds what is held and can be lost."""
        blocks = [indices[start : start + size] for start in range(0, len(indices), size)]
        waiting, deaths, done = deque(range(len(blocks))), [0] * len(blocks), dict[int, Part]()
        evaluator = self._site.prepared(pairing)[0].worker.evaluator
        for due in range(len(blocks)):
            while due not in done:
                while self._idle and waiting and waiting[0] < due + 3 * self.size:
                    hand, number = self._idle.pop(), waiting.popleft()
                    call = hand.work.remote(pairing, blocks[number], evaluator.reference.cpu(), evaluator.rounding)
                    self._busy[call] = hand, number
                finished, part = self._next_event()
                if finished is not None and part is not None:
                    done[finished] = part
                elif finished is not None:
                    deaths[finished] += 1
                    waiting = deque(sorted([finished, *waiting]))
                if max(self._failed_starts, *deaths) >= MOST_DEATHS:
                    raise OSError("Workers keep dying, perhaps for lack of memory; try fewer, or a lower --batch-size.")
            yield done.pop(due)

    def _hire(self) -> None:
        hand, site = self._kind.remote(), self._site
        self._busy[hand.prepare.remote(site.order, site.recipe, Path.cwd(), self._threads)] = hand, None

    def _next_event(self) -> tuple[int | None, Part | None]:
        """A block and its part, which is None if the worker died. Without a block, it is about a start."""
        ray, is_working = self._ray, any(number is not None for _, number in self._busy.values())
        ready, _ = ray.wait(list(self._busy), timeout=None if is_working else SECONDS_WITHOUT_A_WORKER)
        if not ready:
            raise OSError(f"Ray has had no room for a worker for {SECONDS_WITHOUT_A_WORKER} seconds.")
        hand, number = self._busy.pop(ready[0])
        try:
            part = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError:  # its process or its machine is gone, and perhaps the result with it
            ray.kill(hand)
            self._failed_starts += number is None
            self._hire()
            return number, None
        if number is None:
            self._failed_starts = 0
        self._idle.append(hand)
        return number, part


@contextmanager
def crew_for(site: Site) -> Iterator[Crew | None]:
    """None if the work stays in this process."""
    request = site.order.request
    if request.ray_address is None and (request.workers or 1) == 1:
        yield None
        return
    require_extra("ray", "Working with --workers or --ray-address")
    if request.device.startswith("cuda:"):
        raise InputError("Ray gives each worker its GPU; use --device cuda, and CUDA_VISIBLE_DEVICES to choose them.")
    with _connected(request.ray_address, request.workers or 1) as ray:
        yield Crew(ray, site)


@contextmanager
def own_cluster_settings() -> Iterator[None]:
    """For starting Ray on this machine alone: on loopback, and without its dashboard process.

    That process is started even when the dashboard and usage reports are off, and asks the cloud
    providers' metadata addresses where it is. Ray has no option against it, nor one for loopback on Linux.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_AUTH_TOKEN"] = TOKEN
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        yield


@contextmanager
def _connected(address: str | None, workers: int) -> Iterator[Any]:
    import ray

    is_local = address in (None, "local")
    own = {"num_cpus": max(workers, torch.get_num_threads()), "include_dashboard": False} if is_local else {}
    with own_cluster_settings() if is_local else nullcontext():
        try:
            if not is_local and (match := re.fullmatch(r"([\w.-]+):(\d+)", address or "")):
                # Ray itself would try for a quarter of an hour. It reads localhost as this machine's outer address.
                host = ray.util.get_node_ip_address() if match[1] in ("localhost", "127.0.0.1") else match[1]
                socket.create_connection((host, int(match[2])), timeout=10).close()
            ray.init(address or "local", logging_level="error", **own)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Ray cannot be reached at {address or 'this machine'}: {first_line(error)}.") from error
        try:
            yield ray
        finally:
            ray.shutdown()
