from pathlib import Path

from feint.cli import options
from feint.cli.request import Request

EPS = "0,2/255,4/255,6/255,8/255"


def command(out: options.Out = None, device: options.Device = "auto") -> None:
    """Audit three small bundled models on 500 Fashion-MNIST images, offline."""
    from feint.auditing.audit import Audit
    from feint.cli.ending import conclude
    from feint.cli.searching import run_search
    from feint.demo import MODELS
    from feint.io.showcase import explained_by_each

    def request(name: str, out: Path | None) -> Request:
        words = ["audit", f"demo:{name}", "demo:fashion", "--norm", "linf", "--eps", EPS]
        return Request(command="audit", arguments=words, model=words[1], data=words[2], eps=EPS, out=out, device=device)

    first, *others = MODELS
    folder, stored = run_search(request(first, out), Audit(), quiet=True)
    for name in others:
        run_search(request(name, folder / f"demo-{name}"), Audit(), quiet=True)
        stored.companions.append(f"demo-{name}")
    stored.strips = explained_by_each(folder, device)
    conclude(folder, stored)
