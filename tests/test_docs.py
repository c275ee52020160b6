"""The manual agrees with the code."""

import json
import re

import pytest
from support import ROOT

from zoo.registry import read_registry
from zoo.registry.recipes import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_table_is_the_schema():
    page = (ROOT / "docs" / "recipes.md").read_text()
    for key, field in Settings.model_fields.items():
        default = "" if field.default in (None, []) else f"`{json.dumps(field.default)}`"
        assert f"| `{key}` | {default} | {field.description} |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_each_example_is_a_bakeoff_of_known_bases(path):
    registry = read_registry(path)
    assert {arm.base for arm in registry.bakeoffs[path.stem].arms.values()} <= registry.bases.keys()
