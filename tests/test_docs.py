import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNABLE = [
    ROOT / "README.md",
    *ROOT.glob("docs/*former.md"),
    ROOT / "docs/multimodal.md",
    *sorted(ROOT.glob("docs/operators/*.md")),
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run(page):
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert examples
    exec("\n".join(examples), {})


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
