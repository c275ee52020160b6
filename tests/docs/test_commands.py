"""Each page's blocks, in order, as its reader would run them; but on tiny models, and for two steps a stage.

A `text` block is a picture. A TOML block that opens with `# NAME.toml` is saved under that name.
A comment `# exits with N` is checked.
"""

import argparse
import glob
import io
import json
import re
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import httpx
import pytest
import tomlkit
import typer
from huggingface_hub import constants

from tests.manual import PAGES, snippets
from tests.manual_files import write_stand_ins
from tests.support import wait_for
from zoo.cli import app
from zoo.cli.common import parse_settings
from zoo.data.rows import read_rows
from zoo.data.tables.questions_file import read_questions
from zoo.registry import read_registry
from zoo.registry.fields import validated
from zoo.registry.schema import Arm
from zoo.serving import server
from zoo.training import config

NOT_RUN = {
    r"python3 -m venv |\. \.venv/|(\S+/)?pip install ": "installs packages; test_install.py installs the project",
    r"docker ": "needs a container engine; test_lite.py builds and serves what the image holds",
    r"npm |node ": "needs Node's packages; test_lite.py runs the example",
    r"(python -m )?pytest\b": "runs tests",
    r"python benchmarks/gpu.py": "takes minutes; test_bench.py runs its parts",
    r"zoo bench\b": "takes minutes; test_bench.py runs it",
    r"zoo push \S+ s3://": "needs S3; test_sharing.py pushes to a mock",
    r".* --executor ray": "needs a cluster; test_ray.py starts one",
    r"torchrun |accelerate launch ": "needs GPUs; test_parallel.py launches two CPU processes",
    r"zoo plugin check facebook/bart-base$|zoo bakeoff .* facebook/bart-base ": (
        "needs the example installed; test_plugin_tools.py does that, and runs both commands"
    ),
    r"zoo .* (--head |head=)distance": "needs the example installed; tests/plugins/test_tools.py does that",
    r"jevbench ": "sends hundreds of requests; test_serving.py runs the kit",
    r"python -m decision_index ": "needs that kit, which is not a dependency",
}
"""By how the command starts. Any `zoo` command among these is still parsed."""
MODELS = {
    "bakeoffs.md": {"support-2026": "bert"},
    "families.md": {"laya": "bert", "opendecider-nano": "llama"},
    "images.md": {"my-text-model": "qwen"},
    "untrained.md": {"bart-large-mnli": "llama"},
    **{
        f"{page}.md": {"support": "llama"}
        for page in ("deploying", "metrics", "packages", "report", "serving")
    },
}
"""Those that a page takes for granted."""
ADDRESS = "http://127.0.0.1:8000"
SHORT = {"epochs": None, "max_steps": 2, "rows_per_step": 4, "tokens_per_step": None}


def reasons(snippet):
    return [start for start in NOT_RUN if snippet.language == "sh" and re.match(start, snippet.text)]


def parse(words):
    """As the real command would, up to the moment that it starts work."""
    command, name = typer.main.get_command(app), "zoo"
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    given = command.make_context(name, list(words)).params
    pairs = next((given[option.name] for option in command.params if "--set" in option.opts), ())
    validated(Arm, {"base": "any", "set": parse_settings(pairs)})


def is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


class Reader:
    def __init__(self, cli, monkeypatch, stack):
        self.cli, self.patch, self.stack = cli, monkeypatch, stack
        self.url, self.module = None, ModuleType("page")

    def follow(self, snippet):
        if reasons(snippet):
            words = snippet.command
            return parse(words[words.index("zoo") + 1 :]) if "zoo" in words else None
        if ADDRESS in snippet.text:
            assert self.url, "the page has started no server"
            snippet = snippet._replace(text=snippet.text.replace(ADDRESS, self.url))
        languages = {"sh": self.shell, "python": self.python, "toml": self.toml, "json": self.json}
        if snippet.language != "text":
            languages[snippet.language](snippet)

    def shell(self, snippet):
        program, *words = snippet.command
        words = [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else [word])]  # noqa: PTH207
        if program == "curl":
            return self.curl(words)
        assert program == "zoo", "run it here, or give the reason in NOT_RUN"
        code = re.search(r"# exits with (\d)", snippet.text)
        with self.patch.context() as patch:
            patch.setattr("sys.stdin", io.StringIO("y\n"))
            patch.setattr(server, "Server", self.serve)
            for name, value in snippet.variables.items():
                patch.setenv(name, value)
            self.cli(*words, code=int(code[1]) if code else 0)

    def serve(self, models, *, port, real=server.Server, **options):
        """On a free port and in a thread, until the page ends."""
        server = real(models, port=0, **options)
        thread = threading.Thread(target=server.run)

        def start():
            thread.start()
            self.stack.callback(thread.join)
            self.stack.callback(server.stop)
            wait_for(lambda: is_up(server.url), 60)

        self.url = server.url
        return argparse.Namespace(run=start)

    def curl(self, words):
        parser = argparse.ArgumentParser()
        for name in ("url", "-H", "-d"):
            parser.add_argument(name)
        given = parser.parse_args(words)
        assert given.url.startswith(f"{self.url}/")
        reply = httpx.post(
            given.url, headers=[given.H.split(": ")], content=given.d, trust_env=False, timeout=60
        )
        assert reply.json()["answers"].keys() == json.loads(given.d)["questions"].keys()

    def python(self, snippet):
        """A block of hooks is the module `zoo_bart`, and a block's tests are called."""
        module = self.module
        if "@hookimpl" in snippet.text:
            module = ModuleType("zoo_bart")
            module.__file__ = str(Path("zoo_bart.py").absolute())
            Path(module.__file__).write_text(snippet.text)
            self.patch.setitem(sys.modules, module.__name__, module)
        exec(snippet.text, vars(module))
        for name in re.findall(r"def (test_\w+)", snippet.text):
            getattr(module, name)(Path(tempfile.mkdtemp(dir=Path.cwd())))

    def toml(self, snippet):
        name = re.match(r"# (\S+\.toml)\n", snippet.text)
        path = Path(name[1] if name else "block.toml")
        path.write_text(snippet.text)
        (read_questions if path.name == "questions.toml" else read_registry)(path)

    def json(self, snippet):
        if "label" in (value := json.loads(snippet.text)):
            Path("block.jsonl").write_text(json.dumps(value))
            assert read_rows(Path("block.jsonl"))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("manual")
    return folder, write_stand_ins(folder, checkpoint)


@pytest.mark.parametrize("page", [page for page in PAGES if any(snippets(page))], ids=lambda page: page.name)
def test_a_page_can_be_followed(page, stand_ins, trained, home, cli, monkeypatch):
    folder, entries = stand_ins
    shutil.copytree(folder, Path.cwd(), dirs_exist_ok=True)
    models = {name: {"source": str(trained(family))} for name, family in MODELS.get(page.name, {}).items()}
    home.mkdir()
    (home / "registry.toml").write_text(tomlkit.dumps({**entries, "candidates": models}))

    def shortened(*arguments, real=config.resolve_recipe):
        return [
            replace(stage, settings=stage.settings.model_copy(update=SHORT)) for stage in real(*arguments)
        ]

    monkeypatch.setattr(config, "resolve_recipe", shortened)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        reader = Reader(cli, monkeypatch, stack)
        for snippet in snippets(page):
            try:
                reader.follow(snippet)
            except Exception as error:
                error.add_note(f"{page.name}: {snippet.text}")
                raise


def test_each_reason_not_to_run_is_still_needed():
    assert {
        start for page in PAGES for snippet in snippets(page) for start in reasons(snippet)
    } == NOT_RUN.keys()


@pytest.mark.parametrize(
    "line", ["bakeoff --executer ray", "train --base b", "bakeoff --set max_stepz=1", "pull m"]
)
def test_parsing_finds_a_wrong_command(line):
    with pytest.raises(Exception, match=r"executer|name|max_stepz|pull"):
        parse(line.split())
