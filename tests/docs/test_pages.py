"""The manual agrees with the code. test_docs_commands.py runs its blocks."""

import re
import runpy

import pytest
import typer

from tests.manual import PAGES, anchors, snippets, spans
from tests.support import ROOT
from zoo.cli import app
from zoo.registry import read_registry
from zoo.registry.schema import ENTRY_TYPES

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate.py"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("name", GENERATOR["PAGES"])
def test_a_reference_is_up_to_date(name):
    written = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert written == GENERATOR["PAGES"][name](), "run `python docs/generate.py`"


@pytest.mark.parametrize("kind", ENTRY_TYPES)
def test_the_reference_has_every_key(kind):
    page, schema = GENERATOR["registry_page"](), ENTRY_TYPES[kind].model_json_schema()
    keys = {key for table in (schema, *schema.get("$defs", {}).values()) for key in table["properties"]}
    assert f"`[{kind}.NAME]`" in page and [key for key in keys if f"\n| `{key}` |" not in page] == []


@each_page
def test_links_lead_to_files_and_headings(page):
    targets = [span.attrs["href"] for span in spans(page, "link_open")]
    targets += [span.attrs["src"] for span in spans(page, "image")]
    broken = []
    for target in (link for link in targets if "://" not in link):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {span.attrs["href"] for span in spans(PAGES[0], "link_open")}
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= linked


@each_page
def test_commands_options_and_files_that_the_text_names_exist(page):
    commands = dict(GENERATOR["commands"](typer.main.get_command(app)))
    for text in (span.content for span in spans(page, "code_inline")):
        for path in re.findall(r"\b(?:tests|examples|docs|bases|vision|formats)/[\w./-]+\.\w+", text):
            assert (ROOT / path).exists(), text
        if not text.startswith("zoo "):
            continue
        name, words = "zoo", text.split()[1:]
        while hasattr(commands[name], "commands") and words and words[0][0].islower():
            name += f" {words.pop(0)}"
        options = {
            option for param in commands[name].params for option in (*param.opts, *param.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= {*options, "--help"}, text


def test_the_tree_holds_real_files_and_every_folder_of_the_core():
    (tree,) = (
        snippet.text for snippet in snippets(ROOT / "docs" / "architecture.md") if "\nzoo/ " in snippet.text
    )
    parts, listed = [], set()
    for indent, name in re.findall(r"(?m)^( *)(\S+)", tree):
        parts[len(indent) // 2 :] = [name]
        listed.add(ROOT.joinpath(*parts))
    assert [path for path in listed if not path.exists()] == []
    assert {path.parent for path in ROOT.glob("zoo/*/__init__.py")} <= listed


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_each_example_is_a_bakeoff_of_known_bases(path):
    registry = read_registry(path)
    assert {arm.base for arm in registry.bakeoffs[path.stem].arms.values()} <= registry.bases.keys()
