"""Which precision a model may answer in, by its own check against fp32."""

from dataclasses import replace

from zoo.model.spec import Spec
from zoo.plugins import CheckError, Device
from zoo.plugins.manager import plugin
from zoo.progress import warn_once

FP32_MEMORY = 0.6
"""The share of a device's memory that a model's weights may take in fp32."""


def permitted(spec: Spec, device: Device, name: str) -> Device:
    """The device in the precision that a model may use.

    int8 needs a check that passed. A precision that the hardware chose gives way to fp32 if its check failed.
    So does fp16, whose range a base may overflow, if it has had no check and fp32 fits.
    """
    dtype, check = device.dtype, spec.precisions.get(device.dtype)
    if dtype == "int8" and not check:
        raise CheckError(
            f"{name} has not been checked in int8; `zoo calibrate {name} ROWS`, on a CPU, makes a copy that has"
        )
    if check and not check.passes(dtype):
        if dtype == "int8":
            raise CheckError(f"{name} failed its check: {check.finding(dtype)}; use another precision")
        if device.is_automatic:
            warn_once(f"{name} runs in fp32: {check.finding(dtype)}. `--precision {dtype}` overrides this.")
            dtype = "fp32"
    if dtype == "fp16" and device.is_automatic and not check:
        return most_exact(spec, device)
    return replace(device, dtype=dtype, is_automatic=False)


def most_exact(spec: Spec, device: Device) -> Device:
    """The device in fp32, unless it runs in 16 bits and the model is too large for more."""
    room = FP32_MEMORY * device.memory
    # A checkpoint holds at least two bytes a weight.
    is_too_large = device.is_half and 2 * spec.base.files().stored_bytes >= room
    if is_too_large and device.dtype == "fp16":  # such cards are small, and fp16 needs its check the most
        is_too_large = 4 * _loaded_weights(spec) >= room
    return replace(device, dtype=device.dtype if is_too_large else "fp32", is_automatic=False)


def _loaded_weights(spec: Spec) -> int:
    """A checkpoint may also hold an output head, towers, layers that are cut, and a table that stays on disk."""
    from zoo.model.torsos import without_weights

    torso = without_weights(plugin(spec.base.plugin), spec.base.files(), spec.layers)
    return sum(p.numel() for name, p in torso.model.named_parameters() if name not in torso.stand_ins)


def of_floats(device: Device) -> Device:
    """In int8, all but the linear layers is fp32."""
    return replace(device, dtype="fp32") if device.dtype == "int8" else device
