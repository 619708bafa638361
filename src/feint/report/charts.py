"""The charts. Each is drawn on axes that it is given, and nothing here uses pyplot."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from feint.report.page import NORM_NAMES, Chart, format_eps, printable
from feint.runs.schema import StoredResult, StoredTraining, Strip
from feint.runs.tables import Score

INK, ACCENT, PALE, PROVEN, GRID = "#44505f", "#2458c6", "#aab4c2", "#1d7f4e", "#e4e8ee"


class NotebookFigure(Figure):
    """A notebook shows a plain Figure only after pyplot has loaded its inline backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(stream := io.BytesIO(), format="png")
        return stream.getvalue()


def figure(charts: Sequence[Chart], captioned: bool = True) -> Figure:
    """Two charts to a row. The margins are fixed, since a layout engine would draw everything twice."""
    rows, columns = math.ceil(len(charts) / 2), min(2, len(charts))
    whole = NotebookFigure(figsize=(5.2 * columns, 3.3 * rows))
    for chart, panel in zip(charts, whole.subfigures(rows, columns, squeeze=False).flat, strict=False):
        axes = panel.add_subplot(axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(INK)
        axes.tick_params(colors=INK, labelsize=9)
        axes.grid(color=GRID)
        chart.draw(axes)
        if lines_above := math.ceil(len(axes.get_legend_handles_labels()[0]) / 3):
            axes.legend(frameon=False, fontsize=9, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
        if captioned and chart.caption:
            panel.suptitle(_literal(chart.caption), fontsize=10)
            lines_above += 1
        axes.set_position((0.14, 0.16, 0.82, max(0.2, 0.79 - 0.06 * lines_above)))
    return whole


def svg(chart: Chart) -> bytes:
    """The same result gives the same file, whatever style the caller has set. Text is drawn as outlines."""
    style = {key: value for key, value in matplotlib.rcParamsDefault.items() if not key.startswith("backend")}
    with matplotlib.rc_context(style | {"svg.hashsalt": "feint"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside the chart has the name in full
        drawn = figure([chart], captioned=False)
        drawn.savefig(stream := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def pictures(strips: Sequence[Strip], read: Callable[[str], bytes]) -> Figure:
    columns = max(len(strip.pictures) for strip in strips)
    whole = NotebookFigure(figsize=(1.4 * max(3, columns), 1.7 * len(strips)))
    for strip, panel in zip(strips, whole.subfigures(len(strips), squeeze=False).flat, strict=True):
        panel.supxlabel(_literal(strip.caption), fontsize=9, y=0.05)
        for column, (caption, name) in enumerate(strip.pictures):
            axes = panel.add_axes((column / columns, 0.17, 1 / columns, 0.68))
            axes.imshow(imread(io.BytesIO(read(name))), cmap="gray", vmin=0, vmax=1)
            axes.set_title(_literal(caption), fontsize=8, pad=3)
            axes.set_axis_off()
    return whole


def accuracy(result: StoredResult, axes: Axes) -> None:
    eps, shares, low, high = zip(*((p.eps, p.accuracy, p.low, p.high) for p in result.curve), strict=True)
    if result.recipe.eps:
        # Nothing is known between the bounds that were tried, so the line only guides the eye.
        axes.plot(eps, shares, color=ACCENT, linestyle=":", linewidth=1.2)
        spans = [[max(0, a - b) for a, b in zip(*pair, strict=True)] for pair in ((shares, low), (high, shares))]
        axes.errorbar(eps, shares, spans, fmt="o", color=ACCENT, capsize=3, clip_on=False)
    else:
        axes.fill_between(eps, low, high, step="post", color=ACCENT, alpha=0.15, linewidth=0)
        axes.step(eps, shares, where="post", color=ACCENT)
    if result.curve[-1].certified is not None:
        proven, marker = [point.certified or 0 for point in result.curve], "s" if result.recipe.eps else ""
        axes.plot([], [], color=ACCENT, label="audited (upper bound)")
        axes.plot(eps, proven, color=PROVEN, marker=marker, markersize=4, label="certified (lower bound)")
        axes.fill_between(eps, proven, shares, color=PROVEN, alpha=0.1, linewidth=0)
    _eps_against_accuracy(result, axes)


def accuracies(results: Sequence[StoredResult], axes: Axes) -> None:
    for result in results:
        eps, shares, proven = zip(*((p.eps, p.accuracy, p.certified or 0) for p in result.curve), strict=True)
        (line,) = axes.plot(eps, shares, marker="o", markersize=4, label=_literal(result.recipe.model))
        if result.curve[-1].certified is not None:
            axes.plot(eps, proven, color=line.get_color(), linestyle="--", label="certified")
    _eps_against_accuracy(results[0], axes)


def survivors(result: StoredResult, axes: Axes) -> None:
    attacked = result.statuses["broken"] + result.statuses["survived"]
    passes = [0, *itertools.accumulate(stage.passes for stage in result.stages)]
    left = [attacked - broken for broken in (0, *itertools.accumulate(stage.broken for stage in result.stages))]
    axes.plot(passes, left, color=ACCENT, marker="o", markersize=4, clip_on=False)
    axes.set(xlabel="Passes through the model", ylabel="Images not yet broken", ylim=(0, max(1, attacked) * 1.05))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def success(scores: Sequence[Score], axes: Axes) -> None:
    end = 1.5 * max([10, *(queries for score in scores for queries, _ in score.curve)])
    for score in scores:
        queries, shares = zip((1, 0.0), *score.curve, strict=True)
        axes.step([*queries, end], [*shares, shares[-1]], where="post", label=_literal(score.attack))
    axes.set_xscale("log")
    _shares(axes, "Queries per image", "Success rate", top=1.02)


def training(result: StoredTraining, attacker: str, axes: Axes) -> None:
    points = ((m.epoch + 0.5 * (m.by == "attacker"), m.accuracy, m.attacked) for m in result.history)
    epochs, clean, attacked = zip(*points, strict=True)
    axes.plot(epochs, clean, color=INK, label="clean")
    axes.plot(epochs, attacked, color=ACCENT, marker="o", markersize=4, label=f"under {attacker}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _shares(axes, "Epoch", "Accuracy", top=1.02)


def rho(result: StoredTraining, axes: Axes) -> None:
    axes.plot(*zip(*((m.epoch, m.rho_adv) for m in result.history), strict=True), color=ACCENT, marker="o")
    axes.set(xlabel="Epoch", ylabel="rho_adv by DeepFool", ylim=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def certified(curve: Sequence[tuple[float, float]], axes: Axes) -> None:
    axes.step(*zip(*curve, strict=True), where="pre", color=PROVEN)
    axes.set_xlim(0)
    _shares(axes, "Size of the perturbation (L2)", "Certified accuracy")


def bars(label: str, series: Sequence[str], rows: Sequence[tuple[str, Sequence[float]]], axes: Axes) -> None:
    """One bar for each row, or a pair of shares. The row's name stands above them, where a long one has room."""
    for row, (name, values) in enumerate(rows):
        axes.annotate(_literal(name), (0, row), (3, 2), textcoords="offset points", fontsize=9)
        height = 0.45 / len(values)
        for place, (value, kind, color) in enumerate(zip(values, series, (ACCENT, PALE), strict=False)):
            axes.barh(row + place * height, value, height, align="edge", color=color, label="" if row else kind)
    axes.set(xlabel=label, yticks=[], xlim=(0, max(1, axes.get_xlim()[1])), ylim=(len(rows) - 0.3, -0.5))
    if len(series) == 2:
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _eps_against_accuracy(result: StoredResult, axes: Axes) -> None:
    eps, norm = [point.eps for point in result.curve], NORM_NAMES.get(result.recipe.norm, "")
    if result.recipe.eps and all(b - a > eps[-1] / 12 for a, b in itertools.pairwise(eps)):
        axes.set_xticks(eps, map(format_eps, eps))
    _shares(axes, f"Size of the perturbation ({norm})", "Accuracy" if result.labelled else "Answers kept")


def _shares(axes: Axes, xlabel: str, ylabel: str, top: float = 1) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, top))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _literal(text: str) -> str:
    """Matplotlib would read what stands between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")
