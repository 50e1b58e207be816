"""Writes the table of families in docs/models.md from the registry: python -m tests.models.manual"""

import re
from pathlib import Path

from plait.models.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_HEADING = "| GGUF architecture | `model_type` | Notes | Checked on real weights |\n|---|---|---|---|\n"


def current():
    """The page as it should be."""
    rows = [
        f"| `{name}` | {', '.join(dict.fromkeys(f'`{source.model_type}`' for source in family.sources))} "
        f"| {family.notes} | {', '.join(family.checked)} |\n"
        for name, family in sorted(FAMILIES.items(), key=lambda item: (not item[1].causal, item[0]))
    ]
    before, after = re.split(re.escape(_HEADING) + r"(?:\|.*\n)*", PAGE.read_text(encoding="utf-8"))
    return "".join([before, _HEADING, *rows, after])


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8", newline="\n")
