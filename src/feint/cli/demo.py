import typer

from feint.cli import options
from feint.cli.request import Request


def command(context: typer.Context, out: options.Out = None, device: options.Device = "auto") -> None:
    """Audit a small bundled model on 500 Fashion-MNIST images, offline."""
    from feint.auditing.audit import Audit
    from feint.cli.running import run

    eps = "0,2/255,4/255,6/255,8/255"
    words = ["audit", "demo:standard", "demo:fashion", "--norm", "linf", "--eps", eps]
    run(
        Request(command="audit", arguments=words, model=words[1], data=words[2], eps=eps, out=out, device=device),
        Audit(),
    )
