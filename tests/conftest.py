import os
from functools import cache
from pathlib import Path

import pytest

# The processes that tests start must import this checkout, and its helpers in `tests`.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a ZOO_HOME and a working folder of its own."""
    monkeypatch.setenv("ZOO_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo.progress.logger.propagate", False)  # or pytest takes the messages
    return tmp_path / "home"


@pytest.fixture(scope="session", autouse=True)
def cpu_without_bf16():
    """`auto` then means fp32 on the CPU, even on a Mac, so tolerances hold everywhere. Tests of bf16 ask for it."""
    import torch

    found = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: found)
        patch.setattr(torch.backends.mps, "is_available", cache(lambda: False))  # torch unwraps its own
        patch.setattr("zoo.plugins.cpu.has_bf16", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def never_busy():
    """A model that many tests share must not change its runtime among them. Tests of that change ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.inference.upgrading.BUSY_SECONDS", float("inf"))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("gemma")` is the folder of that family's tiny checkpoint. Do not change its files."""
    from tests import tiny

    root = tmp_path_factory.mktemp("checkpoints")
    return lambda family: (
        root / family if (root / family).exists() else tiny.write_checkpoint(root / family, family)
    )


@pytest.fixture(scope="session")
def trained(checkpoint, tmp_path_factory):
    """`trained("llama", layout="strands")` is a package folder, trained once on the toy rows. Do not change it."""
    import zoo
    from tests.support import toy_rows, write_lines
    from zoo.packages.loading import find_model

    root, folders = tmp_path_factory.mktemp("trained"), {}

    def package(family, seed=0, **settings):
        key = (family, seed, *sorted(settings.items()))
        if key not in folders:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("ZOO_HOME", str(root))
                data, name = write_lines(root / "toy.jsonl", toy_rows(90)), f"model{len(folders)}"
                is_pointer = (
                    settings.get("head", "pointer") == "pointer" and settings.get("layout") != "separate"
                )
                small = {"head_dim": 16} if is_pointer and "from" not in settings else {}
                settings = {"max_steps": 4, "rows_per_step": 6, "lr": 0.01, **small, **settings}
                zoo.train(checkpoint(family), data, name, seed=seed, set=settings, precision="fp32")
                folders[key] = find_model(name).folder
        return folders[key]

    return package


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the `zoo` command in this process, and gives its `code`, `out`, `err` and parsed `json`."""
    from tests.support import Outcome
    from zoo.cli import main

    def run(*arguments, code=0):
        capfd.readouterr()
        monkeypatch.setattr("sys.argv", ["zoo", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        outcome = Outcome(stop.value.code or 0, *capfd.readouterr())
        assert outcome.code == code, outcome.err
        return outcome

    return run
