"""Choosing the device, and the dtype that is fastest on it."""

import ctypes
import platform
import time
from functools import cache

import psutil
import torch

from zoo.plugins import Device
from zoo.plugins.errors import InputError, unknown

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def choose_device(name: str | None = None, precision: str = "auto") -> Device:
    if precision != "auto" and precision not in DTYPES:
        raise unknown("precision", precision, ["auto", *DTYPES])
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    memory, has_bf16 = psutil.virtual_memory().total, False
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device.type == "cpu":
        # Without these instructions bf16 is emulated, at a third of the speed of fp32.
        abilities = torch.cpu.get_capabilities()
        has_bf16 = bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
        _keep_freed_memory()
    is_bf16 = has_bf16 if precision == "auto" else precision == "bf16"
    return Device(str(device), "bf16" if is_bf16 else "fp32", memory)


@cache
def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, so each activation would page-fault anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)


def token_budget(device: Device) -> int:
    """Tokens in one forward pass: enough to fill the device, and on a CPU few enough to stay in cache."""
    return 16384 if device.is_gpu else 1024


def synchronize(device: Device) -> None:
    if device.is_gpu:
        torch.accelerator.synchronize()


@cache
def matmul_rate(device: Device) -> float:
    """Measured FLOP/s of a large matrix product."""
    size = 4096 if device.is_gpu else 1024
    matrix = torch.randn(size, size, device=device.name, dtype=DTYPES[device.dtype])
    times = []
    for _ in range(6):
        started = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
