"""Decision models from any base: train them, compare them fairly, and load them by name."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A wheel holds `plugins/` and the other plugin folders inside `zoo/`. In a clone they stand beside it.
if not Path(__file__).with_name("plugins").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

from zoo.plugins.errors import CheckError, InputError, WindowError, ZooError, explaining_lite

if TYPE_CHECKING:
    from zoo.api.classifier import Classifier
    from zoo.api.data import (
        build_coco,
        build_data,
        build_vqa,
        check_data,
        compose_data,
        decontaminate,
        dedupe,
        show_data,
    )
    from zoo.api.diagnosis import doctor
    from zoo.api.listing import history, list_entries, list_runs
    from zoo.api.plugins import check_plugin, list_plugins, new_plugin
    from zoo.api.serving import serve
    from zoo.api.showing import show
    from zoo.api.timing import run_bench
    from zoo.bakeoff.run import run_bakeoff
    from zoo.cleaning import clean
    from zoo.evaluation import evaluate, metrics
    from zoo.packages.loading import load
    from zoo.packages.sharing import add, pack, push, verify
    from zoo.training.calibrate import calibrate
    from zoo.training.ranking import rank
    from zoo.training.soup import soup
    from zoo.training.sweep import sweep
    from zoo.training.teaching import teach
    from zoo.training.train import train

__all__ = [
    "CheckError",
    "Classifier",
    "InputError",
    "WindowError",
    "ZooError",
    "add",
    "build_coco",
    "build_data",
    "build_vqa",
    "calibrate",
    "check_data",
    "check_plugin",
    "clean",
    "compose_data",
    "decontaminate",
    "dedupe",
    "doctor",
    "evaluate",
    "history",
    "list_entries",
    "list_plugins",
    "list_runs",
    "load",
    "metrics",
    "new_plugin",
    "pack",
    "push",
    "rank",
    "run_bakeoff",
    "run_bench",
    "serve",
    "show",
    "show_data",
    "soup",
    "sweep",
    "teach",
    "train",
    "verify",
]

# Imported at first use, so that `import zoo` loads no torch.
_MODULES = {
    "Classifier": "zoo.api.classifier",
    "add": "zoo.packages.sharing",
    "build_coco": "zoo.api.data",
    "build_data": "zoo.api.data",
    "build_vqa": "zoo.api.data",
    "calibrate": "zoo.training.calibrate",
    "check_data": "zoo.api.data",
    "compose_data": "zoo.api.data",
    "check_plugin": "zoo.api.plugins",
    "clean": "zoo.cleaning",
    "decontaminate": "zoo.api.data",
    "dedupe": "zoo.api.data",
    "doctor": "zoo.api.diagnosis",
    "evaluate": "zoo.evaluation",
    "history": "zoo.api.listing",
    "list_entries": "zoo.api.listing",
    "list_plugins": "zoo.api.plugins",
    "list_runs": "zoo.api.listing",
    "load": "zoo.packages.loading",
    "metrics": "zoo.evaluation",
    "new_plugin": "zoo.api.plugins",
    "pack": "zoo.packages.sharing",
    "push": "zoo.packages.sharing",
    "rank": "zoo.training.ranking",
    "run_bakeoff": "zoo.bakeoff.run",
    "run_bench": "zoo.api.timing",
    "serve": "zoo.api.serving",
    "show": "zoo.api.showing",
    "show_data": "zoo.api.data",
    "soup": "zoo.training.soup",
    "sweep": "zoo.training.sweep",
    "teach": "zoo.training.teaching",
    "train": "zoo.training.train",
    "verify": "zoo.packages.sharing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    with explaining_lite(f"zoo.{name}"):
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
