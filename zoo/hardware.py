"""Choosing the device, and the dtype that is fastest on it."""

import ctypes
import gc
import os
import platform
import time
from functools import cache
from typing import cast, get_args

import psutil
import torch
from torch.nn import functional

from zoo.plugins import Device
from zoo.plugins.errors import InputError, first_line, unknown
from zoo.plugins.hooks import Dtype
from zoo.progress import warn_once

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# oneDNN, and torch's wrapper of it, each keep a kernel for every shape of product: by default 1,024, which take
# hundreds of megabytes. These are enough for the shapes of one pass. Both are read at the first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "96")


def choose_device(name: str | None = None, precision: str = "auto") -> Device:
    if precision not in (known := ["auto", *get_args(Dtype)]):
        raise unknown("precision", precision, known)
    if name in (None, "auto"):
        name = "cpu" if precision == "int8" else _best_device()
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} cannot be used: {first_line(error)}") from error
    if precision == "int8" and device.type != "cpu":
        raise InputError(f"int8 runs on a CPU only, not on {device}")
    memory = psutil.virtual_memory().total
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        # torch prefers cuDNN's attention on recent cards, and cuDNN plans anew for each length that it meets.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif device.type == "mps":
        memory = torch.mps.recommended_max_memory()
    elif device.type == "cpu":
        _keep_freed_memory()
    if precision == "auto":
        return Device(str(device), fastest_dtype(str(device)), memory, is_automatic=True)
    return Device(str(device), cast(Dtype, precision), memory)


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if not torch.backends.mps.is_available():
        return "cpu"
    if fault := fault_of("mps"):
        warn_once(f"Running on the CPU, because MPS {fault}. `--device mps` overrides this.")
    return "cpu" if fault else "mps"


@cache
def fault_of(name: str) -> str | None:
    """Return how a device fails to repeat the CPU's small training step, as a clause, or None if it does not."""
    expected = _small_step("cpu")
    try:
        found = _small_step(name)
    except (RuntimeError, TypeError) as error:  # a missing operator, an unsupported dtype, or no memory
        return f"cannot run a small training step: {first_line(error)}"
    agrees = all((a - b).norm() <= 1e-3 * b.norm() for a, b in zip(found, expected, strict=True))
    return None if agrees else "gives other values than the CPU in a small training step"


@torch.inference_mode(False)
@torch.enable_grad()
def _small_step(device: str) -> list[torch.Tensor]:
    """The states, gradients and updates of a layer that is made of the operators which torsos and heads use."""
    generator, tokens, width = torch.Generator().manual_seed(0), 33, 32
    first = [torch.randn(size, generator=generator) / 4 for size in ((50, width), (3 * width, width))]
    table, matrix = weights = [values.to(device, copy=True).requires_grad_() for values in first]
    ids = torch.randint(len(table), (tokens,), generator=generator).to(device)
    seen = ((ids[:, None] % 2) == (ids % 2)).tril()
    normed = functional.layer_norm(functional.embedding(ids, table), [width])
    query, key, value = functional.linear(normed, matrix).view(1, tokens, 3, 2, -1).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(query, key[:, :1].expand_as(key), value, seen)
    states = functional.gelu(mixed.transpose(1, 2).reshape(tokens, width)).cumsum(0)
    states.new_zeros(4, width).index_add(0, ids % 4, states).log_softmax(1)[:, 0].sum().neg().backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    # A wide `eps` keeps the rounding of a gradient near zero from deciding the sign of its update.
    torch.optim.AdamW(weights, lr=0.1, eps=0.01, fused=True).step()
    updates = [new.detach().cpu() - old for new, old in zip(weights, first, strict=True)]
    return [states.detach().cpu(), *(cast(torch.Tensor, weight.grad).cpu() for weight in weights), *updates]


def fastest_dtype(name: str) -> Dtype:
    """Return the precision that `auto` means on a device."""
    if has_bf16(name):
        return "bf16"
    return "fp16" if name.startswith("cuda") else "fp32"


def is_native(dtype: str, name: str) -> bool:
    """Return whether a device has instructions for this 16-bit dtype."""
    return has_bf16(name) if dtype == "bf16" else name != "cpu" or _cpu_has("avx512_fp16", "amx_fp16")


def has_bf16(name: str) -> bool:
    """Return whether a device has bf16 instructions. Emulated, bf16 runs at a third of the speed of fp32."""
    if name.startswith("cuda"):
        return torch.cuda.get_device_capability(torch.device(name)) >= (8, 0)
    return name == "cpu" and _cpu_has("avx512_bf16", "amx_bf16")


def has_avx512() -> bool:
    return _cpu_has("avx512_f")


def _cpu_has(*features: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, features))


def refuse_int8(device: Device) -> None:
    if device.dtype == "int8":
        raise InputError(
            "int8 is for answering with a packaged model; train, teach and calibrate in another precision"
        )


@cache
def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system at once, so that activations do not page-fault."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)


def free_memory() -> None:
    """Collect modules that refer to each other, and give the allocators' free blocks back to the system."""
    gc.collect()
    # Before torch 2.13, `torch.accelerator.empty_cache` fails on a Mac: pytorch issue 186430.
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def token_budget(device: Device) -> int:
    """Return the tokens for one pass: enough to fill the device, and on a CPU few enough to stay in cache."""
    return 16384 if device.is_gpu else 1024


def synchronize(device: Device) -> None:
    if device.is_gpu:
        torch.accelerator.synchronize(device.name)


@cache
def matmul_rate(device: Device) -> float:
    """Measure the FLOP/s of a large matrix product, in the device's floating-point dtype."""
    size = 4096 if device.is_gpu else 1024
    matrix = torch.randn(size, size, device=device.name, dtype=DTYPES.get(device.dtype))
    times = []
    for _ in range(6):
        started = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
