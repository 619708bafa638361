"""Worker processes, on this machine or on a Ray cluster. Each makes its own runner."""

import math
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from feint.core.extras import require_extra
from feint.errors import InputError, first_line
from feint.runs.progress import SECONDS_BETWEEN_FRAMES

MOST_DEATHS = 4  # on one task, or while starting
SECONDS_WITHOUT_A_WORKER = 600
SAME_FILES = "every machine needs this release of feint, and the same MODEL and DATA at the same paths"
Call = Callable[..., futures.Future]
"""Runs a method of `_Worker`, given by name, in one worker."""


class _Worker:
    """What goes in and out is pickled by feint itself, so that a class from a notebook or a script can travel."""

    done: Any = SimpleNamespace()  # how much of its task; on this machine the parent can read it

    def start(self, make: bytes, folder: Path, threads: int, device: str | None) -> None:
        torch.set_num_threads(threads)
        try:
            os.chdir(folder)
            self.runner = cloudpickle.loads(make)(device)
        except (InputError, OSError, ImportError) as error:
            raise InputError(f"A worker could not start ({first_line(error)}); {SAME_FILES}.") from error

    def work(self, task: bytes) -> bytes:
        answer = self.runner.work(*cloudpickle.loads(task), progress=partial(setattr, self.done, "value"))
        self.done.value = 0
        return cloudpickle.dumps(answer)


_LOCAL_WORKER = _Worker()


def _call_locally(method: str, *arguments: Any) -> Any:
    return getattr(_LOCAL_WORKER, method)(*arguments)


def _live_until(lifeline: Any, done: Any) -> None:
    """The worker ends when its parent closes the other end of the pipe, or dies."""

    def wait() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    _LOCAL_WORKER.done = done
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


class WorkerPool(ExitStack):
    """`make(device)` gives a worker's runner. A worker that dies is replaced, and its task is done again."""

    def __init__(
        self, make: Callable[[str | None], Any], workers: int | None, address: str | None, device: str | None
    ) -> None:
        super().__init__()
        self._make, self._workers, self._address, self._device = _pickled(make), workers, address, device
        self._idle: list[tuple[int, Call]] = []
        self._busy: dict[futures.Future, tuple[int, Call, int | None]] = {}  # the worker, and its task unless it starts
        self._done: dict[int, Any] = {}  # by local worker
        self._failed_starts = 0

    def __enter__(self) -> "WorkerPool":
        with ExitStack() as unless_started:
            unless_started.push(self)
            self._new_worker = self._on_this_machine() if self._address is None else self._on_ray(self._address)
            for number in range(self.size):
                self._hire(number)
            unless_started.pop_all()
        return self

    def map(self, tasks: Sequence[tuple[Any, ...]], progress: Callable[[float], None]) -> Iterator[Any]:
        """`runner.work(*task)` in order. Workers get only so far ahead of the slowest task, to bound memory."""
        waiting, deaths, done = deque(range(len(tasks))), [0] * len(tasks), dict[int, bytes]()
        for due in range(len(tasks)):
            while due not in done:
                while self._idle and waiting and waiting[0] < due + 3 * self.size:
                    (number, call), task = self._idle.pop(), waiting.popleft()
                    self._busy[call("work", cloudpickle.dumps(tasks[task]))] = number, call, task
                finished, answer = self._next_event(progress)
                if finished is not None and answer is not None:
                    done[finished] = answer
                elif finished is not None:
                    deaths[finished] += 1
                    waiting = deque(sorted([finished, *waiting]))
                if max(self._failed_starts, *deaths) >= MOST_DEATHS:
                    raise OSError("Workers keep dying, perhaps for lack of memory; try fewer, or a lower --batch-size.")
            yield cloudpickle.loads(done.pop(due))

    def _hire(self, number: int) -> None:
        call, device = self._new_worker(number)
        self._busy[call("start", self._make, Path.cwd(), self._threads, device)] = number, call, None

    def _next_event(self, progress: Callable[[float], None]) -> tuple[int | None, bytes | None]:
        """A task and its answer, which is None if the worker died. Without a task, it is about a start."""
        is_working = any(task is not None for *_, task in self._busy.values())
        deadline = time.monotonic() + (math.inf if is_working else SECONDS_WITHOUT_A_WORKER)
        while not (ready := futures.wait(self._busy, SECONDS_BETWEEN_FRAMES, futures.FIRST_COMPLETED).done):
            if time.monotonic() > deadline:
                raise OSError(f"No worker has started within {SECONDS_WITHOUT_A_WORKER} seconds.")
            progress(sum(done.value for done in self._done.values()))
        number, call, task = self._busy.pop(future := ready.pop())
        if (error := future.exception()) is None:
            self._failed_starts *= task is not None
            self._idle.append((number, call))
            return task, future.result()
        if hasattr(error, "cause") and isinstance(error.cause, InputError):  # Ray wraps what a task raises
            raise error.cause from None
        if hasattr(error, "cause") or not isinstance(error, self._death):
            raise error
        self._failed_starts += task is None
        self._hire(number)
        return task, None

    def _on_this_machine(self) -> Callable[[int], tuple[Call, str | None]]:
        self.size, self._death = self._workers or 1, futures.BrokenExecutor
        self._threads = max(1, torch.get_num_threads() // self.size)
        gpus = torch.cuda.device_count() * (self._device in ("auto", "cuda"))
        self.on_gpu, context = gpus > 0 or str(self._device).startswith("cuda"), multiprocessing.get_context("spawn")

        def new_worker(number: int) -> tuple[Call, str | None]:
            theirs, ours = context.Pipe(duplex=False)
            self._done[number] = context.RawValue("d")
            # One pool for each, or a single death would break them all.
            executor = futures.ProcessPoolExecutor(1, context, _live_until, (theirs, self._done[number]))
            self.callback(executor.shutdown, cancel_futures=True)
            self.callback(ours.close)

            def call(*arguments: Any) -> futures.Future:
                # A new process would otherwise run the user's script.
                script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
                try:
                    return executor.submit(_call_locally, *arguments)
                except futures.BrokenExecutor as error:  # it died while it was idle
                    (future := futures.Future[Any]()).set_exception(error)
                    return future
                finally:
                    sys.modules["__main__"] = script

            return call, f"cuda:{number % gpus}" if gpus else None

        return new_worker

    def _on_ray(self, address: str) -> Callable[[int], tuple[Call, str | None]]:
        """By default a worker per GPU, or else per machine."""
        require_extra("ray", "--ray-address")
        import ray

        if address == "local" or str(self._device).startswith("cuda:"):
            raise InputError(
                "--ray-address joins a running cluster, which gives each worker its GPU; "
                "for this machine alone, use --workers."
            )
        try:
            if match := re.fullmatch(r"([\w.-]+):(\d+)", address):
                # Ray itself would try for a quarter of an hour. It reads localhost as this machine's outer address.
                host = ray.util.get_node_ip_address() if match[1] in ("localhost", "127.0.0.1") else match[1]
                socket.create_connection((host, int(match[2])), timeout=10).close()
            if not ray.is_initialized():
                ray.init(address, logging_level="error")
                self.callback(ray.shutdown)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Ray cannot be reached at {address}: {first_line(error)}.") from error
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        if not (cores := [int(resources["CPU"]) for resources in nodes if resources.get("CPU")]):
            raise InputError("The Ray cluster has no machine with CPUs to work on.")
        gpus = int(ray.cluster_resources().get("GPU", 0)) * (self._device in ("auto", "cuda"))
        self.size, self.on_gpu, self._death = self._workers or gpus or len(cores), gpus > 0, ray.exceptions.RayError
        self._threads = max(1, min(sum(cores) // self.size, *cores))
        share = 1 / math.ceil(self.size / gpus) if gpus else 0
        kind = ray.remote(num_cpus=self._threads, num_gpus=share, scheduling_strategy="SPREAD")(_Worker)

        def new_worker(number: int) -> tuple[Call, str | None]:
            actor = kind.remote()
            return lambda method, *arguments: getattr(actor, method).remote(*arguments).future(), None

        return new_worker


def _pickled(value: Any) -> bytes:
    for name, module in list(sys.modules.items()):
        if name.startswith("feint_user_"):  # a model's file cannot be imported by that name elsewhere
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # objects refuse in many ways
        raise InputError(
            f"The model or the data cannot be sent to workers ({first_line(error)}); give MODEL and DATA by name."
        ) from error
