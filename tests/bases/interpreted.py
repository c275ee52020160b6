"""A program that prints what is wrong with flash-linear-attention's real kernels, run by Triton's interpreter."""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import fla.ops.gated_delta_rule
import torch
import triton.language
from triton.runtime.autotuner import Autotuner

from tests.gpu_path import counting_syncs
from zoo.bases._delta_rule import KernelRule
from zoo.bases._deltanet import Use, kernel_fault
from zoo.plugins import kernels


class LoopIndex(int):
    """In a compiled kernel a loop's index is a tensor. The interpreter leaves it an `int`."""

    def to(self, dtype):
        return triton.language.full((), int(self), dtype)


def loop(*bounds):
    whole = (bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds)
    return map(LoopIndex, range(*whole))


def counted(*arguments, run=KernelRule.run):
    with counting_syncs() as found:
        results = run(*arguments)
    syncs.extend(
        name for name in found if name not in ("cpu", "numpy")
    )  # as the interpreter reads its arguments
    return results


Autotuner._bench = lambda *_, **__: [0.0] * 3  # there is no GPU to time the choices on
for name, module in list(sys.modules.items()):
    if name.startswith(fla.ops.__name__):
        module.range = loop
KernelRule.run, kernels.TOLERANCE, syncs = counted, 1e-4, []
base = Use((1, 16), (2, 16), torch.float32, torch.device("cpu"), trains=False)
faults = {
    "training on rows": kernel_fault(base._replace(trains=True)),
    "training on trees": kernel_fault(base._replace(trains=True, has_branches=True)),
    "a graph of one row": kernel_fault(base._replace(is_fixed=True, is_one_row=True)),
    "a graph of trees": kernel_fault(base._replace(is_fixed=True, has_branches=True)),
}
KernelRule.index = lambda *_: {}
print(json.dumps({"faults": faults, "syncs": syncs, "control": kernel_fault(base)}))
