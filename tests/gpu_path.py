"""The GPU's code path on a CPU. Only the kernels that a CPU lacks have stand-ins, written from their manuals."""

import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from zoo.bases import _deltanet
from zoo.bases._delta_rule import plain_rule
from zoo.plugins import gpu_plan, kernels
from zoo.plugins.tensors import to_device


@contextmanager
def gpu_path():
    """While this is open, torsos on the CPU pad, plan and choose their kernels as on CUDA, in fp32 too."""
    checks = gpu_plan.works, _deltanet.kernel_fault, _deltanet._warn_once
    flash = torch.library.Library("aten", "IMPL")
    flash.impl("_flash_attention_forward", _flash_forward, "CPU")
    flash.impl("_flash_attention_backward", _flash_backward, "CPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_plan, "DEVICES", {"cpu"})
        patch.setattr(gpu_plan, "DTYPES", {*gpu_plan.DTYPES, torch.float32})
        # torch refuses gradients on a CPU, for which it compiles no kernel. Its reference backward runs anywhere.
        patch.setattr(flex_attention, "_validate_device", lambda *_: None)
        patch.setattr(gpu_plan, "_flex", _traced_flex)
        patch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=_fla))
        try:
            yield patch
        finally:
            flash._destroy()
            for check in checks:
                check.cache_clear()


@cache
def _traced_flex():
    return kernels.compiled(flex_attention.flex_attention, fullgraph=True, backend="eager")


def _flash_weights(query, key, bounds, longest, is_causal, scale, window_size_left, window_size_right):
    """Yield each sequence's tokens, and its attention weights, [heads, queries, keys]."""
    assert bounds.dtype == torch.int32 and bounds[-1] == len(query) and bounds.diff().max() <= longest
    for start, stop in pairwise(bounds.tolist()):
        own, ahead = slice(start, stop), torch.arange(stop - start) - torch.arange(stop - start)[:, None]
        right = 0 if is_causal else window_size_right
        hidden = (ahead > right) & (right >= 0) | (-ahead > window_size_left) & (window_size_left >= 0)
        scores = torch.einsum("qhd,khd->hqk", query[own].float(), key[own].float()) * scale
        yield own, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _flash_forward(query, key, value, bounds, _keys, longest, _most, _dropout, is_causal, _debug, **options):
    scale, output = options.pop("scale", query.shape[-1] ** -0.5), torch.empty_like(query)
    for own, weights in _flash_weights(query, key, bounds, longest, is_causal, scale, **options):
        output[own] = torch.einsum("hqk,khd->qhd", weights, value[own].float())
    return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))


def _flash_backward(pull, query, key, value, _output, _sums, bounds, _keys, longest, *others, **options):
    scale, found = (
        options.pop("scale", query.shape[-1] ** -0.5),
        [*map(torch.empty_like, (query, key, value))],
    )
    for own, weights in _flash_weights(query, key, bounds, longest, others[2], scale, **options):
        pulls, queries, keys, values = (x[own].float().transpose(0, 1) for x in (pull, query, key, value))
        on_weights = pulls @ values.mT
        on_scores = scale * weights * (on_weights - (weights * on_weights).sum(-1, keepdim=True))
        for gradient, part in zip(
            found, (on_scores @ keys, on_scores.mT @ queries, weights.mT @ pulls), strict=True
        ):
            gradient[own] = part.transpose(0, 1)
    return tuple(found)


def _fla(*inputs, initial_state, output_final_state, cu_seqlens=None, **_options):
    """Each sequence alone. `tests/bases/interpreted.py` runs the real kernels."""
    *vectors, g, beta = inputs
    bounds, outputs, ends = [0, g.shape[1]] if cu_seqlens is None else cu_seqlens.tolist(), [], []
    if initial_state is None:
        initial_state = torch.zeros(len(bounds) - 1, g.shape[2], vectors[1].shape[3], vectors[2].shape[3])
    for (start, stop), state in zip(pairwise(bounds), initial_state.split(1), strict=True):
        if stop > start:
            own = slice(None), slice(start, stop)
            output, state = plain_rule(
                *(x[own] for x in vectors), g=g[own], beta=beta[own], initial_state=state
            )
            outputs.append(output)
        ends.append(state)
    return torch.cat(outputs, dim=1), torch.cat(ends) if output_final_state else None


@contextmanager
def counting_syncs():
    """Count the calls at which a host would wait for its GPU: reading from it, and copying to it in the plain way.

    A tensor counts as the host's if it was made from Python's or numpy's values, and has not been sent to a device.
    """
    syncs, on_host = Counter(), WeakIdKeyDictionary()

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            name, keywords = function.__name__, keywords or {}
            if name in ("tolist", "numpy", "cpu") and arguments[0] not in on_host:
                syncs[name] += 1
            result = function(*arguments, **keywords)
            has_device = "device" in keywords or any(isinstance(x, torch.device) for x in arguments)
            if name in ("to", "tensor", "as_tensor") and has_device and result in on_host:
                if not keywords.get("non_blocking") and sys._getframe(1).f_code is not to_device.__code__:
                    syncs[f"{name} a device"] += 1
                on_host.pop(result := result.clone())
            return result

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            name, result = operator.overloadpacket.__name__, operator(*arguments, **keywords or {})
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            hosts = [x for x in tensors if x in on_host]
            if name == "lift_fresh" or (hosts and len(hosts) == len(tensors)):
                on_host.update({x: True for x in tree_leaves(result) if isinstance(x, torch.Tensor)})
                return result
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            if name in ("index", "index_put", "index_put_"):
                reads = any(index is not None and index.dtype == torch.bool for index in arguments[1])
            if reads or any(x.ndim for x in hosts):
                syncs[name] += 1
            return result

    with Methods(), Operators():
        yield syncs
