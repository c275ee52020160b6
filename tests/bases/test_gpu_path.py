"""The GPU's code path, selected on a CPU, against the plain one. `tests/parts/test_gpu.py` needs a real GPU."""

import json
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.gpu_path import counting_syncs, gpu_path
from tests.parts.helpers import error, pinned
from tests.support import SHARED, needs_shared
from zoo.bases import _delta_rule, _deltanet
from zoo.bench.stand_in import write_stand_in
from zoo.data.datasets import read_parts
from zoo.hardware import choose_device
from zoo.model.torsos import load_torso
from zoo.plugins import attention, encoding, gpu_plan
from zoo.plugins.batch import SEES_ALL_LEAVES, Batch, Tree
from zoo.plugins.gpu_plan import FLEX, TILE, VARLEN, GpuPlan, Heads
from zoo.plugins.linear import watching
from zoo.plugins.tensors import to_device
from zoo.registry import Registry
from zoo.registry.recipes import Settings
from zoo.training.decision_module import DecisionModule
from zoo.training.sampler import schedule
from zoo.training.trainer import Trainer

CPU = torch.device("cpu")
SHORT_GEMMA = {
    **tiny.CONFIGS["gemma"]["text_config"],
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
"""One layer of each kind: with a window and without, with keys of its own and with borrowed ones."""
SHORT_QWEN = {
    **tiny.CONFIGS["qwen"]["text_config"],
    **{
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
    },
}
CONFIGS = {
    "qwen": SHORT_QWEN,
    "minicpm": {**tiny.CONFIGS["minicpm"], "num_hidden_layers": 2},
    "gemma": SHORT_GEMMA,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, checkpoint):
    root = tmp_path_factory.mktemp("short")
    whole = {name: {**tiny.CONFIGS[name], "text_config": CONFIGS[name]} for name in ("qwen", "gemma")}
    short = {name: tiny.write_checkpoint(root / name, name, config) for name, config in whole.items()}
    return lambda family: short.get(family) or checkpoint(family)


def softened(torso):
    """Gemma does not scale its scores, so with random weights its attention is sharp enough to magnify rounding."""
    for name, weight in torso.model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.data *= 0.2
    return torso


def batch_of(lengths, trees=False, causal=True, seed=0):
    draw = np.random.default_rng(seed).integers
    rows = [Tree.plain(draw(10, 500, length).tolist()) for length in lengths]
    if trees:
        leaf = np.repeat([0, 1, 2, SEES_ALL_LEAVES], [140, 5, 4, 1])
        rows.insert(1, Tree(draw(10, 500, 150), np.r_[:145, 140:144, 145], np.ones_like(leaf), leaf))
    if trees and causal:
        forked = Tree.branching(draw(10, 500, 70), [draw(10, 500, length) for length in (2, 130, 9)])
        forked.leaf[-6:] = [1, 1, 2, 2, 2, SEES_ALL_LEAVES]
        rows.append(forked)
    return Batch(rows)


def calls_of(patch):
    """Count the calls of each way to attend, and of each delta rule."""
    calls = Counter()

    def counted(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    for name, kernel in gpu_plan.KERNELS.items():
        patch.setitem(gpu_plan.KERNELS, name, counted(name, kernel))
    patch.setattr(gpu_plan, "sdpa", counted("SDPA", gpu_plan.sdpa))
    for rule in (_delta_rule.KernelRule, _delta_rule.PackedRule):
        patch.setattr(rule, "run", counted(rule.__name__, rule.run))
    return calls


CASES = {
    VARLEN: ([1, 33, 290, 16, 230], False),
    FLEX: ([1, 33, 150, 230], True),
    "SDPA": ([1, 33, 150, 230], True),
    "SDPA, small": ([1, 33], True),
}


@pytest.mark.parametrize(
    ("family", "case"),
    [(family, case) for family in CONFIGS for case in CASES]
    + [("modernbert", VARLEN), ("modernbert", FLEX), ("t5", "SDPA"), ("mpnet", "SDPA")],
)
def test_values_and_gradients_are_the_plain_paths_in_one_call_a_layer(folder, family, case):
    torso = softened(load_torso(pinned(folder(family)), None, choose_device("cpu", "fp32")))
    batch, weights = batch_of(*CASES[case], torso.causal), list(torso.layers.requires_grad_().parameters())
    positions = np.arange(0, len(batch), 3)
    pull = torch.randn(len(positions), torso.width, generator=torch.Generator().manual_seed(0))

    def results(batch):
        states = torso.encode(batch, positions)
        return states, torch.cat([g.flatten() for g in torch.autograd.grad(states, weights, pull)])

    expected, one_row = results(batch), results(Batch([Tree.plain(batch.ids.tolist()[:500]), *batch.trees]))
    with gpu_path() as patch:
        if case == "SDPA" and not torso.position_bias:
            patch.setattr(gpu_plan, "DTYPES", set())
        calls = calls_of(patch)
        results(batch)
        calls.clear()  # of the checks
        assert max(map(error, results(batch), expected)) < 1e-4 < 0.01 < min(map(error, one_row, expected))
    wanted = {case.removesuffix(", small"): len(torso.layers) - (family == "qwen")}
    if family == "qwen":  # trunks, branches and leaves are three levels
        wanted["PackedRule" if case == "SDPA" else "KernelRule"] = 1 if case == VARLEN else 3
    assert calls == wanted


@pytest.mark.parametrize("family", CONFIGS)
def test_training_with_checkpointing_checks_its_kernels_inside_a_layer(folder, family):
    """In bf16, a few tokens of such narrow models turn the gradient far, so the plain path's error sets the scale."""
    batch, base = batch_of(*CASES[VARLEN]), pinned(folder(family))

    def gradient(dtype):
        torch.manual_seed(0)
        settings, layers = Settings(checkpointing=True), CONFIGS[family]["num_hidden_layers"]
        student = DecisionModule(base, layers, settings, choose_device("cpu", dtype))
        student.fit_to_memory(1)
        with student.autocast():
            states = softened(student.torso).encode(batch, np.arange(len(batch))).float()
        found = torch.autograd.grad(states, list(student.trained.values()), torch.randn_like(states))
        return torch.cat([values.flatten() for values in found])

    exact, rounded = gradient("fp32"), gradient("bf16")
    with gpu_path() as patch:
        calls = calls_of(patch)
        assert error(gradient("fp32"), exact) < 1e-4
        assert error(gradient("bf16"), exact) < 2 * error(rounded, exact)
    assert calls[VARLEN] and not calls["SDPA"]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 5, 200])
def test_flex_attention_skips_most_tiles_and_none_that_a_token_sees(causal, window):
    """The kernel reads this table, which torch's reference for a CPU does not."""
    many = Tree.branching([0] * 300, [[0] * 90] * 12) if causal else Tree.plain([0] * 1380)
    trees = [many, *batch_of([1, 700, 129, 127, 5, 400], True, causal).trees]
    batch = Batch([*trees, Tree.plain([0] * (-sum(map(len, trees)) % TILE))])
    every, tiles = np.arange(len(batch)), len(batch) // TILE
    seen = batch.visible(every, every, causal, window).reshape(tiles, TILE, tiles, TILE).any(axis=(1, 3))
    kept = GpuPlan(batch, causal, CPU)._block_mask(window).to_dense()[0, 0].numpy()
    assert kept[seen].all() and kept.sum() < min(2 * seen.sum(), kept.size / 2)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("raises", "RuntimeError: no such kernel"),
        ("window", "its values differ"),
        ("backward", "its gradients differ"),
    ],
)
def test_a_wrong_attention_kernel_is_not_used_and_the_cause_is_told(caplog, monkeypatch, flaw, cause, trains):
    def wrong(plan, query, key, value, scaling, window):
        if flaw == "raises":
            raise RuntimeError("no such kernel")
        key, window = (
            2 * key - key.detach() if flaw == "backward" else key,
            window and window + (flaw == "window"),
        )
        return gpu_plan._by_varlen(plan, query, key, value, scaling, window)

    monkeypatch.setattr("zoo.progress.logger.propagate", True)
    with gpu_path() as patch:
        patch.setitem(gpu_plan.KERNELS, VARLEN, wrong)
        is_used = gpu_plan.works(VARLEN, Heads(4, 1, 64, 64, 1.0), True, torch.bfloat16, CPU, trains)
    assert is_used == (flaw == "backward" and not trains)
    assert (cause in caplog.text) != is_used


def test_a_delta_rule_kernel_whose_backward_raises_still_answers_and_its_advice_is_told():
    def kernel(*inputs, **options):
        output, ends = right(*inputs, **options)
        if output.requires_grad:
            output.register_hook(lambda _: int("install tilelang"))
        return output, ends

    use = _deltanet.Use((2, 16), (4, 16), torch.bfloat16, CPU, trains=False, has_branches=True)
    with gpu_path() as patch:
        right = sys.modules["fla.ops.gated_delta_rule"].chunk_gated_delta_rule
        patch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
        assert _deltanet.kernel_fault(use) is None
        assert "install tilelang" in _deltanet.kernel_fault(use._replace(trains=True))


@pytest.mark.skipif(not find_spec("fla") or not find_spec("triton"), reason="needs flash-linear-attention")
def test_the_real_delta_rule_kernels_agree_as_they_are_called():
    printed = subprocess.check_output([sys.executable, "-m", "tests.bases.interpreted"])
    found = json.loads(printed.splitlines()[-1])
    assert list(found["faults"].values()) == [None] * 4, found
    assert not found["syncs"] and "values differ" in found["control"]


@pytest.mark.parametrize("size", [1, 2, 7, 64])
def test_the_inverse_by_products_is_the_solvers(size):
    """Keys that are all alike make the hardest system: its powers grow as binomial coefficients."""
    lower = torch.stack(
        [torch.ones(size, size), torch.rand(size, size, generator=torch.Generator().manual_seed(0))]
    )
    expected = torch.linalg.solve_triangular(lower, torch.eye(size), upper=False, unitriangular=True)
    assert error(_delta_rule.inverse(lower), expected) < 1e-5


def test_off_the_cpu_sdpa_gets_no_view_of_shared_keys(monkeypatch):
    given = []
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *x, **_: given.extend(x[:3])
    )
    query, key = (torch.empty(1, heads, 33, 512, device="meta") for heads in (8, 1))
    attention.sdpa(query, key, key, torch.empty(1, 1, 33, 33, device="meta"), 1.0)
    assert [x.stride() for x in given] == [query.stride()] * 3


def test_passes_stay_within_the_budget_and_take_no_new_size_once_one_fits():
    sizes, counts = (
        encoding.PassSizes(5000),
        [3000, 2000, 4990, *range(2100, 2800, 100), 100, 3100, 5000, 7000],
    )
    found = list(map(sizes, counts))
    assert all(size >= count and size % TILE == 0 for size, count in zip(found, counts, strict=True))
    assert set(found[10:-1]) <= set(found[:10]) and max(found[:-1]) == 5120


def test_the_count_of_syncs_sees_each_kind():
    values = torch.ones(3)
    with counting_syncs() as syncs:
        float(torch.tensor([1.0]).sum()), values[to_device(torch.from_numpy(np.arange(2)), CPU)]
        assert not syncs
        values.tolist(), float(values[0]), values[values > 0], values[[0, 1]], torch.tensor([1]).to(CPU)
    assert syncs.total() == 5, syncs


@needs_shared
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen", "strands"), ("minicpm", "compact"), ("gemma", "strands")]
)
def test_fifty_steps_of_the_corpus_keep_their_calls_their_shapes_and_one_sync(tmp_path, family, layout):
    """Each kernel is replaced by a sum of its inputs, since only what it is given counts here."""
    rows = read_parts({"train": [str(SHARED / "corpus" / "text" / "train.jsonl")]}, Registry())["train"]
    write_stand_in(CONFIGS[family], tmp_path / "base", [str(row.state) for row in rows[::10]], "cpu")
    settings = Settings(layout=layout, rows_per_step=32, max_steps=50, lora_rank=2, head_dim=8)
    layers = CONFIGS[family]["num_hidden_layers"]
    student = DecisionModule(pinned(tmp_path / "base"), layers, settings, choose_device("cpu", "fp32"))
    trainer, calls = Trainer(student, "seed", 16384), []
    if family == "gemma":  # its table stays on the host
        table = student.torso.look_up(np.arange(4096)).float().numpy()
        student.torso.look_up = lambda ids: torch.from_numpy(table[ids])

    def attend(query, key, value, *_others, **options):
        mask = options.get("block_mask")
        calls.append(
            ("attention", query.shape, key.shape, mask.kv_indices.shape if mask else _others[0].shape)
        )
        return query + attention.repeated(key + value, query.shape[1])

    def recur(query, key, value, g, beta, *, cu_seqlens, **_options):
        calls.append(("recurrence", query.shape, value.shape, cu_seqlens.shape))
        return value + (query + key).mean(2, keepdim=True) * (g + beta)[..., None], None

    first_seen, tokens = {}, []
    with gpu_path() as patch, watching(student.torso.layers, lambda _, x: calls.append(("linear", x.shape))):
        patch.setattr(gpu_plan, "varlen_attn", attend)
        patch.setattr(gpu_plan, "_flex", lambda: attend)
        patch.setattr(gpu_plan, "works", lambda *_: True)
        patch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=recur))
        patch.setattr(_deltanet, "kernel_fault", lambda _: None)
        patch.setattr(trainer.optimiser, "step", lambda: None)  # fused, it reads values on a CPU alone
        for number, samples in enumerate(schedule(rows, settings, "seed", [1] * len(rows))):
            calls.clear()
            with counting_syncs() as syncs:
                trainer.step(samples, number, 50)
            assert 1 <= syncs.total() <= 2, syncs
            assert len(samples) == 32 and sum(call[0] != "linear" for call in calls) == layers
            first_seen = dict.fromkeys(calls, number) | first_seen
            tokens.append(max(call[1][-2] for call in calls if call[0] == "linear"))
    assert number == 49 and max(first_seen.values()) < 10
    assert len(set(tokens)) <= 10 and sum(tokens) < 1.25 * trainer.record["tokens"]
