"""The options that the commands have in common, each declared once."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import typer

from feint.cli import options

READING = "limit", "seed", "root", "split", "pixel_range", "device"
LOADING = "out", *READING, "weights", "weights_key", "mean", "std", "size", "classes"
JUDGING = *LOADING, "batch_size", "allow_chance"
SEARCHING = "norm", "eps", "queries", "access", *JUDGING, "precision", "workers", "ray_address"


@dataclass(frozen=True, kw_only=True)
class Request:
    command: str
    arguments: list[str]  # as they were typed
    unknown: list[str] = field(default_factory=list)  # the words that are left for an attack or a method
    model: options.Model = ""
    data: options.Data = ""
    norm: options.Norm = "linf"
    eps: options.Eps = None
    target: options.Target = None
    queries: options.Queries = None
    access: options.Access = "gradients"
    surrogate: options.Surrogates = None
    holdout: options.Holdout = "20%"
    test: options.Test = None
    out: options.Out = None
    fail_under: options.FailUnder = None
    save_images: options.SaveImages = False
    limit: options.Limit = None
    seed: options.Seed = 0
    root: options.Root = None
    split: options.Split = None
    pixel_range: options.PixelRange = None
    weights: options.Weights = None
    weights_key: options.WeightsKey = None
    mean: options.Mean = None
    std: options.Std = None
    size: options.Size = None
    classes: options.Classes = None
    device: options.Device = "auto"
    precision: options.Precision = "auto"
    batch_size: options.BatchSize = None
    allow_chance: options.AllowChance = False
    workers: options.Workers = None
    ray_address: options.RayAddress = None

    @property
    def settings(self) -> dict[str, str]:
        return options.own_settings(self.unknown, self.model, self.data)


def takes(*shared: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a Typer command of `function(request, its own parameters)`, with these fields of the request as options.

    A parameter of its own that is named like a field replaces that option, and fills the field.
    """
    fields, keyword = {each.name: each for each in dataclasses.fields(Request)}, inspect.Parameter.KEYWORD_ONLY

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = {name: each for name, each in inspect.signature(function).parameters.items() if name != "request"}
        added = [
            inspect.Parameter(name, keyword, default=fields[name].default, annotation=fields[name].type)
            for name in shared
            if name not in own
        ]

        def command(context: typer.Context, **values: Any) -> None:
            common = {name: value for name, value in values.items() if name in fields}
            request = Request(command=context.info_name or "", arguments=context.obj, unknown=context.args, **common)
            function(request, **{name: values[name] for name in own})

        parameters = [inspect.signature(command).parameters["context"], *own.values(), *added]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__doc__ = function.__doc__
        return command

    return decorate
