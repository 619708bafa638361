import re
from pathlib import Path

import pytest

import feint

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_python_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), {"__name__": __name__})
    assert capsys.readouterr().out


def test_every_attack_and_warning_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    assert codes == set(re.findall(r"^\| `([a-z-]+)`", PAGES["warnings.md"], re.MULTILINE))
    assert all(f"| `{name}` |" in "".join(PAGES.values()) for name in feint.attacks.ATTACKS)
