"""`zoo doctor`: what this machine will use, and why anything is missing."""

import platform
from importlib import metadata
from typing import Any, get_args

import typer

from zoo.cli import plugins
from zoo.cli.common import AsJson, emit, print_table
from zoo.plugins import Device
from zoo.plugins.errors import ZooError
from zoo.plugins.hooks import Dtype

app = typer.Typer()

DISTRIBUTION = "decider-zoo"
BUNDLES = ("all", "dev")


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show the devices, precisions, kernels, plugins and extras, and why any is missing."""
    emit(examine, as_json, _show)


def examine() -> dict[str, Any]:
    import torch

    from zoo.files import home
    from zoo.hardware import choose_device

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
        "plugins": plugins.listing(),
        "extras": _extras(),
    }


def _device(name: str) -> dict[str, Any]:
    import torch

    from zoo.hardware import choose_device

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
            is_emulated = precision == "bf16" and device.dtype != "bf16"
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


def _kernels(gpu: Device) -> list[dict[str, Any]]:
    """What the plugins say of training their registered bases on the CPU, and on a GPU even if there is none."""
    from zoo.hardware import choose_device
    from zoo.registry import read_registry
    from zoo.registry.bases import NamedBase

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


def _extras() -> dict[str, dict[str, Any]]:
    from packaging.requirements import Requirement

    required = [Requirement(line) for line in metadata.requires(DISTRIBUTION) or ()]
    extras = {}
    for extra in metadata.metadata(DISTRIBUTION).get_all("Provides-Extra") or ():
        if extra not in BUNDLES:
            own = [
                needed for needed in required if needed.marker and needed.marker.evaluate({"extra": extra})
            ]
            missing = [fault for needed in own if (fault := _fault(needed))]
            extras[extra] = {
                "missing": missing,
                "remedy": f"pip install '{DISTRIBUTION}[{extra}]'" if missing else None,
            }
    return extras


def _fault(needed: Any) -> str | None:
    try:
        version = metadata.version(needed.name)
    except metadata.PackageNotFoundError:
        return f"{needed.name} is not installed"
    is_fit = needed.specifier.contains(version, prereleases=True)
    return None if is_fit else f"{needed.name} is {version}, not {needed.specifier}"


def _show(found: dict[str, Any]) -> None:
    print(", ".join(f"{name} {version}" for name, version in found["versions"].items()))
    print("ZOO_HOME is {home}. By default, work runs on {device} in {precision}.\n".format(**found))
    rows = []
    for name, own in found["devices"].items():
        if own["missing"]:
            rows.append([name, f"missing: {own['missing']}"])
            continue
        rows.append([name, f"{own['description']}, {own['memory_bytes'] / 2**30:.0f} GB"])
        rows += [[f"{name}, {precision}", state] for precision, state in own["precisions"].items()]
    kernels = [[f"on {own['device']}", own["notice"], ", ".join(own["bases"])] for own in found["kernels"]]
    extras = [
        [name, f"{', '.join(own['missing'])}; {own['remedy']}" if own["missing"] else "installed"]
        for name, own in found["extras"].items()
    ]
    for header, lines in (
        (["device", ""], rows),
        (["kernels", "", "for"], kernels or [["", "no plugin misses any", ""]]),
        (["extra", ""], extras),
    ):
        print_table(header, lines)
        print()
    plugins.print_listing(found["plugins"])
