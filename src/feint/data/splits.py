"""Which split of a data set to take. The rule is the same for folders, arrays and Parquet shards."""

import re
from collections.abc import Collection

from feint.errors import InputError

WORDS = "training|train|testing|test|validation|valid|val|evaluation|eval|dev"
SPLIT = re.compile(rf"(?<![a-z])({WORDS})|({WORDS})(?![a-z])")
TRAINING = "train", "training"


def parse_split(name: str) -> tuple[str, str]:
    """The split that a name mentions, if any, and its other letters and digits: ("test", "x") for X_test."""
    match = SPLIT.search(name := name.lower())
    return match[0] if match else "", "".join(filter(str.isalnum, SPLIT.sub("", name, 1)))


def choose_split(where: object, splits: Collection[str], train: bool, split: str | None) -> str:
    """The one that is asked for; else the only one; else the training split, or the held-out one."""
    listed = ", ".join(sorted(splits))
    if split is not None:
        if split.lower() not in splits:
            raise InputError(f"{where} has no split {split!r}; it has {listed}.")
        return split.lower()
    fitting = [name for name in splits if len(splits) == 1 or (name in TRAINING) == train]
    if len(fitting) == 1:
        return fitting[0]
    if train:
        raise InputError(f"{where} has the splits {listed}; name the one to learn from `train`, or give it alone.")
    raise InputError(f"{where} has the splits {listed}; choose the one to judge on with --split NAME.")
