"""Parquet files in the Hugging Face layout: a column of images as {bytes, path}, and one of labels."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from feint.core.extras import require_extra
from feint.data import limits
from feint.data.classes import LABEL_NAMES, heading_key
from feint.data.images import read_image
from feint.data.sources import Loader, Source
from feint.data.splits import parse_split
from feint.errors import InputError, first_line

LABEL_COLUMNS = "label", "labels", "fine_label", "class", "category"
ROWS_AT_ONCE = 64


def shards_of(path: Path) -> dict[str, list[Path]]:
    """By split, from a folder. One file, or a pattern such as data/test-*.parquet, has a single one without a name."""
    if not path.is_dir():
        is_parquet = path.suffix.lower() == ".parquet"
        shards = [] if not is_parquet else [path] if path.is_file() else sorted(path.parent.glob(path.name))
        return {"": shards} if shards else {}
    groups = defaultdict(list)
    for shard in sorted(shard for shard in path.rglob("*.parquet") if not shard.name.startswith(".")):
        stem = shard.relative_to(path).with_suffix("").as_posix()
        groups[re.sub(r"-?\d+(-of-\d+.*)?$", "", stem)].append(shard)
    splits = {parse_split(stem)[0] or Path(stem).name.lower(): shards for stem, shards in groups.items()}
    if len(splits) < len(groups):
        patterns = ", ".join(f"'{path}/{stem}*.parquet'" for stem in list(groups)[:10])
        raise InputError(f"{path} holds several data sets; choose one of {patterns}.")
    return splits


def from_parquet(shards: Sequence[Path]) -> Source:
    require_extra("parquet", "Parquet")
    with _opened(shards[0]) as file:
        images, label, class_names = layout = _layout(shards[0], file.schema_arrow)
    groups: list[tuple[Path, int]] = []
    counts, names, labels = list[int](), list[str | None](), list[object]()
    for shard in shards:
        with _opened(shard) as file:
            if _layout(shard, file.schema_arrow) != layout:
                raise InputError(f"{shard} has other columns or classes than {shards[0]}.")
            limits.require_count(shard, len(names) + file.metadata.num_rows)
            for number, group in enumerate(map(file.metadata.row_group, range(file.num_row_groups))):
                limits.require_size(f"A row group of {shard}", group.total_byte_size, limits.MOST_BYTES_AT_ONCE)
                groups.append((shard, number))
                counts.append(group.num_rows)
            table = file.read([f"{images}.path", *filter(None, [label])])
            names += [cell and cell["path"] for cell in table[images].to_pylist()]
            labels += table[label].to_pylist() if label else []
    if not names:
        raise InputError(f"{shards[0]} holds no images.")
    starts = [0, *accumulate(counts)]

    def place(index: int) -> str:
        shard = groups[bisect_right(starts, index) - 1][0]
        return f"Row {index - starts[groups.index((shard, 0))] + 1} of {shard}"

    def loaders(indices: Sequence[int]) -> Iterator[Loader]:
        for group, wanted in groupby(indices, lambda index: bisect_right(starts, index) - 1):
            shard, number = groups[group]
            yield from _cells(shard, number, images, [index - starts[group] for index in wanted])

    missing = [index for index, value in enumerate(labels) if value in (None, -1, "")]  # -1 marks a withheld label
    if 0 < len(missing) < len(labels):
        raise InputError(f"{place(missing[0])} has no label.")
    texts = list(map(str, labels)) if labels and not missing else None
    shown = [name or str(index) for index, name in enumerate(names)]
    return Source(shown, loaders, shards, texts, place=place, class_names=class_names)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=limits.MEGABYTE, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {first_line(error)}.") from error


def _layout(path: Path, schema: Any) -> tuple[str, str | None, list[str] | None]:
    """The column of images, that of labels, and the names of the classes."""
    parts = [{part.name.rpartition(".")[2] for part in field.flatten()} for field in schema]
    images = [name for name, own in zip(schema.names, parts, strict=True) if {"bytes", "path"} <= own]
    if len(images) != 1:
        listed = ", ".join(schema.names)
        raise InputError(f"{path} must have one column of images, as {{bytes, path}}; it has {listed}.")
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        legends = {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, TypeError, ValueError):
        legends = {}
    columns = {name.lower(): name for name in schema.names}
    labels = [columns[name] for name in LABEL_COLUMNS if name in columns][:1] or [*legends.keys() & schema.names]
    labels = labels or [name for name in schema.names if heading_key(name) in (*LABEL_NAMES, "target")]
    if len(labels) > 1:
        raise InputError(f"{path} has several columns of classes ({', '.join(sorted(labels))}); name one `label`.")
    return (images[0], labels[0], legends.get(labels[0])) if labels else (images[0], None, None)


def _cells(path: Path, group: int, column: str, rows: list[int]) -> Iterator[Loader]:
    wanted = set(rows)
    with _opened(path) as file:
        batches = file.iter_batches(ROWS_AT_ONCE, [group], [column], use_threads=False)
        for row, cell in zip(range(rows[-1] + 1), (cell for batch in batches for cell in batch[0]), strict=False):
            if row in wanted:
                image = cell.as_py() or {}
                yield partial(read_image, image.get("bytes") or path.parent / (image.get("path") or ""))
