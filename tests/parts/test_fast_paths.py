"""Each fast path against the plain one, with a control that must fail."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo
from tests import tiny
from tests.gpu_path import gpu_path
from tests.parts.helpers import error, logits, pinned
from tests.support import toy_rows, write_lines
from zoo.data.rows import Row
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model import torsos
from zoo.model.torsos import load_torso
from zoo.packages.loading import find_model
from zoo.parts import graphs, int8, llama_lora, torch_runtime
from zoo.plugins import gpu_plan, linears, training_plan
from zoo.plugins.batch import SEES_ALL_LEAVES, Batch, Tree
from zoo.plugins.layout import OrderedQuestion
from zoo.plugins.questions import Question
from zoo.registry.recipes import Settings
from zoo.scoring.agreement import agreement
from zoo.training.decision_module import DecisionModule
from zoo.training.sampler import Sample, schedule

IDS = np.random.default_rng(1).integers(10, 500, 700)


def torso_of(folder, layers=None):
    return load_torso(pinned(folder), layers, choose_device("cpu", "fp32"))


def student_of(folder, layers=2, **settings):
    torch.manual_seed(0)
    student = DecisionModule(pinned(folder), layers, Settings(**settings), choose_device("cpu", "fp32"))
    for factor in student.trained.values():
        factor.data.normal_(std=0.05)
    return student


def fork(trunk, *branches):
    sizes = [len(trunk), *map(len, branches)]
    positions = np.concatenate([np.arange(sizes[0]), *(sizes[0] + np.arange(size) for size in sizes[1:])])
    branch = np.repeat(np.arange(len(sizes)), sizes)
    return Tree(np.concatenate([trunk, *branches]), positions, branch, 0 * branch)


# Packing


@pytest.mark.parametrize("broken", [None, "state", "convolution"])
def test_packed_deltanet_has_the_values_and_gradients_of_the_full_model(checkpoint, monkeypatch, broken):
    from zoo.bases import _delta_rule, _deltanet

    torso, full = torso_of(checkpoint("qwen")), tiny.text_stack(tiny.full_model(checkpoint("qwen")))
    trunk, first, second, other = np.split(IDS[:400], [300, 302, 340])
    if broken == "state":

        def forgetful(*vectors, initial_state, **options):
            return _delta_rule.plain_rule(*vectors, initial_state=None, **options)

        monkeypatch.setattr(_deltanet, "plain_rule", forgetful)
    if broken == "convolution":
        monkeypatch.setattr(
            _deltanet.Piece, "before", property(lambda _: np.full(3, -1), lambda *_: None), False
        )
    batch = Batch([fork(trunk, first, second), Tree.plain(other)])
    weights = [
        model.layers[0].linear_attn.in_proj_qkv.weight.requires_grad_() for model in (torso.model, full)
    ]
    found = torso.encode(batch, np.arange(300, 400))
    rows = [(np.r_[trunk, first], 300), (np.r_[trunk, second], 300), (other, 0)]
    expected = torch.cat(
        [full(input_ids=torch.tensor(ids)[None], use_cache=False).last_hidden_state[0, n:] for ids, n in rows]
    )
    pull = torch.randn_like(found)
    gradients = [torch.autograd.grad(*pair, pull)[0] for pair in zip((found, expected), weights, strict=True)]
    errors = error(found, expected), error(*gradients)
    assert min(errors) > 0.01 if broken else max(errors) < 1e-4


@pytest.mark.parametrize("family", ["qwen", "t5"])
def test_hidden_options_can_change_places(checkpoint, family):
    torso, leaf = torso_of(checkpoint(family)), np.repeat([0, 1, 2, SEES_ALL_LEAVES], [20, 5, 4, 1])
    positions, swap, ones = np.r_[0:25, 20:24, 25], np.r_[0:20, 25:29, 20:25, 29], np.ones(30, int)
    trees = [Tree(IDS[order], positions[order], ones, leaf[order]) for order in (np.arange(30), swap)]
    first, second = (torso.encode(Batch([tree]), np.arange(30)) for tree in trees)
    visible = torso.encode(Batch([replace(trees[1], leaf=0 * leaf)]), np.arange(30))
    assert error(second, first[swap]) < 1e-4 < 0.01 < error(visible, first[swap])


def test_packed_t5_keeps_each_rows_relative_positions(checkpoint):
    torso, full = torso_of(checkpoint("t5")), tiny.text_stack(tiny.full_model(checkpoint("t5")))
    rows = np.split(IDS[:330], [40, 45, 300])
    batch, every = Batch([Tree.plain(row) for row in rows]), np.arange(330)
    expected = torch.cat([full(input_ids=torch.tensor(row)[None]).last_hidden_state[0] for row in rows])
    assert error(torso.encode(batch, every), expected) < 1e-4
    batch.positions = -batch.positions
    assert error(torso.encode(batch, every), expected) > 0.01


@pytest.mark.parametrize(("length", "key_heads"), [(1, 4), (70, 4), (64, 2)])
def test_the_plain_delta_rule_is_the_token_by_token_one(length, key_heads):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule as oracle

    from zoo.bases._delta_rule import plain_rule

    torch.manual_seed(0)
    vectors = (
        torch.randn(2, length, key_heads, 8),
        torch.randn(2, length, key_heads, 8),
        torch.randn(2, length, 4, 6),
    )
    decays = -torch.rand(2, length, 4) * torch.tensor([0.01, 0.1, 1, 30])
    options = {"g": decays, "beta": torch.rand(2, length, 4), "initial_state": torch.randn(2, 4, 8, 6)}
    expected = oracle(*vectors, **options, output_final_state=True, use_qk_l2norm_in_kernel=True)
    assert max(map(error, plain_rule(*vectors, **options), expected)) < 1e-5


# Training


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "compact"), ("qwen", "strands"), ("bert", "compact")]
)
def test_rows_of_one_state_share_it_and_keep_their_gradients(checkpoint, family, layout):
    student = student_of(checkpoint(family), layout=layout)
    questions = [Question("noul", "is it red"), Question("choice", "which", dict.fromkeys(["a", "b b", "c"]))]
    rows = [Row("id", state, question, 0, "f") for question in questions for state in ("a red ball", "a box")]
    samples, shared = student.prompts([Sample(row, OrderedQuestion(row.question)) for row in rows], 1000)
    prompts = list(map(student.prompt, samples))
    assert len(shared) == (4 if family == "bert" else 2)

    def gradient(each):
        loss = sum((number + 1) * scores.log_softmax(0)[0] for number, scores in enumerate(each))
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(student.trained.values()))])

    alone = gradient([student.logits([prompt])[0][0] for prompt in prompts])
    assert error(gradient(student.logits(shared)[0]), alone) < 1e-4
    assert error(gradient(student.logits(shared[::-1])[0]), alone) > 0.01


@pytest.mark.parametrize("family", ["llama", "minicpm"])
def test_llamas_written_out_backward_is_autograds(checkpoint, monkeypatch, family):
    """In bf16 both round, so each is measured against fp32."""
    base, batch = (
        pinned(checkpoint(family)),
        Batch([Tree.plain(IDS[:290]), fork(*np.split(IDS[290:350], [20, 45]))]),
    )

    def results(dtype, is_fused):
        torch.manual_seed(0)
        student = DecisionModule(base, 3, Settings(lora_alpha=40), choose_device("cpu", dtype))
        for factor in student.trained.values():
            factor.data.normal_(std=0.02)
        assert all("forward" in vars(layer) for layer in student.torso.layers) == is_fused
        with student.autocast():
            states = student.torso.encode(batch, np.arange(0, 350, 2)).float()
        return states, *torch.autograd.grad(states, list(student.trained.values()), torch.randn_like(states))

    fused = [results(dtype, True) for dtype in ("fp32", "bf16")]
    monkeypatch.setattr(llama_lora, "fuse", lambda *_: None)
    monkeypatch.setattr(training_plan, "LONGEST", 0)
    exact, rounded = (results(dtype, False) for dtype in ("fp32", "bf16"))
    assert max(map(error, fused[0], exact)) < 1e-5
    assert np.mean([*map(error, fused[1], exact)]) < 1.25 * np.mean([*map(error, rounded, exact)])


@pytest.mark.parametrize("causal", [True, False])
def test_attention_by_products_has_the_fused_kernels_gradients_when_few_tokens_ask(causal):
    """One tree has no query. In the long one, a block of queries needs keys that are not consecutive."""
    long = fork(*np.split(IDS[:400], [50, 250])) if causal else Tree.plain(IDS[:400])
    batch = Batch([Tree.plain(IDS[:9]), Tree.plain(IDS[:20]), long, Tree.plain(IDS[:7])])
    asking = np.r_[3:9, 30:429:2, 435]
    torch.manual_seed(0)
    query = torch.randn(1, 4, len(asking), 8, requires_grad=True)
    key, value = (torch.randn(1, 2, len(batch), 8, requires_grad=True) for _ in range(2))
    pull = torch.randn(1, len(asking), 4, 8)
    plan = training_plan.TrainingPlan(batch, causal, torch.device("cpu")).at(asking)
    for window in (None, 30):
        seen = torch.from_numpy(batch.visible(asking, np.arange(len(batch)), causal, window))
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)
        outputs = plan.attend(None, query, key, value, None, window), expected.transpose(1, 2)
        gradients = [torch.autograd.grad(output, (query, key, value), pull) for output in outputs]
        assert max(error(*outputs), *map(error, *gradients)) < 1e-5


def test_a_schedule_brings_rows_of_one_state_together_and_loses_none():
    questions = [Question("noul", f"question {number}") for number in range(4)]
    rows = [Row(f"{n} {q.instructions}", f"state {n}", q, 0, "f") for q in questions for n in range(20)]
    steps = schedule(rows, Settings(epochs=1), "seed", [1] * len(rows))
    assert sorted(draw.row.id for step in steps for draw in step) == sorted(row.id for row in rows)
    assert [len({draw.row.state for draw in step}) for step in steps] == [4] * 5


@pytest.mark.parametrize(("family", "is_wrong"), [("gemma", False), ("llama", True)])
def test_compiled_parts_are_kept_only_if_right_and_are_those_that_train(
    checkpoint, monkeypatch, family, is_wrong
):
    student, compile = student_of(checkpoint(family), 5 - 3 * is_wrong, lora_dropout=0.1), torch.compile

    def compiled(forward, options, **others):
        return (lambda x: forward(x.detach())) if is_wrong else compile(forward, backend="eager", **others)

    monkeypatch.setattr(torch, "compile", compiled)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert student.compile() == ("forward" in vars(student.torso.layers[1].mlp)) == (not is_wrong)
    assert student.torso.layers[0].mlp.up_proj.lora_dropout.default.training
    with torch.compiler.set_stance("fail_on_recompile"):
        student.torso.encode(
            Batch([Tree.plain(IDS[:32]), Tree.plain(IDS[:64])]), np.arange(7)
        ).sum().backward()


# Weights


@pytest.mark.parametrize("family", ["llama", "bert", "t5", "qwen", "gemma"])
def test_packed_weights_give_the_same_answers(trained, monkeypatch, family):
    if not linears.can_pack(torch.float32):
        pytest.skip("this build of torch has no oneDNN")
    models = []
    for is_packed in (False, True):
        monkeypatch.setattr(torch_runtime, "has_avx512", lambda layer=is_packed: layer)
        models.append(zoo.load(trained(family)))
    assert error(logits(models[1]), logits(models[0])) < 1e-4
    replaced = [layer for layer in models[1].torso.layers.modules() if isinstance(layer, torch.nn.Linear)]
    assert all(
        layer.weight.isnan().all() and layer.weight.untyped_storage().nbytes() == 4 for layer in replaced
    )


def test_a_packed_kernel_that_is_wrong_is_not_used(monkeypatch):
    product = linears._packed_product
    monkeypatch.setattr(linears, "_packed_product", lambda weight, _bias, rows: product(weight, None, rows))
    assert not linears.can_pack.__wrapped__(torch.float32)


needs_int8 = pytest.mark.skipif(not int8.is_available(), reason="this build of torch has no int8 kernel")


@needs_int8
@pytest.mark.parametrize("is_plain", [False, True])
def test_int8_survives_outlying_channels(is_plain):
    torch.manual_seed(0)
    layers, rows = torch.nn.ModuleList(torch.nn.Linear(192, 64) for _ in range(2)), torch.randn(400, 192)
    rows[:, 5], rows[:, 9] = 300 * rows[:, 5], rows[:, 9] + 200
    for layer in layers:
        layer.weight.data[:, [5, 9]] /= 200
    sample, fresh = rows.chunk(2)
    with torch.no_grad():
        expected = torch.cat([layer(fresh) for layer in layers])
        if is_plain:
            steps = fresh.abs().amax(1, keepdim=True) / 127
            fresh = (fresh / steps).round() * steps
        else:
            int8.quantise(layers, lambda: [layer(sample) for layer in layers])
        found = error(torch.cat([layer(fresh) for layer in layers]), expected)
    assert found > 0.2 if is_plain else found < 0.03


@needs_int8
@pytest.mark.parametrize("family", ["llama", "bert", "t5", "qwen"])
def test_int8_answers_as_fp32_nearly_does(trained, family):
    """Random weights magnify any rounding, so bf16, which has 8 bits too, sets the scale."""
    weights = find_model(trained(family)).weights.on_trial()
    exact, half, rough = (
        logits(Decider(weights, choose_device("cpu", dtype))) for dtype in ("fp32", "bf16", "int8")
    )
    assert 0 < error(rough, exact) < 8 * error(half, exact)


@needs_int8
def test_a_package_holds_its_int8_check_and_eval_and_decide_use_it(cli, checkpoint, monkeypatch):
    rows = write_lines("toy.jsonl", toy_rows(90))
    cli(
        "train",
        "--base",
        checkpoint("llama"),
        "--data",
        rows,
        "--name",
        "m",
        "--set",
        "max_steps=20",
        "--set",
        "lr=0.01",
    )
    check = find_model("m").weights.spec.precisions["int8"]
    assert check.rows >= 5 and check.passes("int8") and check.largest_difference > 0
    row = {**toy_rows(1)[0], "state": "a state that training never saw"}
    cli("eval", "m", write_lines("one.jsonl", [row]), "--precision", "int8", "--predictions", "out.jsonl")
    request = write_lines("request.jsonl", [{"state": row["state"], "questions": {"q": row["question"]}}])
    answers = [
        cli("decide", "m", request, "--precision", dtype).json["answers"]["q"] for dtype in ("int8", "fp32")
    ]
    stored = json.loads(Path("out.jsonl").read_text())
    assert answers[0]["noul"] == pytest.approx(stored["probs"][1], abs=1e-4)
    assert answers[0]["noul"] == pytest.approx(answers[1]["noul"], abs=0.05) and answers[0] != answers[1]
    cli("verify", "m", "--precision", "int8")
    arguments = "--base", checkpoint("llama"), "--data", rows, "--name", "n", "--precision", "int8"
    assert "int8 is for answering" in cli("train", *arguments, code=2).err


def test_the_check_counts_changed_answers_and_refits_temperatures(trained):
    spec = find_model(trained("llama")).weights.spec
    exact = list(np.random.default_rng(0).normal(size=(200, 2)))
    rows = [Row(str(number), "state", Question("noul", "ok"), 0, "f") for number in range(200)]
    flat = agreement(spec, rows, exact, [0.8 * scores for scores in exact], refits=True)
    assert (flat.changed, flat.temperature_factors) == (0, {"noul": pytest.approx(0.8, abs=1e-3)})
    assert flat.largest_difference < 1e-3
    checked = spec.model_copy(update={"precisions": {"int8": flat}})
    assert checked.temperature("noul", False, "int8") == pytest.approx(
        0.8 * spec.temperature("noul", False), 1e-2
    )
    assert (
        agreement(spec, rows, exact, [*(-scores for scores in exact[:3]), *exact[3:]], refits=False).changed
        == 3
    )


# CUDA graphs, with a stand-in that runs the captured function again. tests/parts/test_gpu.py has the real ones.


@pytest.mark.parametrize(
    ("family", "flaw"),
    [(family, None) for family in ("llama", "bert", "t5", "qwen", "gemma")]
    + [("qwen", "no kernel"), ("llama", "stale output"), ("llama", "stale plan"), ("qwen", "stale plan")],
)
@torch.inference_mode()
def test_a_graph_gives_the_plain_states_or_is_dropped(checkpoint, family, flaw):
    torso, replays = torso_of(checkpoint(family), {"gemma": 20, "qwen": 4}.get(family)), []

    def capture(run, _device):
        """A real graph runs no Python again, so here too the plan's own batch is out of reach."""
        captured, plan = run(), run.__self__.plan
        batch, constants = plan.batch, {key: dict(found) for key, found in plan._placed.items()}

        def replay():
            replays.append(1)
            plan.batch, plan._placed = batch, constants
            return captured if flaw == "stale output" else run()

        return replay

    batches = [Batch([Tree.plain(IDS[size : 2 * size])]) for size in (50, 40, 64, 33)]
    batches += [Batch([Tree.plain(IDS[:cut]), Tree.plain(IDS[cut:150])]) for cut in (9, 70, 140)]
    for cuts in [[30, 40], [3, 4, 150], [140, 150], [65, 130]] if torso.causal else []:
        batches.append(Batch([fork(*np.split(IDS[: 160 + cuts[0] // 5], cuts))]))
    expected = [torso.encode(batch, np.arange(0, len(batch), 3)) for batch in batches]
    graphed = graphs.Graphs(torso)
    with gpu_path() as patch:
        patch.setattr(graphs, "capture", capture)
        if flaw == "no kernel":
            patch.setattr(gpu_plan, "DTYPES", set())
        if flaw == "stale plan":
            patch.setattr(gpu_plan.GpuPlan, "refill", lambda *_: None)
        for batch, states in zip(batches, expected, strict=True):
            assert error(graphed.encode(batch, np.arange(0, len(batch), 3)), states) < 1e-3
    assert graphed.is_on == (flaw in (None, "no kernel"))
    if graphed.is_on:  # all but the first batch of each length and form
        assert len(replays) == len(batches) - (3 if torso.is_recurrent else 2)


def test_a_base_is_read_once_and_no_user_changes_it_for_the_next(trained, monkeypatch):
    folders, reads, build = [trained("llama"), trained("llama", 1)], [], torsos.build_torso
    expected = [logits(zoo.load(folder)) for folder in folders]
    monkeypatch.setattr(torsos, "build_torso", lambda *arguments: reads.append(1) or build(*arguments))
    with torsos.loading_once():
        found = [logits(zoo.load(folder)) for folder in folders * 2]
    assert len(reads) == 1
    assert all(map(torch.equal, found, expected * 2)) and not torch.equal(*expected)
