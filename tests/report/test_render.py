"""The report, the terminal summary and the figure of every kind of stored result."""

import io
import json
import re
import shutil
from pathlib import Path

import matplotlib
import pytest
from matplotlib.figure import Figure
from rich.console import Console

from feint.errors import InputError
from feint.report.render import plot, print_summary, report_html, write_report

STORED = Path(__file__).parents[1] / "stored"
HOSTILE = "<script>[bold]$\\frac$\x1b猫"
NOTED = {"code": "noted", "cause": "The model is random.", "remedy": "EOT was used."}
CUT = {"code": "cut", "cause": "The queries ran out.", "remedy": "Raise them.", "inconclusive": True}
GAP = {"guided": 1, "blind": 4, "low": -4, "high": -2}
LEAK = {"explanation": "own", "eps": 0.1, "budget": 9, "images": 20, "broken": GAP, "queries": GAP, "pixels": GAP}


def original(kind):
    return json.loads((STORED / f"format-1{kind}" / "result.json").read_text())


@pytest.fixture
def stored(tmp_path):
    """A copy of a stored result, with some of its fields changed."""

    def copy(kind="", **changes):
        folder = shutil.copytree(STORED / f"format-1{kind}", tmp_path / "out", dirs_exist_ok=True)
        (folder / "result.json").write_text(json.dumps(original(kind) | changes))
        return folder

    return copy


def summary(folder, width=300):
    print_summary(folder, Console(file=(stream := io.StringIO()), width=width))
    return stream.getvalue()


def shown(folder):
    return " ".join(re.sub("<[^>]*>", " ", report_html(folder).split("<body>")[1]).split())


@pytest.mark.parametrize(
    ("kind", "words", "axis"),
    [
        ("", "falls from 100.0% to 0.0%", "Size of the perturbation (L∞)"),
        ("-compare", "1 attack on 1 model and 5 images", "Queries per image"),
        ("-train", "17 images", "Epoch"),
        ("-certify", "100.0% of 3", "Size of the perturbation (L2)"),
        ("-universal", "1 held-out image", "Fooling rate"),
        ("-explain", "saliency ranks first", "Mean rank (lower is better)"),
    ],
)
def test_every_kind_is_written_printed_and_plotted(stored, kind, words, axis):
    folder = stored(kind)
    page, printed, figure = write_report(folder).read_text(), summary(folder), plot(folder)
    assert words in page and 'id="verdict"' in page and 'id="recipe"' in page and 'id="outcome"' not in page
    assert words in printed and printed.endswith(f"Report: {folder / 'report.html'}\n")
    assert isinstance(figure, Figure) and figure.canvas.manager is None
    assert [axes.get_xlabel() for axes in figure.axes] == [axis]


def test_the_page_does_not_depend_on_the_callers_style(stored):
    first = report_html(folder := stored())
    with matplotlib.rc_context({"font.size": 20, "figure.facecolor": "black"}):
        assert report_html(folder) == first and matplotlib.rcParams["font.size"] == 20


@pytest.mark.parametrize(
    ("kind", "outcome", "changes", "sentence"),
    [
        ("", "FAILED", {"fail_under": 0.5}, "Robust accuracy is 0.0%, which is below the required 50.0%."),
        (
            "-certify",
            "FAILED",
            {"fail_under": 0.8, "certified_accuracy": 0.7996},
            "Certified accuracy is 79.96%, which is below the required 80.00%.",
        ),
        ("-certify", "PASSED", {"fail_under": 1}, "Certified accuracy is 100.0%, which meets the required 100.0%."),
        ("-train", "INCONCLUSIVE", {"warnings": [NOTED, CUT]}, "The queries ran out."),
    ],
)
def test_the_outcome_comes_first(stored, kind, outcome, changes, sentence):
    folder = stored(kind, outcome=outcome, **changes)
    assert summary(folder).startswith(f"{outcome}: {sentence}\n")
    assert shown(folder).startswith(f"{outcome} {sentence} feint")


def test_inconclusive_warnings_are_listed_first(stored):
    folder = stored("-certify", warnings=[NOTED, CUT])
    assert all(text.index("Raise them.") < text.index("EOT was used.") for text in (summary(folder), shown(folder)))


def test_a_run_from_python_shows_no_command_line(stored):
    assert "<pre" not in report_html(stored("-certify", command_line=""))
    assert "<pre" not in report_html(stored(environment=original("")["environment"] | {"command_line": ""}))


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text(stored):
    verdicts = [original("-universal")["verdicts"][0] | {"model": HOSTILE}]
    folder = stored("-universal", verdicts=verdicts, unjudged=[{"name": HOSTILE, "cause": HOSTILE}] * 101)
    page, printed = report_html(folder), summary(folder)
    assert "<script" not in page and 'id="unjudged"' in page and "result.json lists all 101." in page
    assert printed.count("<script>[bold]$\\frac$?猫") == 1 + 2 * 5 and "\x1b" not in printed


def test_only_the_weakest_classes_are_unfolded(stored):
    classes = [{"label": n, "name": f"c{n}", "images": 40, "correct": 40, "robust": 39 - n} for n in range(40)]
    unfolded, folded = report_html(stored(classes=classes)).split("<details>")
    assert re.findall(r"<td>c(\d+)", unfolded) == [str(n) for n in range(39, 9, -1)]
    assert len(re.findall(r"<td>c\d", folded)) == 10


def test_a_comparison_has_its_files_and_a_panel_for_each_model(stored):
    models = ["a/long/path/" * 8, "b", "c"]
    scores = [original("-compare")["scores"][0] | {"model": model} for model in models]
    transfers = [{"attack": "fgsm", "source": a, "judge": b, "images": 4, "rate": 0.25} for a in models for b in models]
    write_report(folder := stored("-compare", scores=scores, transfers=transfers))
    lines = [len((folder / name).read_text().splitlines()) for name in ("comparison.csv", "transfer.csv")]
    assert lines == [4, 10] and "| b | fgsm | 5 | 40.0% |" in (folder / "comparison.md").read_text()
    assert [axes.figure.get_suptitle() for axes in plot(folder).axes] == models
    narrow = summary(folder, width=40)
    assert narrow.count("40.0%") == 3 and narrow.count("25.0%") == 9


def test_an_explanation_plots_its_leak_or_else_its_pictures(stored):
    (axes,) = plot(stored("-explain", ranking=[], leak=LEAK)).axes
    assert [bar.get_width() for bar in axes.patches] == [0.25, 1] * 3
    figure = plot(stored("-explain", ranking=[]))
    assert [axes.get_title() for axes in figure.axes] == ["image", "saliency", "random"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="no chart and no pictures"):
        plot(stored("-explain", ranking=[], gallery=[], counterfactuals=[]))


@pytest.mark.parametrize("draw", [report_html, plot])
def test_a_picture_outside_the_gallery_is_refused(stored, draw):
    with pytest.raises(InputError, match="outside gallery"):
        draw(stored("-explain", ranking=[], gallery=[{"caption": "", "pictures": [["", "../result.json"]]}]))
