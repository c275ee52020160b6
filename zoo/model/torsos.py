"""Loading a torso through its plugin's hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch

from zoo.hardware import DTYPES, free_memory, refuse_int8
from zoo.model.cache import TorsoCache
from zoo.plugins import Base, Device, Torso
from zoo.plugins.checkpoint import quiet_transformers
from zoo.plugins.manager import Plugin, plugin
from zoo.plugins.probes import holds_its_values
from zoo.progress import warn_once
from zoo.registry.bases import Pinned

KEPT_MEMORY = 1 / 8
_active_cache: ContextVar[TorsoCache | None] = ContextVar("torso cache", default=None)


def build_torso(reader: Plugin, base: Base, layers: int | None, dtype: torch.dtype) -> Torso:
    if cache := _active_cache.get():
        cache.share_tokenizer(base)
    cut = reader.call("truncate", base=base, layers=layers)
    return reader.call("load", base=base, cut=cut, dtype=dtype)


def without_weights(reader: Plugin, base: Base, layers: int | None = None) -> Torso:
    """A torso that has only its shapes, for which no weight is read."""
    with quiet_transformers():
        return build_torso(reader, replace(base, shapes_only=True), layers, torch.float32)


def load_torso(
    base: Pinned, layers: int | None, device: Device, final_norm: bool = True, cache: TorsoCache | None = None
) -> Torso:
    """The first `layers` layers of a base (None: all), ready to encode on the device."""
    refuse_int8(device)

    def load() -> Torso:
        torso = build_torso(plugin(base.plugin), base.files(), layers, DTYPES[device.dtype])
        torso.prepare(device.name)
        return torso

    cache = cache or _active_cache.get()
    torso = cache.torso(base, layers, device, load) if cache else load()
    if not final_norm:
        torso.drop_final_norm()
    return torso


def load_checked(
    base: Pinned, layers: int | None, device: Device, final_norm: bool = True
) -> tuple[Torso, Device]:
    """As `load_torso`, with its device. fp16 that the hardware chose gives way to fp32 if the base fails in it."""
    torso = load_torso(base, layers, device, final_norm)
    if device.dtype != "fp16" or not device.is_automatic or holds_its_values(torso):
        return torso, device
    warn_once(f"{base.name} runs in fp32: fp16 cannot hold its values. `--precision fp16` overrides this.")
    del torso
    free_memory()
    return load_checked(base, layers, replace(device, dtype="fp32"), final_norm)


@contextmanager
def loading_once() -> Iterator[None]:
    """Keep loaded torsos for their next user, as far as a small share of memory holds them."""
    token = _active_cache.set(_active_cache.get() or TorsoCache(KEPT_MEMORY))
    try:
        yield
    finally:
        _active_cache.reset(token)
