"""On a CPU, a tree's states do not depend on the rest of its batch, down to the last bit of bf16."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint as recomputed

import zoo
from tests import tiny
from tests.architectures import FIELDS
from tests.support import probabilities, toy_rows
from zoo.hardware import choose_device
from zoo.model.torsos import build_torso, load_torso
from zoo.plugins import Base, linears
from zoo.plugins.batch import SEES_ALL_LEAVES, Batch, Tree
from zoo.plugins.fixed import Gelu
from zoo.plugins.manager import claimant
from zoo.plugins.tiny import tiny_checkpoint
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase

FAMILIES = ["llama", "bert", "mpnet", "modernbert", "t5", "qwen", "gemma"]
LENGTHS = [1, 2, 9, 16, 17, 23, 23, 32, 40, 75, 131]


def load(folder, dtype):
    base = Base(str(folder))
    torso = build_torso(claimant(base.config["model_type"]), base, None, dtype)
    torso.prepare("cpu")
    return torso


def requests(torso, lengths):
    """Plain trees, and trees with as many branches and leaves as the torso takes."""
    draw = np.random.default_rng(0).integers
    trees = [Tree.plain(draw(10, 300, length).tolist()) for length in lengths]
    for state in (11, 30):
        if torso.causal:
            positions, branch = np.r_[: state + 9, state : state + 5], np.repeat([0, 1, 2], [state, 9, 5])
            trees.append(Tree(draw(10, 300, state + 14), positions, branch, 0 * branch))
        if torso.packs:
            leaf = np.repeat([0, 1, 2, SEES_ALL_LEAVES], [state, 3, 3, 1])
            positions = np.r_[: state + 3, state : state + 4]
            trees.append(Tree(draw(10, 300, state + 7), positions, np.ones_like(leaf), leaf))
    return trees


@torch.inference_mode()
def assert_each_is_as_alone(torso, trees):
    if linears.can_pack(torch.bfloat16):  # as a model that answers has them
        linears.pack(torso.layers, lambda: torso.encode(Batch(trees[:3]), np.arange(2)))
    for order in (trees, trees[::-1] + trees[2:4] * 6):
        batch = Batch(order)
        together = torso.encode(batch, np.arange(len(batch))).split([len(tree) for tree in order])
        last = torso.encode(batch, batch.bounds[1:] - 1)
        for tree, states, final in zip(order[: len(trees)], together, last, strict=False):
            assert torch.equal(states, torso.encode(Batch([tree]), np.arange(len(tree)))), len(tree)
            assert torch.equal(final, torso.encode(Batch([tree]), np.array([len(tree) - 1]))[0]), len(tree)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_tree_is_as_alone(checkpoint, family):
    torso = load(checkpoint(family), torch.bfloat16)
    assert_each_is_as_alone(torso, requests(torso, [*LENGTHS, 290]))


@pytest.mark.parametrize("model_type", ["bloom", "mamba", "deberta-v2", "lfm2"])
def test_a_padded_row_is_as_alone(tmp_path, model_type):
    torso = load(tiny_checkpoint(tmp_path / "base", model_type, **FIELDS[model_type]), torch.bfloat16)
    assert not torso.packs
    assert_each_is_as_alone(torso, requests(torso, [*LENGTHS, 255, 256]))


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("qwen", {}), ("bert", {"layout": "separate"})]
)
def test_copies_of_a_request_get_one_answer_in_bf16(trained, family, settings):
    model = zoo.load(trained(family, **settings), precision="bf16")
    request = {"state": "a small red ball in the box"}
    mixed = [each for row in toy_rows(12) for each in (request, {"state": row["state"]})]
    alone = probabilities(model.decide_many(request))
    assert [probabilities(reply) for reply in model.decide_many(mixed)[::2]] == [
        pytest.approx(alone, abs=1.1e-4)
    ] * 12


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_gives_each_bf16_value_one_result_wherever_it_stands(approximate):
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    values, gelu = values[values.abs() < 100], Gelu(approximate)
    strided = torch.stack([values, values], dim=1)[:, 0]
    assert torch.equal(
        gelu(values), torch.cat([gelu(few) for few in strided.tensor_split(len(values) // 20)])
    )
    exact = torch.nn.functional.gelu(values.double(), approximate=approximate)
    assert torch.allclose(gelu(values).double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("name", ["minilm-l6", "smollm2-135m"])
def test_a_real_torso_s_tree_is_as_alone(name):
    torso = load_torso(NamedBase.find(name, read_registry()).pinned, 3, choose_device("cpu", "bf16"))
    assert_each_is_as_alone(torso, requests(torso, LENGTHS))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_gets_the_full_model_s_gradient(checkpoint, family):
    """Training has an attention kernel of its own. It also runs under autocast, and with layers recomputed."""
    torso, full = (
        load(checkpoint(family), torch.float32),
        tiny.text_stack(tiny.full_model(checkpoint(family)).double()),
    )
    trees = [Tree.plain(np.random.default_rng(n).integers(10, 300, n).tolist()) for n in (7, 30, 12, 270)]
    batch, pull = Batch(trees), torch.randn(319, torso.width, generator=torch.Generator().manual_seed(0))

    torso.model.double()
    for name, weight in [*torso.model.named_parameters(), *full.named_parameters()]:
        if name.endswith(
            "q_norm.weight"
        ):  # 35 layers of sharp attention would magnify the norms' fp32 rounding
            weight.data *= 0.2

    def gradient(layers, states):
        found = torch.autograd.grad((states * pull).sum(), list(layers.parameters()))
        return torch.cat([values.flatten() for values in found])

    alone = torch.cat([full(input_ids=torch.tensor(tree.ids)[None]).last_hidden_state[0] for tree in trees])
    expected = gradient(
        full.get_submodule(torso.layers_path.removeprefix("encoder." * (family == "t5"))), alone
    )
    torso.layers.requires_grad_()
    first, forward = torso.layers[0], torso.layers[0].forward
    first.forward = lambda *arguments, **options: recomputed(
        forward, *arguments, use_reentrant=False, **options
    )
    found = gradient(torso.layers, torso.encode(batch, np.arange(319)))
    assert (found - expected).norm() < 1e-4 * expected.norm()
    # In these narrow models, bf16 turns an occasional row's gradient far, in transformers' own classes too.
    torso.model.float()
    cosines = []
    for row in np.random.default_rng(0).integers(10, 300, (7, 20)):
        gradients, pull = [], pull[:20]
        for is_narrow in (True, False):
            with torso.tapped([2]), torch.autocast("cpu", torch.bfloat16, enabled=is_narrow):
                states = torso.encode(Batch([Tree.plain(row.tolist())]), np.arange(20))
            gradients.append(gradient(torso.layers[:2], states))
        cosines.append(float(torch.cosine_similarity(*gradients, dim=0)))
    assert np.median(cosines) > 0.98


GROWTH = """
import psutil, torch, zoo.hardware
weight, before = torch.ones(384, 384, dtype=torch.bfloat16), psutil.Process().memory_info().rss
for rows in range(20, 620):
    torch.nn.functional.linear(weight.new_ones(rows, 384), weight)
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN runs no bf16 here")
def test_memory_is_bounded_over_products_of_many_shapes():
    unset = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    bounded, control = (
        int(subprocess.check_output([sys.executable, "-c", GROWTH], env=unset | settings))
        for settings in ({}, {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024"})
    )
    assert bounded < control / 2
