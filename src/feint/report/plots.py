"""The report's charts, as SVG. Any text in them is drawn as outlines."""

import io
import itertools

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from feint.report.wording import NORM_NAMES, format_eps
from feint.runs.schema import StoredResult
from feint.runs.tables import Score
from feint.training.state import Metrics

INK, ACCENT, PROVEN, GRID = "#44505f", "#2458c6", "#1d7f4e", "#e4e8ee"


def accuracy_curve(result: StoredResult) -> bytes:
    figure, axes = _canvas()
    eps, accuracy, low, high = zip(*((p.eps, p.accuracy, p.low, p.high) for p in result.curve), strict=True)
    if result.recipe.eps:
        # Nothing is known between the bounds that were tried, so the line only guides the eye.
        axes.plot(eps, accuracy, color=ACCENT, linestyle=":", linewidth=1.2)
        spans = [[max(0, a - b) for a, b in zip(*pair, strict=True)] for pair in ((accuracy, low), (high, accuracy))]
        axes.errorbar(eps, accuracy, spans, fmt="o", color=ACCENT, capsize=3, clip_on=False)
        if len(eps) == 1 or min(b - a for a, b in itertools.pairwise(eps)) > eps[-1] / 12:
            axes.set_xticks(eps, map(format_eps, eps))
    else:
        axes.fill_between(eps, low, high, step="post", color=ACCENT, alpha=0.15, linewidth=0)
        axes.step(eps, accuracy, where="post", color=ACCENT)
    if result.curve[-1].certified is not None:
        proven = [point.certified or 0 for point in result.curve]
        axes.plot([], [], color=ACCENT, label="audited: at most")
        axes.plot(
            eps,
            proven,
            color=PROVEN,
            marker="s" if result.recipe.eps else "",
            markersize=4,
            label="certified: at least",
        )
        axes.fill_between(eps, proven, accuracy, color=PROVEN, alpha=0.1, linewidth=0)
        _legend(axes, 2)
    axes.set(xlabel=f"Size of the perturbation ({NORM_NAMES.get(result.recipe.norm, '')})", ylim=(0, 1))
    axes.set_ylabel("Accuracy" if result.labelled else "Answers kept")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def survivors_curve(result: StoredResult) -> bytes:
    figure, axes = _canvas()
    attacked = sum(result.statuses[status] for status in ("broken", "survived"))
    passes = [0, *itertools.accumulate(stage.passes for stage in result.stages)]
    left = [attacked - broken for broken in (0, *itertools.accumulate(stage.broken for stage in result.stages))]
    axes.plot(passes, left, color=ACCENT, marker="o", markersize=4, clip_on=False)
    axes.set(xlabel="Passes through the model", ylabel="Images still standing", ylim=(0, max(1, attacked) * 1.05))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def success_curves(scores: list[Score]) -> bytes:
    figure, axes = _canvas()
    end = 1.5 * max([10, *(queries for score in scores for queries, _ in score.curve)])
    for score in scores:
        queries, shares = zip((1, 0.0), *score.curve, strict=True)
        axes.step([*queries, end], [*shares, shares[-1]], where="post", label=score.attack)
    axes.set(xscale="log", xlabel="Queries per image", ylabel="Broken", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, len(scores))
    return _svg(figure)


def training_curves(history: list[Metrics], attacker: str) -> bytes:
    figure, axes = _canvas()
    times = [move.epoch + 0.5 * (move.by == "attacker") for move in history]
    axes.plot(times, [move.accuracy for move in history], color=INK, label="clean")
    axes.plot(
        times, [move.attacked for move in history], color=ACCENT, marker="o", markersize=4, label=f"under {attacker}"
    )
    axes.set(xlabel="Epoch", ylabel="Accuracy", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, 2)
    return _svg(figure)


def rho_curve(history: list[Metrics]) -> bytes:
    figure, axes = _canvas()
    axes.plot(*zip(*((move.epoch, move.rho_adv) for move in history), strict=True), color=ACCENT, marker="o")
    axes.set(xlabel="Epoch", ylabel="rho_adv by DeepFool", ylim=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def accuracy_curves(results: list[StoredResult]) -> bytes:
    figure, axes = _canvas()
    for result in results:
        eps, accuracy = zip(*((point.eps, point.accuracy) for point in result.curve), strict=True)
        (line,) = axes.plot(eps, accuracy, marker="o", markersize=4, label=result.recipe.model.replace("$", ""))
        if result.curve[-1].certified is not None:
            proven = [point.certified or 0 for point in result.curve]
            axes.plot(eps, proven, color=line.get_color(), linestyle="--", label="certified")
    axes.set_xticks(eps, map(format_eps, eps))
    axes.set(
        xlabel=f"Size of the perturbation ({NORM_NAMES.get(results[0].recipe.norm, '')})",
        ylabel="Accuracy",
        ylim=(0, 1),
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, len(axes.lines))
    return _svg(figure)


def certified_curve(curve: list[tuple[float, float]]) -> bytes:
    figure, axes = _canvas()
    axes.step(*zip(*curve, strict=True), where="pre", color=PROVEN)
    axes.set(xlabel="Size of the perturbation (L2)", ylabel="Certified accuracy", ylim=(0, 1), xlim=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def _legend(axes: Axes, entries: int) -> None:
    axes.set_position((0.14, 0.16, 0.82, 0.78 - 0.06 * -(-entries // 3)))
    axes.legend(frameon=False, fontsize=9, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))


def _canvas() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.14, 0.16, 0.82, 0.8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    axes.tick_params(colors=INK, labelsize=9)
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    return figure, axes


def _svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with rc_context({"svg.hashsalt": "feint"}):  # the same result gives the same file
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()
