"""Tables of text, with the headings as their first row."""

import re

Table = list[list[str]]


def markdown_table(table: Table, names: int = 1) -> str:
    """The first `names` columns are set to the left, and the others to the right."""
    rows = [[re.sub(r"([\\|<>\[\]*`_&])", r"\\\1", " ".join(cell.split())) for cell in row] for row in table]
    rows.insert(1, [*["---"] * names, *["---:"] * (len(table[0]) - names)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
