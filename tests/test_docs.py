"""The manual's examples run, and the links, files, commands and recipe keys that it names exist."""

import re
from pathlib import Path
from unittest import mock

import pytest
import typer

from fastfusion.cli import app
from fastfusion.models.registry import MODELS
from fastfusion.settings import flatten
from fastfusion.training import load_recipe

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUNNABLE = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*former.md")),
    ROOT / "docs/graph-networks.md",
    ROOT / "docs/convert.md",
    ROOT / "docs/multimodal.md",
    ROOT / "docs/recipes.md",
    ROOT / "docs/sampling.md",
    *sorted(ROOT.glob("docs/operators/*.md")),
]


def read(page):
    return page.read_text(encoding="utf-8")


def code(page):
    """The page's fenced, indented and inline code. A command that a backslash continues becomes one line."""
    pieces = re.findall(r"^```(?s:(.*?))^```|^ {4}(.*)|`([^`]+)`", read(page).replace("\\\n", ""), re.M)
    return "\n".join(map("".join, pieces))


def find(pattern, pages=MANUAL, within=read):
    found = [(page, match) for page in pages for match in re.findall(pattern, within(page), re.M)]
    assert found
    return found


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", read(page), flags=re.S | re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


def recipe_keys():
    return {key for recipe in ("maformer", "ctrgcn", "ucfformer") for key in flatten(load_recipe(recipe))}


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run(page):
    examples = re.findall(r"^```python\n(.*?)^```", read(page), re.S | re.M)
    assert examples
    with mock.patch.dict(MODELS):  # an example registers a model
        exec("\n".join(examples), {})


def test_links_lead_somewhere():
    for page, (path, anchor) in find(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", [*MANUAL, ROOT / "CHANGELOG.md"]):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {path}"
        assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = read(ROOT / "README.md").partition("## Documentation")[2].partition("\n## ")[0]
    assert {ROOT / path for path in re.findall(r"\((docs/.*?\.md)\)", table)} == set(MANUAL[1:])


def test_named_source_files_exist():
    for page, path in find(
        r"(?<![\w/.-])((?:fastfusion|kernels|csrc|bench|tests|examples|docs)/[\w/-]*(?:\.py|\.toml|/))(?!\w)"
    ):
        assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_commands_and_their_options_exist():
    commands = typer.main.get_command(app).commands
    for page, (name, arguments) in find(r"(?:^ *|-m )fastfusion ([a-z]+)([^#\n]*)", within=code):
        assert name in commands, f"{page.name}: {name}"
        options = {option for parameter in commands[name].params for option in parameter.opts} | {"--help"}
        assert set(re.findall(r"--[\w-]+", arguments)) <= options, f"{page.name}: {name}{arguments}"


def test_named_recipe_keys_exist():
    keys = recipe_keys() | {"recipe"}  # as `--vary` takes it
    keys |= {key.removeprefix("data.") for key in keys}  # as `inspect` takes them
    for page, key in find(r"(?:--set |--vary |(?<![\w.])(?=(?:model|input|optimizer|data)\.))([a-z_.]+) ?="):
        assert key in keys, f"{page.name}: {key}"


def test_every_recipe_key_is_documented():
    documented = {name for _, name in find(r"[`.](\w+)`")}
    assert {key.rpartition(".")[2] for key in recipe_keys()} <= documented
