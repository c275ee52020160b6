"""The memory estimate against the tensors that a pass really holds, at the real shapes, on fake tensors."""

import sys
import weakref
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zoo
from tests.gpu_path import gpu_path
from tests.parts.helpers import pinned
from tests.support import SHARED, needs_shared, toy_rows, write_lines
from zoo.bases import _deltanet
from zoo.data.datasets import read_parts
from zoo.model.torsos import without_weights
from zoo.plugins import Base, Device, gpu_plan
from zoo.plugins.layout import by_budget
from zoo.plugins.manager import plugin
from zoo.registry import Registry, read_registry
from zoo.training.decision_module import DecisionModule
from zoo.training.sampler import draw
from zoo.training.stages import resolve_recipe

REAL = {"qwen": "Qwen3.5-2B", "minicpm": "MiniCPM5-2B", "gemma": "gemma-4-E2B-it"}
CARD = 14 * 10**9


class Kernel(torch.autograd.Function):
    """A GPU's fused kernel, which saves its inputs, and another tensor of about its output's size."""

    @staticmethod
    def forward(context, like, *inputs):
        context.save_for_backward(output := torch.empty_like(like), *inputs)
        return output

    @staticmethod
    def backward(context, _pull):
        return None, *map(torch.empty_like, context.saved_tensors[1:])


class Alive(TorchDispatchMode):
    """The bytes of the tensors that were made under it and still exist, now and at their most."""

    def __init__(self):
        super().__init__()
        self.now, self.most = 0, 0

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        def storages(tree):
            return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}

        result = operator(*arguments, **keywords or {})
        for storage in storages(result) - storages([arguments, keywords]):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


@cache
def corpus():
    return read_parts({"train": [str(SHARED / "corpus" / "text" / "test.jsonl")]}, Registry())["train"]


@pytest.fixture
def real_student(checkpoint):
    """Makes a student of `v19` with a base's real layers, on the GPU's path. Its tensors have no values."""

    def make(family):
        base, device = pinned(checkpoint(family)), Device("cpu", "fp16", CARD)
        torso = without_weights(plugin(family), Base(str(SHARED / "configs" / REAL[family]), None, {}))
        torso.tokenizer = base.files().tokenizer
        if family == "gemma":  # its per-layer table stays on the host
            table = torso.model.embed_tokens_per_layer
            table.weight = torch.nn.Parameter(table.weight[:1].clone())
            torso.look_up = lambda ids: torch.empty(len(ids), table.weight.shape[1])
        patch.setattr("zoo.training.module.load_checked", lambda *_: (torso, device))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for module in torso.model.modules():
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape).half(), False))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        torso.prepare("cpu")
        return DecisionModule(base, len(torso.layers), settings, device)

    def fla(query, key, value, g, beta, **_options):
        return Kernel.apply(value.detach(), query, key, value, g, beta), None

    (stage,) = resolve_recipe("v19", read_registry(), {})
    settings = stage.with_settings(loss_mean="row").settings  # the other mean reads values
    with gpu_path() as patch, ExitStack() as stack:
        patch.setattr(
            torch.nn.Module, "to", lambda module, *_, **__: module
        )  # it cannot swap fake parameters
        patch.setattr("zoo.training.module.token_budget", lambda _: 16384)
        patch.setattr(gpu_plan, "works", lambda *_: True)
        patch.setattr(gpu_plan, "_flex", lambda: lambda q, k, v, **_: Kernel.apply(q.detach(), q, k, v))
        patch.setattr(_deltanet, "kernel_fault", lambda _: None)
        patch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=fla))
        yield make


def one_pass(student, samples, tokens):
    """The loss of a pass that takes up to these tokens, and its size with padding."""
    sized = ((sample, len(prompt)) for sample in samples if (prompt := student.prompt(sample)))
    samples, prompts = student.prompts(next(by_budget(sized, tokens)), 0)
    loss = student.objective(samples, prompts)(list(range(len(prompts))))
    return loss, gpu_plan.padded_size(sum(map(len, prompts)))


@needs_shared
@pytest.mark.parametrize("family", REAL)
def test_the_estimate_is_within_a_fifth_of_the_saved_activations_and_v19_fits_14_gb(real_student, family):
    """The estimate is made on other rows than the pass, and on a quarter as many tokens."""
    rows = corpus()
    student = real_student(family)
    samples, bound = [draw(row, student.settings, "0") for row in rows[::7]], student.footprint.saved
    student.fit_to_memory(1, samples[:40])
    estimate = student.footprint
    with Alive() as alive:
        loss, tokens = one_pass(student, samples[40:], 8192)
        assert estimate.saved * tokens == pytest.approx(alive.now, rel=0.2) and alive.now < bound * tokens
    budget = student.fit_to_memory(student.settings.window)
    with Alive() as alive:
        loss, tokens = one_pass(student, samples[40:], budget)
        loss.backward()
    assert tokens >= student.settings.window and alive.most < tokens * estimate.a_token(
        student.is_checkpointing
    )
    assert estimate.fixed + alive.most < CARD


@pytest.mark.parametrize("base", ["qwen3.5-2b", "minicpm5-2b", "gemma-4-e2b"])
def test_a_dry_run_gives_v19_under_14_gb_on_a_t4_and_warns_of_a_card_that_is_too_small(monkeypatch, base):
    def dry_run(memory):
        device = Device("cuda:0", "fp16", memory, is_automatic=True)
        monkeypatch.setattr("zoo.execution.scheduler.choose_device", lambda *_: device)
        result = zoo.run_bakeoff(data, base=base, recipe="v19", dry_run=True)
        return result["estimated_memory_bytes"], any("may not fit" in said for said in result["warnings"])

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr("zoo.bakeoff.cost._weight_seconds", lambda *_: 1e-12)
    data = write_lines("toy.jsonl", toy_rows(300))
    estimate, warns = dry_run(15 << 30)
    assert estimate < CARD and not warns and dry_run(4 << 30)[1]
