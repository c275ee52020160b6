"""The registry's layers, errors and listing, and the plugin manager."""

# ruff: noqa: F811

import subprocess
import sys
from pathlib import Path

import pytest

from tests.registry.installing import install, write  # noqa: F401
from tests.support import ROOT
from zoo.plugins import InputError
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase
from zoo.registry.fields import ref_kind


def test_later_layers_replace_entries_whole_and_paths_follow_their_file(home, tmp_path):
    write(home / "registry.toml", '[bases.minilm-l6]\nsource = "a/home"\n[bases.mine]\nsource = "./weights"')
    assert read_registry().bases["minilm-l6"].dump() == {"source": "a/home"}
    assert read_registry().bases["mine"].source == str(home / "weights")
    write("registry.toml", (ROOT / "registry.toml").read_text())
    assert read_registry().bases["minilm-l6"].source == "a/home", "a clone's own file is no later layer"
    write("registry.toml", '[bases.minilm-l6]\nsource = "a/here"')
    assert read_registry().bases["minilm-l6"].source == "a/here"
    extra = write(
        "sub/x.toml", '[bases.minilm-l6]\nsource = "a/named"\n[datasets.d]\ntrain = ["rows.jsonl", "starter"]'
    )
    assert read_registry(extra).bases["minilm-l6"].source == "a/named"
    assert read_registry(extra).datasets["d"].train == [str(tmp_path / "sub" / "rows.jsonl"), "starter"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[bases.x]\nsource = "a/b"\nrevison = "1"',
            r"bases\.x: unknown key 'revison'; did you mean 'revision'",
        ),
        ('[base.x]\nsource = "a/b"', "unknown kind 'base'; did you mean 'bases'"),
        ("[bases.x]", r"bases\.x: source: Field required"),
        ("[recipes.x]\nlr = -1", r"recipes\.x: lr: .*got -1"),
        ('[bakeoffs.x.arms.a]\nbase = "b"\nset = { max_row = 1 }', "did you mean 'max_rows'"),
        ('[bakeoffs.x]\narms.a.base = "b"\nrule.incumbent = "aa"', "did you mean 'a'"),
        ('[bakeoffs.x]\narms.a.base = "b"\nrule.bars.ece = "small"', "not a comparison"),
        ('[bakeoffs.x]\narms.a.base = "b"\nseeds = [1, 1]', "each seed once"),
        ("format = 2", "has format 2.*upgrade"),
        ("[bases.x\n", "line 1"),
    ],
)
def test_a_bad_registry_names_the_file_and_the_cause(text, message):
    write("registry.toml", text)
    with pytest.raises(InputError, match=rf"registry\.toml.*{message}"):
        read_registry()


def test_list_and_show(cli):
    listing = cli("list", "--json").json
    assert list(listing) == ["bases", "vision", "recipes", "datasets", "bakeoffs", "candidates"]
    assert listing["bases"]["minicpm5-2b"]["revision"] == "f97400052a43d642bbc6e9975e2397e3ae6a6b52"
    assert cli("list", "recipes", "--json").json.keys() == {"recipes"}
    assert "training shuffles" in cli("show", "qwen3.5-2b").out
    assert cli("show", "gemma-4-e2b", "--json").json["order_free"] is True
    assert "did you mean 'minilm-l6'" in cli("show", "MiniLM-L5", code=2).err
    for kind, entries in listing.items():
        for name in entries:
            assert f'kind = "{kind}"' in cli("show", f"{kind}/{name}").out


def test_a_hub_id_takes_the_plugin_and_revision_of_the_entry_with_its_source():
    found = NamedBase.find("openbmb/MiniCPM5-2B", read_registry())
    assert (found.plugin.name, found.pinned.revision) == (
        "minicpm",
        read_registry().bases["minicpm5-2b"].revision,
    )


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["show", "gemma-4-e2b"], ["plugin", "list"], ["lisst"]]
)
def test_listing_help_and_errors_import_no_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zoo", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (2 if arguments == ["lisst"] else 0)
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_the_core_names_no_family():
    files = list((ROOT / "zoo").rglob("*.py"))
    families = ("qwen", "gemma", "minicpm", "llama", "smollm", "minilm", "bert", "siglip")
    assert len(files) > 50
    assert [
        (path.name, name) for path in files for name in families if name in path.read_text().lower()
    ] == []


def test_broken_plugins_say_why_and_harm_nothing_else(install, cli):
    install("raises", "raise ValueError('no luck')")
    install("lacks", "import absent_library")
    install("misspelt", "from zoo.plugins import hookimpl\n@hookimpl\ndef zoo_laod(): ...")
    listing = cli("plugin", "list", "--json").json
    assert listing["raises"]["error"] == "ValueError: no luck"
    assert "absent_library" in listing["lacks"]["error"]
    assert "zoo_laod" in listing["misspelt"]["error"]
    assert cli("show", "minilm-l6", "--json").json["plugin"] == "bert"


def test_a_base_that_a_broken_plugin_registers_gets_the_cause_and_the_remedy(install, cli):
    install("unrelated", "raise ValueError('no luck')")
    install("lacking", "import absent_library\ndef zoo_registry(): ...")
    for command in (["show", "theirs"], ["train", "--base", "theirs", "--data", "starter", "--name", "m"]):
        message = cli(*command, code=2).err
        assert "'lacking'" in message and "'absent_library'; install the package" in message
        assert "unrelated" not in message


@pytest.mark.parametrize(
    ("text", "kind"),
    {
        "known": "name",
        "knwon": "unknown",
        "": "unknown",
        "x" * 5000: "unknown",
        "org/model-1.5": "hub",
        "known@12ab": "digest",
        "s3://bucket/m@1.tar": "url",
        **dict.fromkeys(["./known", "here/model", "at@home", "out/m.tar", "ROWS.CSV", "a/b/c", "~x"], "path"),
        Path("known"): "path",
    }.items(),
    ids=lambda value: str(value)[:20],
)
def test_a_reference_is_told_by_one_rule(text, kind):
    for folder in ("known", "here/model", "at@home"):
        Path(folder).mkdir(parents=True)
    assert ref_kind(text, ["known"]) == kind


OUTSIDE = """
from pathlib import Path
from zoo.plugins import Readout, Training, hookimpl

@hookimpl
def zoo_registry():
    return Path(__file__).with_name("entries.toml")

@hookimpl
def zoo_options(options):
    return {"targets": ["q_proj"], **options}

@hookimpl
def zoo_readout():
    return Readout(option="last")

@hookimpl
def zoo_training(base):
    return Training(targets=base.options["targets"])
"""


def test_an_outside_plugin_adds_a_base_and_states_only_what_differs(install, cli, checkpoint):
    from zoo.packages.loading import find_model

    entry = f'source = "{checkpoint("llama")}"\nplugin = "outside"\n'
    write("site/entries.toml", f'[bases.good]\n{entry}[bases.bad]\n{entry}options.targets = ["q_proj", "qq"]')
    install("outside", OUTSIDE)
    command = ["train", "--data", "starter", "--set", "max_steps=1", "--layers", 1, "--name", "m", "--base"]
    assert "'qq' matches no linear layer" in cli(*command, "bad", code=2).err
    cli(*command, "good")
    weights = find_model("m").weights
    assert (list(weights.adapter.factors), weights.spec.prompt.option) == (
        ["layers.0.self_attn.q_proj"],
        "last",
    )
    write("site/outside.py", OUTSIDE + "# changed\n")
    assert not cli(*command, "good", "--replace", "--json").json["reused"]
