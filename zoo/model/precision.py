"""Which precision a model may answer in, by its own check against fp32."""

from dataclasses import replace

from zoo.model.spec import MOST_CHANGED, Spec
from zoo.plugins import CheckError, Device


def permitted(spec: Spec, device: Device, name: str) -> Device:
    """int8 needs a check that passed. `auto` leaves bf16 only for one that failed."""
    check = spec.precisions.get(device.dtype)
    if device.dtype == "int8" and not check:
        raise CheckError(
            f"{name} has not been checked in int8; `zoo calibrate {name} ROWS`, on a CPU, makes a copy that has"
        )
    if check and not check.passed and device.dtype == "int8":
        raise CheckError(
            f"int8 changes the answer of {name} on {check.changed} of {check.rows} calibration rows, "
            f"and at most {MOST_CHANGED:.0%} may change; use another precision"
        )
    is_vetoed = check and not check.passed and device.is_automatic
    return replace(device, dtype="fp32" if is_vetoed else device.dtype, is_automatic=False)


def of_floats(device: Device) -> Device:
    """In int8, all but the linear layers is fp32."""
    return replace(device, dtype="fp32") if device.dtype == "int8" else device
