"""report.html: one file that needs no other and runs no script."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint.core.files import write_whole
from feint.errors import InputError
from feint.report import wording
from feint.runs.schema import RunFile


def render(folder: Path, template: str, result: RunFile, **values: object) -> None:
    def picture(name: str) -> str:
        if Path(name).name != name:
            raise InputError(f"{folder / 'result.json'} is damaged: it names a picture outside gallery/.")
        return inline("image/png", (folder / "gallery" / name).read_bytes())

    values["gallery_picture"] = picture
    pages = Environment(loader=PackageLoader("feint.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters.update(percent=wording.percent, eps=wording.format_eps, thousands="{:,}".format)
    write_whole(
        folder / "report.html", pages.get_template(template).render(result=result, recipe=result.recipe, **values)
    )


def inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
