"""How large an input may be. docs/data.md states each limit."""

from pathlib import Path

from feint.errors import InputError

MEGABYTE = 2**20
MOST_PIXELS = 80_000_000
MOST_IMAGES = 10_000_000
MOST_TEXT_BYTES = 256 * MEGABYTE
MOST_IMAGE_BYTES = 512 * MEGABYTE
MOST_BYTES_AT_ONCE = 2048 * MEGABYTE  # of images that are stored in one piece


def require_size(what: object, size: int, most: int) -> None:
    if size > most:
        raise InputError(f"{what} has {size / MEGABYTE:,.0f} MB, over the limit of {most // MEGABYTE:,} MB.")


def require_count(what: object, images: int) -> None:
    if images > MOST_IMAGES:
        raise InputError(f"{what} has {images:,} images, over the limit of {MOST_IMAGES:,}.")


def read_text(path: Path) -> str:
    require_size(path, path.stat().st_size, MOST_TEXT_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8.") from error
