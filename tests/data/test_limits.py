"""Inputs that claim more than the stated limits are refused, in a process that could not hold them."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

CAPPED = """
import json, resource, sys
import psutil
from pathlib import Path
import feint
from feint.data.files import open_source
from feint.runs.config import data_set
from feint.runs.schema import read_result

model, causes = feint.load_model("demo:standard", device="cpu"), {}
data_set(open_source("demo:fashion"), model)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in Path(sys.argv[1]).iterdir():
    try:
        read_result(path) if path.is_dir() else data_set(open_source(str(path)), model)
    except feint.InputError as error:
        causes[path.name] = str(error)
print(json.dumps(causes))
"""


def png_header(side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", side, side, 8, 6, 0, 0, 0)) + chunk(b"IDAT", b"")


def npz_headers(path, **arrays):
    with zipfile.ZipFile(path, "w") as archive:
        for name, (shape, by_columns) in arrays.items():
            with archive.open(f"{name}.npy", "w") as stream:
                np.lib.format.write_array_header_1_0(
                    stream, {"descr": "|u1", "fortran_order": by_columns, "shape": shape}
                )


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_each_limit_is_enforced_before_anything_is_loaded(tmp_path):
    (tmp_path / "result").mkdir()
    for name in ("labels.csv", "file.webp", "result/result.json"):
        with open(tmp_path / name, "wb") as stream:
            stream.truncate(2**30)
    for side in (9000, 60_000):
        (tmp_path / f"{side}.png").write_bytes(png_header(side))
    npz_headers(tmp_path / "pixels.npz", x=((1, 9000, 9000), False))
    npz_headers(tmp_path / "count.npz", x=((10**9, 28, 28), False))
    npz_headers(tmp_path / "columns.npz", x=((10**6, 100, 100), True))
    npz_headers(tmp_path / "labels.npz", x=((1, 28, 28), False), y=((10**10,), False))
    causes = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, tmp_path]))
    assert len(causes) == 9 and all("over the limit of" in cause for cause in causes.values()), causes
