"""A clone with no symbolic links, as Windows makes it, works where it is and installs by each route."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT

PARTS = ["zoo", "plugins", "bases", "vision", "formats", "parts", "registry.toml", "datasets.toml"]
OWN_PATH = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    environment = {**OWN_PATH, "ZOO_HOME": os.environ.get("ZOO_HOME", "")}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    origin, clone = tmp_path_factory.mktemp("origin"), tmp_path_factory.mktemp("clone")
    for name in (*PARTS, "lite", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, origin / name, True, shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, origin)
    author = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "t"]):
        run("git", *arguments, cwd=origin)
    run("git", "clone", "-c", "core.symlinks=false", origin, clone)
    return clone


class Environment:
    """A new virtual environment. It borrows this one's libraries, and so needs no download."""

    def __init__(self, folder):
        venv.create(folder)
        paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
        self.site, self.scripts = Path(paths["purelib"]), Path(paths["scripts"])
        (self.site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *target):
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
        run(self.scripts / "python", "-m", "pip", "install", *offline, *target)

    def zoo(self, *arguments):
        return run(self.scripts / "zoo", *arguments)


@pytest.mark.parametrize("route", ["folder", "git", "editable", "lite", "lite-git"])
def test_an_installed_copy_is_whole_and_adds_one_top_level_name(tmp_path, clone, route):
    new = Environment(tmp_path / "venv")
    targets = {"folder": [clone], "git": [f"git+{clone.as_uri()}"], "editable": ["-e", clone]}
    targets |= {"lite": [clone / "lite"], "lite-git": [f"git+{clone.as_uri()}#subdirectory=lite"]}
    new.install(*targets[route])

    assert {path.name for path in new.site.iterdir() if path.suffix not in (".pth", ".dist-info")} == {"zoo"}
    shown = json.loads(new.zoo("show", "qwen3.5-2b", "--json"))
    source = clone if route == "editable" else new.site / "zoo"
    assert (Path(shown["file"]), shown["order_free"]) == (source / "registry.toml", False)
    plugins = json.loads(new.zoo("plugin", "list", "--json"))
    assert {"gemma", "graft", "strands"} <= {name for name, facts in plugins.items() if not facts["error"]}
    new.zoo("plugin", "new", "mine")
    assert "zoo_load" in (tmp_path / "zoo-mine" / "zoo_mine" / "__init__.py").read_text()


def test_a_clone_imports_its_own_files_with_no_install(clone):
    program = "import zoo.bases.qwen as qwen, zoo; print(qwen.__file__); print(zoo.show('quick')['file'])"
    found = run(sys.executable, "-c", program, cwd=clone).splitlines()
    assert list(map(Path, found)) == [clone / "bases" / "qwen.py", clone / "registry.toml"]
