"""The docs against the schema, and against each other."""

import re
import runpy
from pathlib import Path

import pytest

from trainer.config.compose import CONF, DEFAULTS, flatten
from trainer.config.data import Source
from trainer.data.read.columns import NAMES

ROOT = Path(__file__).parents[2]
GENERATOR = runpy.run_path(str(ROOT / "docs/keys.py"))
KEYS = dict(flatten(DEFAULTS))
FENCED = re.compile(r"^```.*?^```", re.S | re.M)
each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def unknown_overrides(text):
    """A mapping, such as `model.overrides`, takes any key below it."""
    mappings = tuple(f"{key}." for key, default in KEYS.items() if default == {})
    shown = re.findall(r"(?<![\w./-])([a-z_]+(?:\.\w+)+)=", text)
    return [key for key in shown if key not in KEYS and not key.startswith(mappings)]


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == GENERATOR["page"](), "Run `python docs/keys.py`."


def test_the_key_reference_lists_every_key():
    assert set(re.findall(r"^\| `([\w.]+)` \|", GENERATOR["page"](), re.M)) == {*KEYS, *Source.model_fields}


def test_the_meanings_are_those_of_todays_keys_and_fit_a_table_cell():
    sections = {name or "Top level": each for name, each in GENERATOR["sections"]().items()}
    for title, section in (sections | {GENERATOR["SOURCE"]: Source}).items():
        meanings = GENERATOR["MEANINGS"][title]
        assert set(meanings) == set(GENERATOR["own_keys"](section))
        assert [key for key, text in meanings.items() if not re.fullmatch(r"[^\n|]+", text)] == []


def test_the_described_column_names_are_those_that_are_read():
    for key, description in GENERATOR["MEANINGS"]["data.columns"].items():
        assert tuple(re.findall(r"`(\w+)`", description.partition("Unset:")[2])) == NAMES.get(key, ())


def test_every_experiment_is_listed():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "memory.md"))
    assert [path.stem for path in (CONF / "exp").glob("*.yaml") if f"`{path.stem}`" not in text] == []


@each_page
def test_relative_links_resolve(page):
    assert broken_links(page) == []


@each_page
def test_overrides_name_real_keys(page):
    text = page.read_text()
    if page.name == "performance.md":  # it times the error for this typo
        text = text.replace("optim.lrr=", "")
    assert unknown_overrides(text) == []


def test_the_checks_find_mistakes(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`: c\n```\n# Comment\n```\n[1](#a-b-c) [2](page.md#comment) [3](gone.md) [4](https://x.y)")
    assert broken_links(page) == ["page.md#comment", "gone.md"]
    command = "`optim.lr=1 optim.lrr=1 'optm.lr=1' +data.template_args.x=1 data.columns.promt=x`"
    assert unknown_overrides(command) == ["optim.lrr", "optm.lr", "data.columns.promt"]
