"""What small cards and Macs need, selected on a CPU: fp16, running out of memory, and the choice of MPS."""

import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from tests import tiny
from tests.gpu_path import counting_syncs, gpu_path
from tests.parts.helpers import pinned
from tests.support import toy_rows, write_lines
from zoo import hardware
from zoo.data.rows import parse_row, read_rows
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model import torsos
from zoo.model.precision import FP32_MEMORY, permitted
from zoo.packages.loading import find_model
from zoo.plugins import Device
from zoo.plugins.network import Network
from zoo.registry.recipes import Settings
from zoo.scoring.scorer import row_logits
from zoo.scoring.timing import latencies
from zoo.store import Artifact
from zoo.training import trainer
from zoo.training.decision_module import DecisionModule
from zoo.training.distributed import ProcessGroup
from zoo.training.reference_lm import ReferenceLM
from zoo.training.sampler import draw

SMALL = {"max_steps": 3, "rows_per_step": 6, "head_dim": 16}
ERRORS = {
    "cuda": torch.OutOfMemoryError("injected"),
    "mps": RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GiB, max allowed: 9.07 GiB)."),
}


def rows_of(count):
    return [parse_row(raw, Path()) for raw in toy_rows(count)]


def samples_of(count):
    return [draw(row, Settings(), "0") for row in rows_of(count)]


def student_of(folder, precision="fp32", **settings):
    torch.manual_seed(0)
    return DecisionModule(pinned(folder), 2, Settings(**settings), choose_device("cpu", precision))


@pytest.fixture
def old_card(monkeypatch):
    """`auto` means fp16, as on a card with no bf16."""
    for module in ("zoo.hardware", "zoo.scoring.agreement"):
        monkeypatch.setattr(f"{module}.fastest_dtype", lambda _: "fp16")


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_a_card_gets_the_half_precision_that_it_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.fastest_dtype("cuda:0") == dtype


def gradients_of_a_step(student, samples):
    """Those that the optimiser is given last, and how many steps it has counted."""
    loop, found = trainer.Trainer(student, "0", 1024), []
    loop.optimiser.register_step_pre_hook(
        lambda *_: found.append(torch.cat([p.grad.flatten() for p in student.trained.values()]))
    )
    loop.step(samples, 0, 1)
    return found, {int(state["step"]) for state in loop.optimiser.state.values()}


@pytest.mark.parametrize("family", ["minicpm", "qwen", "gemma"])
def test_loss_scaling_keeps_gradients_that_fp16_would_lose(checkpoint, monkeypatch, family):
    samples = [replace(sample, row=replace(sample.row, weight=2e-5)) for sample in samples_of(4)]

    def gradient(precision):
        student = student_of(checkpoint(family), precision, loss_mean="row", lora_dropout=0.0)
        return gradients_of_a_step(student, samples)[0][-1]

    exact, scaled = gradient("fp32"), gradient("fp16")
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", 1.0)
    assert (scaled - exact).norm() < 0.05 * exact.norm() < (gradient("fp16") - exact).norm()


def test_a_step_that_overflows_fp16_is_done_again_and_counts_once(checkpoint, monkeypatch):
    (expected,), _ = gradients_of_a_step(student_of(checkpoint("llama"), "fp16"), samples_of(4))
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", 2.0**26)
    found, steps = gradients_of_a_step(student := student_of(checkpoint("llama"), "fp16"), samples_of(4))
    assert not found[0].isfinite().all() and steps == {1}
    assert (found[-1] - expected).norm() < 0.01 * expected.norm()
    assert all(factor.isfinite().all() for factor in student.trained.values())


def test_an_old_card_trains_and_answers_in_fp16_once_it_is_checked(checkpoint, trained, old_card):
    result = zoo.train(checkpoint("llama"), write_lines("toy.jsonl", toy_rows(60)), "m", set=SMALL)
    assert result["training"]["dtype"] == "fp16" and result["precisions"]["fp16"]["passed"]
    assert zoo.load("m", runtime="torch").device.dtype == "fp16"
    unchecked = find_model("m").weights.with_spec(precisions={})
    assert Decider(unchecked, choose_device()).device.dtype == "fp32"


def test_fp16_goes_unchecked_only_if_the_loaded_weights_do_not_fit_in_fp32(trained):
    spec = find_model(trained("gemma")).weights.spec.model_copy(update={"precisions": {}})
    loaded = torsos.load_torso(spec.base, spec.layers, choose_device("cpu", "fp32")).model
    needed = sum(weight.nbytes for weight in loaded.parameters()) / FP32_MEMORY
    cards = (Device("cuda:0", "fp16", int(share * needed), is_automatic=True) for share in (1.02, 0.9))
    assert [permitted(spec, card, "m").dtype for card in cards] == ["fp32", "fp16"]


def test_a_base_that_overflows_fp16_trains_and_answers_in_fp32(old_card, capfd):
    file = tiny.write_checkpoint(Path("loud"), "llama") / "model.safetensors"
    scaled = {k: v * (3e3 if "mlp.up" in k or "mlp.gate" in k else 1) for k, v in load_file(file).items()}
    save_file(scaled, file, {"format": "pt"})
    settings = {**SMALL, "anchor_weight": 0.3}
    result = zoo.train("./loud", write_lines("toy.jsonl", toy_rows(60)), "m", set=settings)
    assert "fp16 cannot hold its values" in capfd.readouterr().err
    assert result["training"]["dtype"] == "fp32" and not result["precisions"]["fp16"]["passed"]
    assert zoo.load("m", runtime="torch").device.dtype == "fp32"


def limit_passes(monkeypatch, tokens, error=ERRORS["mps"]):
    """A torso cannot take more than these tokens at once. Returns the sizes that it refused."""
    batch, refused = Network.batch, []

    def limited(self, trees):
        if (size := sum(map(len, trees))) > tokens:
            refused.append(size)
            raise error
        return batch(self, trees)

    monkeypatch.setattr(Network, "batch", limited)
    monkeypatch.setattr(hardware, "free_memory", lambda: None)  # each collection takes a third of a second
    return refused


def test_training_scoring_and_teaching_go_on_in_smaller_passes(checkpoint, monkeypatch):
    data, settings = write_lines("toy.jsonl", toy_rows(40)), {**SMALL, "anchor_weight": 0.3}

    def run(home):
        monkeypatch.setenv("ZOO_HOME", str(Path(home).absolute()))
        zoo.train(checkpoint("llama"), data, "m", set={**settings, "lora_dropout": 0.0, "head_dropout": 0.0})
        zoo.teach("m", data, f"{home}.jsonl")
        return np.concatenate([row.teacher for row in read_rows(Path(f"{home}.jsonl"))])

    expected, refused = run("roomy"), limit_passes(monkeypatch, 200)
    assert run("cramped") == pytest.approx(expected, abs=1e-3) and len(refused) >= 4


def test_questions_that_do_not_fit_together_are_scored_apart(trained, monkeypatch):
    model, rows = zoo.load(trained("llama"), runtime="torch"), rows_of(9)
    rows = [replace(row, state=rows[0].state) for row in rows]
    expected, budget = row_logits(model, rows, int), model.runtime.pass_tokens
    longest = max(
        len(model.prepare({"state": r.state, "questions": {"q": r.question.dump()}})[1][0]) for r in rows
    )
    with monkeypatch.context() as patch:
        limit_passes(patch, 3)
        with pytest.raises(zoo.CheckError, match=r"out of memory on a single prompt of \d+ tokens"):
            row_logits(model, rows, int)
    assert model.runtime.pass_tokens == budget, "what cannot fit must not slow later requests"
    limit_passes(monkeypatch, longest, ERRORS["cuda"])
    assert np.concatenate(row_logits(model, rows, int)) == pytest.approx(np.concatenate(expected), abs=1e-5)


def test_another_runtime_error_is_not_taken_for_want_of_memory(trained, monkeypatch):
    model = zoo.load(trained("llama"), runtime="torch")
    refused = limit_passes(monkeypatch, 3, RuntimeError("an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        row_logits(model, rows_of(6), int)
    assert len(refused) == 1


def test_checkpointing_wins_back_the_budget_and_a_resumed_run_keeps_both(checkpoint, monkeypatch):
    def fail_unless_checkpointing(student):
        def hook(layer, _inputs):
            if not layer.training:
                raise ERRORS["mps"]

        student.torso.layers[0].register_forward_pre_hook(hook)
        return trainer.Trainer(student, "0", 512)

    first, second = (fail_unless_checkpointing(student_of(checkpoint("llama"))) for _ in range(2))
    first.step(samples_of(8), 0, 2)
    second._restore(first._state())
    assert [(loop.budget, loop.module.is_checkpointing) for loop in (first, second)] == [(1024, True)] * 2


@pytest.mark.parametrize("more", [{}, {"tokens_per_step": 300}])
def test_the_anchor_and_the_student_are_never_in_memory_together(checkpoint, monkeypatch, more):
    build, loaded, beside, anchors = torsos.build_torso, [], [], ReferenceLM.anchors

    def watched(*arguments):
        beside.append(sum(model() is not None for model in loaded))
        loaded.append(weakref.ref((torso := build(*arguments)).model))
        return torso

    def stop(*_):
        raise StopIteration

    monkeypatch.setattr(torsos, "KEPT_MEMORY", 0)  # as for a base that is large for its device
    monkeypatch.setattr(ReferenceLM, "anchors", lambda *given: [anchors(*given), beside.append("anchors")][0])
    monkeypatch.setattr(torsos, "build_torso", watched)
    monkeypatch.setattr(trainer.Trainer, "run", stop)
    settings = {"max_steps": 3, "anchor_weight": 0.3, **more}
    with pytest.raises(StopIteration):
        zoo.train(checkpoint("llama"), write_lines("toy.jsonl", toy_rows(40)), "m", set=settings)
    assert beside[-3:] == [0, "anchors", 0]


def test_the_next_step_is_prepared_before_the_host_waits_for_this_one(checkpoint, monkeypatch):
    student, events, samples = student_of(checkpoint("llama")), [], samples_of(12)
    loop, prompts, tolist = trainer.Trainer(student, "0", 1024), student.prompts, torch.Tensor.tolist
    monkeypatch.setattr(student, "prompts", lambda *given: events.append("prepare") or prompts(*given))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: events.append("wait") or tolist(tensor))
    loop.optimiser.register_step_post_hook(lambda *_: events.append("queued"))
    steps = [samples[start : start + 4] for start in (0, 4, 8)]
    losses = loop.run(steps, Artifact.of("toy"), "toy")["losses"]
    assert events == ["prepare", *["queued", "prepare", "wait"] * 2, "queued", "wait"]
    plain = trainer.Trainer(student_of(checkpoint("llama")), "0", 1024)
    assert losses == [plain.step(step, number, 3) for number, step in enumerate(steps)]


@pytest.mark.parametrize("processes", [1, 2])
def test_loss_scaling_adds_no_wait_and_other_processes_add_one(checkpoint, monkeypatch, processes):
    monkeypatch.setattr(ProcessGroup, "_sum", lambda _, tensor: tensor)
    loop = trainer.Trainer(student_of(checkpoint("llama"), "fp16"), "0", 100, ProcessGroup(0, processes))
    monkeypatch.setattr(loop.optimiser, "step", lambda: None)  # fused, it reads values on a CPU alone
    with gpu_path(), counting_syncs() as syncs:
        loop.step(samples_of(8), 0, 1)
    assert syncs == {"tolist": processes}


def test_latency_on_a_gpu_is_taken_once_a_graph_would_serve(trained, monkeypatch):
    model, calls = zoo.load(trained("llama"), runtime="torch"), []
    model.device = replace(model.device, name="cuda:0")
    monkeypatch.setattr(model, "decide_many", lambda requests: calls.append(requests[0].questions))
    monkeypatch.setattr("time.perf_counter", lambda: calls.append("clock") or 0)
    latencies({"m": model}, rows := rows_of(2))
    assert calls[-6:] == [*[asked := {rows[1].family: rows[1].question}] * 3, "clock", asked, "clock"]


@pytest.fixture
def mac(monkeypatch):
    """MPS is there, and computes on the CPU. Returns a list, to which a test adds what spoils its results."""
    step, spoilers = hardware._small_step, []

    def on_mps(device):
        found = step("cpu")
        return [spoilers[0](values) for values in found] if spoilers and device == "mps" else found

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "_small_step", on_mps)
    monkeypatch.setattr(hardware, "fault_of", hardware.fault_of.__wrapped__)
    return spoilers


def refuse(_):
    raise NotImplementedError(
        "The operator 'aten::index_add' is not currently implemented for the MPS device"
    )


@pytest.mark.parametrize(
    ("spoiler", "said"),
    [
        (None, ""),
        (lambda x: x * 1.01, "other values"),
        (lambda x: x * torch.nan, "other values"),
        (refuse, "index_add"),
    ],
)
def test_auto_takes_mps_only_where_it_agrees_with_the_cpu(mac, monkeypatch, spoiler, said):
    warnings = []
    monkeypatch.setattr(hardware, "warn_once", warnings.append)
    mac += [spoiler] if spoiler else []
    with torch.inference_mode():
        assert hardware._best_device() == ("cpu" if spoiler else "mps")
    assert len(warnings) == bool(spoiler) and said in "".join(warnings)
    assert choose_device(precision="int8").name == "cpu"


def test_a_mac_frees_memory_without_the_call_that_fails_before_torch_2_13(mac, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: pytest.fail("pytorch issue 186430"))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: freed.append(True))
    hardware.free_memory()
    assert freed


def test_gradients_are_clipped_on_a_device_with_no_foreach_kernels(checkpoint, monkeypatch):
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    assert trainer.Trainer(student_of(checkpoint("llama")), "0", 1024).step(samples_of(2), 0, 1) > 0
