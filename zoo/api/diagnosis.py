"""The function behind `zoo doctor`: what this machine will use, and why anything is missing."""

import platform
from importlib import metadata
from typing import NotRequired, TypedDict, get_args

import torch
from packaging.requirements import Requirement

from zoo.api.plugins import PluginState, list_plugins
from zoo.files import home
from zoo.hardware import choose_device, is_native
from zoo.plugins import Device
from zoo.plugins.errors import ZooError
from zoo.plugins.hooks import Dtype
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase

DISTRIBUTION = "decider-zoo"
BUNDLES = ("all", "dev")


class DeviceState(TypedDict):
    """One device. If it is missing, that is all that is said of it."""

    missing: str | None
    """Why it cannot be used."""
    description: NotRequired[str]
    memory_bytes: NotRequired[int]
    auto: NotRequired[str]
    """The precision that `auto` means on it."""
    precisions: NotRequired[dict[str, str]]


class KernelNotice(TypedDict):
    """What a plugin says of the kernels that some bases miss on a device."""

    device: str
    bases: list[str]
    notice: str


class ExtraState(TypedDict):
    """One of the optional sets of dependencies."""

    missing: list[str]
    remedy: str | None
    """The command that installs it."""


class DoctorResult(TypedDict):
    """The result of `doctor`."""

    versions: dict[str, str]
    home: str
    """The folder `ZOO_HOME`."""
    device: str
    """The device that work runs on by default."""
    precision: str
    devices: dict[str, DeviceState]
    kernels: list[KernelNotice]
    plugins: dict[str, PluginState]
    extras: dict[str, ExtraState]


def doctor() -> DoctorResult:
    """Report the devices, precisions, kernels, plugins and extras, and why any is missing."""
    chosen = choose_device()
    names = ["cpu", *(f"cuda:{index}" for index in range(max(1, torch.cuda.device_count())))]
    names += ["mps"] if torch.backends.mps.is_available() else []
    libraries = (DISTRIBUTION, "torch", "transformers", "peft")
    return {
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in libraries},
        },
        "home": str(home()),
        "device": chosen.name,
        "precision": chosen.dtype,
        "devices": {name: _device(name) for name in names},
        "kernels": _kernels(chosen if chosen.is_gpu else Device("cuda", "bf16", chosen.memory)),
        "plugins": list_plugins(),
        "extras": _extras(),
    }


def _device(name: str) -> DeviceState:
    if name.startswith("cuda") and not torch.cuda.is_available():
        is_built = torch.backends.cuda.is_built()
        return {"missing": "no GPU or driver is visible" if is_built else "this build of torch has no CUDA"}
    device, precisions = choose_device(name), {}
    for precision in get_args(Dtype):
        try:
            choose_device(name, precision)
        except ZooError as refusal:
            precisions[precision] = f"missing: {refusal}"
        else:
            is_emulated = precision in ("bf16", "fp16") and not is_native(precision, device.name)
            precisions[precision] = "slow: no native instructions were found" if is_emulated else "available"
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "missing": None,
        "description": torch.cuda.get_device_name(name)
        if name.startswith("cuda")
        else cpu
        if name == "cpu"
        else name,
        "memory_bytes": device.memory,
        "auto": device.dtype,
        "precisions": precisions,
    }


def _kernels(gpu: Device) -> list[KernelNotice]:
    """What the plugins say of training their registered bases on the CPU, and on a GPU even if there is none."""
    try:
        registry = read_registry()
    except ZooError as error:
        return [
            {"device": gpu.name, "bases": [], "notice": f"unknown, as the registry cannot be read: {error}"}
        ]
    said: dict[tuple[str, str], list[str]] = {}
    for base in (NamedBase(name, entry) for name, entry in registry.bases.items() if entry.plugin):
        for device in (choose_device("cpu"), gpu):
            try:
                notice = base.plugin.call("training", base=base.unpinned, device=device).notice
            except Exception as error:  # a broken plugin is a finding
                notice = f"its plugin cannot say: {error}"
            if notice:
                said.setdefault((device.name, notice), []).append(base.name)
    return [{"device": device, "bases": bases, "notice": notice} for (device, notice), bases in said.items()]


def _extras() -> dict[str, ExtraState]:
    required = [Requirement(line) for line in metadata.requires(DISTRIBUTION) or ()]
    extras: dict[str, ExtraState] = {}
    for extra in metadata.metadata(DISTRIBUTION).get_all("Provides-Extra") or ():
        if extra not in BUNDLES:
            wanted = [
                needed for needed in required if needed.marker and needed.marker.evaluate({"extra": extra})
            ]
            missing = [fault for needed in wanted if (fault := _fault(needed))]
            extras[extra] = {
                "missing": missing,
                "remedy": f"pip install '{DISTRIBUTION}[{extra}]'" if missing else None,
            }
    return extras


def _fault(needed: Requirement) -> str | None:
    try:
        version = metadata.version(needed.name)
    except metadata.PackageNotFoundError:
        return f"{needed.name} is not installed"
    is_fit = needed.specifier.contains(version, prereleases=True)
    return None if is_fit else f"{needed.name} is {version}, not {needed.specifier}"
