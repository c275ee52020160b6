"""Choosing the device and the runtime that a model answers with. torch is imported only if it may be needed."""

from __future__ import annotations

import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from typing import cast, get_args

import psutil

from zoo.inference.compiling import (
    REFERENCE,
    REFUSAL,
    Compiler,
    compiled_step,
    export_step,
    installed,
    read_check,
)
from zoo.model.precision import permitted
from zoo.model.spec import Spec
from zoo.model.stored import StoredModel
from zoo.plugins import CheckError, Device, InputError, cpu
from zoo.plugins.errors import unknown
from zoo.plugins.hooks import Dtype
from zoo.plugins.manager import part, working_plugins
from zoo.plugins.runtime import Runtime
from zoo.progress import warn_once

TORCH = "torch"
LARGEST_COMPILED = 250_000_000
"""`auto` compiles no model of more weights: that would take minutes and gigabytes, and gain little."""


def weight_count(spec: Spec) -> int:
    """About how many weights a token passes through."""
    return 12 * spec.layers * spec.head.width**2


def answering_device(
    model: StoredModel, digest: str, name: str | None, precision: str, runtime: str
) -> Device:
    """The device to load a package on."""
    if precision not in (known := ["auto", *get_args(Dtype)]):
        raise unknown("precision", precision, known)
    quickest = "bf16" if cpu.has_bf16() else "fp32"
    dtype = cast(Dtype, quickest if precision == "auto" else precision)
    device = Device("cpu", dtype, psutil.virtual_memory().total, precision == "auto")
    if model.is_export or (runtime != "auto" and part("runtime", runtime).runs_exports):
        if name not in (None, "auto", "cpu"):
            raise InputError(f"{model.name} runs on a CPU only as an ONNX graph, and not on {name}")
        return replace(device, dtype="fp32") if runtime == precision == "auto" else device
    is_cpu = name == "cpu" or (name in (None, "auto") and not _may_have_gpu())
    if (
        runtime == "auto"
        and is_cpu
        and choose(model, digest, permitted(model.spec, device, model.name))[0] != TORCH
    ):
        return device
    model.weights  # noqa: B018 (it says what a lite install lacks)
    from zoo.hardware import choose_device

    return choose_device(name, precision)


def _may_have_gpu() -> bool:
    return sys.platform == "darwin" or any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi")))


def by_preference(device: Device) -> list[str]:
    """The installed runtimes that are quicker than torch in this precision, the quickest first."""
    kinds: dict[str, type[Runtime]] = {}
    for found in working_plugins("runtimes"):
        with suppress(InputError):  # a plugin that lacks its library fails only those who name its runtime
            kinds |= found.ask("runtimes") or {}
    ranks = {
        name: rank
        for name, kind in kinds.items()
        if (rank := kind.preference.get(device.dtype, 0)) > 0 and all(map(installed, kind.libraries))
    }
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def choose(model: StoredModel, digest: str, device: Device) -> tuple[str, str | None]:
    """The quickest runtime that is compiled and passed its check, and a quicker one that is still to be compiled."""
    spec, wanted = model.spec, None
    if device.is_gpu or spec.vision or weight_count(spec) > LARGEST_COMPILED or not installed("onnxscript"):
        return TORCH, None
    export = export_step(model, digest)
    try:
        is_refused = (export.folder / REFUSAL).is_file()
    except (OSError, InputError):  # answers need no ZOO_HOME, which may be read-only or a newer release's
        return TORCH, None
    for name in [] if is_refused else by_preference(device):
        step = compiled_step(model, digest, name, device)
        if not (step.is_done and export.is_done):
            wanted = wanted or name
        elif not (step.folder / REFUSAL).is_file() and read_check(step.folder).passes(device.dtype):
            return name, wanted
    return TORCH, wanted


def for_export(device: Device) -> str:
    """What `auto` means for an export, which has no torch to answer in meanwhile."""
    if device.dtype in part("runtime", REFERENCE).preference:
        return REFERENCE
    return next(iter(by_preference(device)), REFERENCE)


def start_compiled(compiler: Compiler, runtime: str, device: Device, is_automatic: bool) -> Runtime:
    """Load a runtime of exports. A precision that the hardware chose gives way to fp32 if it is missing or fails."""
    kind, name, dtype = part("runtime", runtime), compiler.name, device.dtype
    if not kind.runs_exports:
        raise InputError(
            f"{name} is an ONNX export, which the runtime {runtime} cannot run; use onnx or openvino"
        )
    if device.is_gpu:
        raise InputError(f"the runtime {runtime} runs on a CPU only, and not on {device.name}")
    if dtype in kind.preference:
        runnable, check = compiler.compiled(runtime, device)
        if not check or check.passes(dtype) or (dtype == "bf16" and not is_automatic):
            return kind(runnable, device)
        if dtype != "bf16":
            raise CheckError(
                f"{name} failed its check in {runtime}, on made-up requests: {check.finding(dtype)}"
            )
        warn_once(
            f"{name} runs in fp32: in {runtime}, {check.finding(dtype)}. `--precision bf16` overrides this."
        )
    elif not is_automatic:
        others = [other for other in by_preference(device) if other != runtime] or ["openvino"]
        raise InputError(f"the runtime {runtime} has no {dtype}" + f"; {others[0]} has" * (dtype == "bf16"))
    return start_compiled(compiler, runtime, replace(device, dtype="fp32"), False)
