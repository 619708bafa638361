"""A MODEL for the command line that logs its passes and, as the environment says, meets with an accident.

PASS_LOG names the log. ACCIDENT is `KIND IMAGES`: it happens once, to the first process that has seen so many.
The process PARENT has no accident, and does not wait; in others, a pass on a block waits for the file HOLD_UNTIL.
"""

import os
import signal
import time
from pathlib import Path

from torch import nn

import feint


def logged(path):
    """Pairs of a process and the images in one of its passes."""
    return [tuple(map(int, line.split())) for line in Path(path).read_text().splitlines()]


def fill_the_disk():
    """Every file that feint may write next is redirected to the device that is always full."""
    names = [
        "result.json",
        "checkpoint.safetensors",
        *(f"progress/{n}-{16 * k}.safetensors" for n in range(4) for k in range(5)),
    ]
    for path in (Path("out", name) for name in names):
        if path.parent.exists():
            path.with_name(f".{path.name}.part").symlink_to("/dev/full")


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    signal.raise_signal(signal.SIGINT)


ACCIDENTS = {
    "ctrl-c": press_ctrl_c,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "full-disk": fill_the_disk,
}


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.seen = feint.load_model("demo:standard", device="cpu").model, 0

    def forward(self, x):
        log = Path(os.environ["PASS_LOG"])
        with log.open("a") as stream:
            stream.write(f"{os.getpid()} {len(x)}\n")
        if os.environ.get("PARENT") == str(os.getpid()):
            return self.network(x)
        deadline = time.monotonic() + 100
        while "HOLD_UNTIL" in os.environ and len(x) > 8 and not os.path.exists(os.environ["HOLD_UNTIL"]):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self.seen += len(x)
        kind, after = os.environ.get("ACCIDENT", "none inf").split()
        if self.seen > float(after) and not log.with_suffix(".happened").exists():
            log.with_suffix(".happened").touch()
            ACCIDENTS[kind]()
        return self.network(x) * float(os.environ.get("GAIN", 1))
