import re
from pathlib import Path

import feint

ROOT = Path(__file__).parent.parent


def test_the_python_examples_run(capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {"__name__": __name__})
    assert "| demo | pgd:steps=10 |" in capsys.readouterr().out


def test_every_attack_and_warning_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    assert codes == set(re.findall(r"^\| `([a-z-]+)`", (ROOT / "docs/warnings.md").read_text(), re.MULTILINE))
    assert all(f"| `{name}` |" in (ROOT / "docs/attacks.md").read_text() for name in feint.attacks.ATTACKS)
