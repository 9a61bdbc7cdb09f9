"""What the manual says exists. `make docs` runs its examples, and checks its links."""

import json
import re
import tomllib
from pkgutil import resolve_name

import pytest
import reference
import typer
import yaml
from pages import DOCS, blocks

import skysieve
from skysieve.cli import app
from skysieve.config.reading import parse_config

ROOT = DOCS.parent
BLOCKS = [b for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))] for b in blocks(page)]
SURVEY = {"kind": "survey", "survey": "des-y3", "nside": 64}
ARRAYS = {"kind": "arrays", "fields": "x.npy", "parameters": "x.txt"}


@pytest.mark.parametrize("block", [b for b in BLOCKS if b.language == "toml"], ids=str)
def test_a_toml_block_is_valid_once_completed(block):
    data = tomllib.loads(block.text)
    given = data.get("simulations", {})
    if "kind" not in given:
        data["simulations"] = (ARRAYS if "geometry" in data else SURVEY) | given
    if data["simulations"]["kind"] in ("arrays", "function"):
        data.setdefault("geometry", {"kind": "vector"})
        data.setdefault("priors", {"a": {"uniform": [0, 1]}})
    parse_config(data, block.page)


def test_every_command_has_the_options_shown():
    commands = typer.main.get_command(app).commands
    shown = [words for block in BLOCKS for words in block.commands if words[0] == "skysieve"]
    for _, name, *arguments in shown:
        commands[name].make_context(name, arguments)
    assert len(shown) > 10


def test_the_papers_table_names_code_and_tests_that_exist():
    sources = "".join(p.read_text(encoding="utf-8") for p in (ROOT / "tests").glob("test_*.py"))
    lines = (DOCS / "papers.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split("|")[3:5] for line in lines if line.startswith(("| CAMELS", "| DES"))]
    for code, tests in rows:
        assert "`" in code and ("`" in tests or tests.strip() == "none")
        for name in re.findall("`(.+?)`", code):
            resolve_name(f"skysieve.{name}")
        for name in re.findall("`(.+?)`", tests):
            assert f"\ndef {name}(" in sources, name
    assert len(rows) > 40


def test_every_key_is_described():
    keys = "\n".join(reference.keys())
    assert '| `route` | `"auto"`, `"flow"`, `"likelihood"` | `"auto"` |' in keys
    assert "| `skies` | integer (≥ 1, ≤ 1,000) | `1` |" in keys


def test_the_api_lists_every_public_name_under_its_own_module():
    listed = re.findall(r"^::: (.*)$", (DOCS / "api.md").read_text(encoding="utf-8"), re.M)
    public = {f"{getattr(skysieve, name).__module__}.{name}" for name in skysieve.__all__}
    assert set(listed) == public | {"skysieve.figures"}


def test_contributing_follows_a_field_in_under_15_lines_of_code_that_exists():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    section = text.partition("## One field")[2].partition("\n## ")[0]
    assert 5 < len(section.splitlines()) < 15
    names = re.findall(r"`(\w+(?:\.\w+)+)`", text)
    for name in set(names) - {"results.json", "mkdocs.yml"}:
        resolve_name(f"skysieve.{name}")
    assert len(names) > 15


def test_every_example_that_the_manual_names_exists():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    named = set(re.findall(r"examples/\w+\.\w+", text))
    assert named and not [name for name in named if not (ROOT / name).is_file()]


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_manual_lead_somewhere(name):
    for target in re.findall(r"\]\(([^)#]+)", (ROOT / name).read_text(encoding="utf-8")):
        assert (ROOT / target).is_file(), target


def test_the_notebook_has_no_outputs():
    cells = json.loads((DOCS / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_citation_has_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == skysieve.__version__
