"""Finding plugins, and calling one of them with the default behind it."""

import hashlib
import importlib
import inspect
import pkgutil
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from zoo.plugins.errors import InputError, explaining_lite, unknown
from zoo.plugins.hooks import Hooks

DEFAULT = "default"
BUILT_IN = "built-in"
PARTS = ("head", "layout", "method", "runtime")


@dataclass
class Plugin:
    """A module of hooks. It is imported at first use, and a failure stays its own."""

    name: str
    module_name: str
    origin: str
    seconds: float = 0.0
    """How long its import took."""

    @cached_property
    def _loaded(self) -> tuple[ModuleType, pluggy.PluginManager] | str:
        manager = pluggy.PluginManager("zoo")
        manager.add_hookspecs(Hooks)
        started = time.perf_counter()
        try:
            module = importlib.import_module(self.module_name)
            manager.register(module, self.name)
            manager.check_pending()
            # These two are asked of every plugin, whichever base is in use.
            manager.hook.zoo_claims()
            if (entries := manager.hook.zoo_registry()) and not Path(entries).is_file():
                return f"its registry file {entries} is missing; install it again"
        except ModuleNotFoundError as error:
            return _lacks(error)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
        finally:
            self.seconds = time.perf_counter() - started
        return module, manager

    @property
    def fault(self) -> str | None:
        return self._loaded if isinstance(self._loaded, str) else None

    def may_have(self, hook: str) -> bool:
        """Told with no import: a package whose source neither names a hook nor imports `*` cannot have it."""
        return self._source is None or any(
            word in self._source for word in (f"zoo_{hook}".encode(), b"import *")
        )

    @cached_property
    def _source(self) -> bytes | None:
        """Of its whole package, or of a built-in one's own module. None unless that is plain Python files."""
        if self.origin == BUILT_IN and (own := find_spec(self.module_name)) and own.origin:
            return Path(own.origin).read_bytes()
        top = self.module_name.partition(".")[0]
        spec = None if top in sys.modules else find_spec(top)
        if not spec or not spec.origin or not Path(spec.origin).is_file():
            return None
        path = Path(spec.origin)
        files = path.parent.rglob("*") if spec.submodule_search_locations else [path]
        code = [file for file in files if file.suffix in (".py", ".so", ".pyd") or file == path]
        return b"".join(map(Path.read_bytes, code)) if all(file.suffix == ".py" for file in code) else None

    def _require(self) -> tuple[ModuleType, pluggy.PluginManager]:
        if isinstance(self._loaded, str):
            raise InputError(f"plugin {self.name!r} ({self.origin}) cannot be loaded: {self._loaded}")
        return self._loaded

    @property
    def hooks(self) -> list[str]:
        module, manager = self._require()
        return [caller.name.removeprefix("zoo_") for caller in manager.get_hookcallers(module) or []]

    def ask(self, hook: str, **arguments: Any) -> Any:
        """This plugin's own answer, or None."""
        try:
            with explaining_lite(f"plugin {self.name!r}") if self.origin == BUILT_IN else nullcontext():
                return getattr(self._require()[1].hook, f"zoo_{hook}")(**arguments)
        except ModuleNotFoundError as error:  # hooks import their libraries when they run
            raise InputError(f"plugin {self.name!r} ({self.origin}) cannot run: {_lacks(error)}") from error

    def call(self, hook: str, **arguments: Any) -> Any:
        """This plugin's answer, or else the default plugin's."""
        answer = self.ask(hook, **arguments)
        return plugin(DEFAULT).ask(hook, **arguments) if answer is None else answer

    @property
    def fingerprint(self) -> str:
        """A hash of the source behind `call`: this plugin's package or modules, and the default plugin."""
        module = self._require()[0]
        top = module if self.origin == BUILT_IN else importlib.import_module(module.__name__.split(".")[0])
        path = Path(inspect.getfile(top))
        files = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
        if self.origin == BUILT_IN:
            for file in files:  # it grows, by the private modules that each one imports
                private = re.findall(r"zoo\.\w+(?:\.| import )(_\w+)", file.read_text(encoding="utf-8"))
                files += sorted({path.with_name(f"{name}.py") for name in private} - set(files))
        behind = "" if self.name == DEFAULT else plugin(DEFAULT).fingerprint
        return hashlib.sha256(b"".join(file.read_bytes() for file in files) + behind.encode()).hexdigest()


def _lacks(error: ModuleNotFoundError) -> str:
    return (
        f"it needs the module {error.name!r}; install the package that provides it"
        if error.name
        else str(error)
    )


@cache
def plugins() -> dict[str, Plugin]:
    """The built-in plugins and those of the entry-point group `zoo`, none of them imported yet."""
    found = {"parts": Plugin("parts", "zoo.parts", BUILT_IN)}
    for package in ("zoo.bases", "zoo.vision", "zoo.formats"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not module.name.startswith("_"):
                found[module.name] = Plugin(module.name, f"{package}.{module.name}", BUILT_IN)
    for point in entry_points(group="zoo"):
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
        name = f"{point.name}@{point.module}" if point.name in found else point.name
        found[name] = Plugin(name, point.module, origin)
    return found


def plugin(name: str) -> Plugin:
    if name not in plugins():
        raise InputError(
            f"{unknown('plugin', name, plugins())} (if it is spelt rightly, it is not installed here: "
            "install its package with pip, and see `zoo plugin list`)"
        )
    return plugins()[name]


@contextmanager
def registered(module: ModuleType) -> Iterator[str]:
    """Use a module as a plugin without installing it. Yields its name as one."""
    name = f"module:{module.__name__}"
    plugins()[name] = Plugin(name, module.__name__, "not installed")
    try:
        yield name
    finally:
        del plugins()[name]


def working_plugins(hook: str) -> list[Plugin]:
    """Those that have this hook. One that cannot have it is not imported, so a slow one delays nothing."""
    return [
        found
        for found in plugins().values()
        if found.may_have(hook) and not found.fault and hook in found.hooks
    ]


def claimant(model_type: str) -> Plugin:
    """The one plugin that claims a model type, or the default when none does."""
    claims = [found for found in working_plugins("claims") if model_type in (found.ask("claims") or [])]
    if len(claims) > 1:
        names = " and ".join(repr(found.name) for found in claims)
        raise InputError(f"plugins {names} each claim {model_type!r}; set `plugin` in the base's entry")
    return claims[0] if claims else plugin(DEFAULT)


def provider(kind: str, name: str) -> Plugin:
    """The one plugin that gives the head, layout, method or runtime of this name. A built-in name stays ours."""
    hook = f"{kind}s"
    if name in plugin("parts").ask(hook):
        return plugin("parts")
    offered = {found.name: found.ask(hook) or {} for found in working_plugins(hook)}
    owners = [owner for owner, parts in offered.items() if name in parts]
    if len(owners) > 1:
        raise InputError(f"plugins {' and '.join(map(repr, owners))} each give a {kind} {name!r}; remove one")
    if not owners:
        broken = [found for found in plugins().values() if found.may_have(hook) and found.fault]
        hint = "if a plugin gives it, install that with pip, and see `zoo plugin list`"
        hint = f"the plugin {broken[0].name!r} cannot be loaded: {broken[0].fault}" if broken else hint
        raise InputError(f"{unknown(kind, name, [n for parts in offered.values() for n in parts])} ({hint})")
    return plugin(owners[0])


def part(kind: str, name: str) -> Any:
    """The class of a head, layout, method or runtime, by its name."""
    return provider(kind, name).ask(f"{kind}s")[name]


def part_fingerprints(**names: str) -> dict[str, str]:
    """A hash of the source of each part that is not built in, for the keys of stored results."""
    providers = {kind: provider(kind, name) for kind, name in names.items()}
    return {kind: found.fingerprint for kind, found in providers.items() if found.origin != BUILT_IN}
