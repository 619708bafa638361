"""The setting that the black-box attacks share."""

from typing import Any

from feint.core.settings import setting


def query_steps(usual: int) -> Any:
    return setting(0, f"queries per image; 0 takes the whole budget, or {usual:,} without one")
