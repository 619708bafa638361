import itertools
import re
import sys
from types import SimpleNamespace

import pytest
from toys import linear

import feint

CALLS = {
    "audit": lambda *inputs, **options: feint.audit(*inputs, eps=1e-4, effort="quick", **options),
    "attack": lambda *inputs, **options: feint.attack(*inputs, "pgd:steps=20", eps=1e-4, **options),
    "square": lambda *inputs, **options: feint.attack(*inputs, "square", eps=1e-4, queries=100, **options),
    "universal": lambda *inputs, **options: feint.universal(*inputs, "sga:steps=8", **options),
    "train": lambda *inputs, **options: feint.train(*inputs, "fgsm", epochs=2, batch=2, **options),
    "certify": lambda *inputs, **options: feint.certify(*inputs, sigma=1e-4, samples=4000, batch_size=500, **options),
}


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    """Every interval has passed whenever the clock is read."""
    monkeypatch.setattr("time.monotonic", itertools.count(0, 20).__next__)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.mark.parametrize("name", CALLS)
def test_a_log_gets_plain_lines_that_move_within_one_block(capsys, name):
    CALLS[name](*linear())
    printed = capsys.readouterr()
    lines = [re.fullmatch(r"([\w-]+): (\d+)% after [\d,]+ s", line) for line in printed.err.splitlines()]
    shares = [int(line[2]) for line in lines if line[1] == lines[0][1]]
    assert shares == sorted(shares) and shares[-1] == 100 and len({*shares} - {0, 100}) >= 3 and not printed.out


@pytest.mark.parametrize("name", CALLS)
def test_it_can_be_turned_off(capsys, name):
    CALLS[name](*linear(), progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_notebook_gets_a_bar_in_html_that_is_cleared_at_the_end(monkeypatch):
    shown = []
    display = SimpleNamespace(HTML=str, display=lambda first, display_id: SimpleNamespace(update=shown.append))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(display=display))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    CALLS["attack"](*linear())
    assert shown[-1] == "" and "100%" in shown[-2]._repr_mimebundle_([], [])["text/html"]


def test_a_terminal_gets_a_bar_and_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    CALLS["attack"](*linear())
    printed = capsys.readouterr().err
    assert len(set(re.findall(r"(\d+)%", printed))) > 3 and printed.rfind("\x1b[?25h") > printed.rfind("\x1b[?25l") >= 0
