"""Nothing is ignored: a setting is applied or refused, and a package's record names only what was applied."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import zoo
from tests import tiny
from tests.manual_files import TOWER
from tests.support import COLOURS, QUESTIONS, toy_rows, write_lines
from zoo.bakeoff.plan import Plan
from zoo.data.datasets import read_parts
from zoo.data.splits import Splits
from zoo.files import file_digest
from zoo.hardware import choose_device
from zoo.model.torsos import loading_once
from zoo.packages.loading import find_model
from zoo.registry import read_registry
from zoo.registry.recipes import Settings, merge_overrides
from zoo.training import job
from zoo.training.config import RunConfig
from zoo.training.data import StageData
from zoo.training.run import Run
from zoo.training.stages import resolve_recipe
from zoo.training.trainer import seed_torch

CHANGES = {
    "data": ["other.jsonl"],
    "max_rows": 5,
    "epochs": 0.6,
    "max_steps": 4,
    "rows_per_step": 5,
    "tokens_per_step": 700,
    "layers": 1,
    "method": "head",
    "layout": "ptr14",
    "readout": "last",
    "final_norm": False,
    "window": 24,
    "head": "bilinear",
    "head_dim": 8,
    "head_start": "random",
    "head_dropout": 0.3,
    "lora_rank": 2,
    "lora_alpha": 3,
    "lora_layers": 1,
    "lora_dropout": 0.3,
    "train_embeddings": True,
    "init_seed": 5,
    "members": 2,
    "lr": 0.02,
    "head_lr": 0.03,
    "weight_decay": 0.5,
    "warmup": 0.9,
    "checkpointing": True,
    "shuffle_options": False,
    "reverse_levels": 0.9,
    "ordinal_smoothing": 0.3,
    "balance": True,
    "brier_weight": 2.0,
    "anchor_weight": 2.0,
    "anchor_skip": ["noul"],
    "kl_only_weight": 3.0,
    "teacher_weight": 3.0,
    "teacher": "doubting.jsonl",
    "teacher_types": ["noul"],
    "teacher_agree": True,
    "teacher_mix": 0.5,
    "loss_mean": "row",
    "vision": "glance",
    "max_pixels": 400,
    "objective": "caption",
    "projector_lr": 0.02,
    "projector_start": "random",
    "composed_rows": 9,
    "composed_only": True,
    "blind_share": 0.9,
    "blind_target": "anchor",
    "replay": ["other.jsonl"],
    "replay_rows": 2,
    "replay_noul_rows": 3,
}
"""For each key, a value to change it to."""
ALWAYS_REFUSED = {"data", "objective"}
"""The run's own data replaces `data` (a test below names none), and no recipe may end with captions."""
SHORT = {"max_steps": 3, "rows_per_step": 8}
EYES = {"vision": "eyes", "blind_share": 0.5, "replay_rows": 4, "composed_rows": 3}
CASES = {
    # name: base, recipe, rows, the settings to start from, and the stage that is changed (None: all)
    "plain": ("bert", "quick", "text.jsonl", {}, None),
    "taught": (
        "llama",
        "v19",
        "held.jsonl",
        {"teacher": "taught.jsonl", "readout": "mean"},
        None,
    ),
    "images": ("llama", "quick", "images.jsonl", EYES, None),
    "captions": ("llama", "graft", "images.jsonl", {"vision": "eyes"}, "align"),
    "frozen": ("bert", "probe", "text.jsonl", {}, None),
    "tuned": ("bert", "classify", "text.jsonl", {}, None),
    "continued": ("bert", "quick", "text.jsonl", {"from": "start"}, None),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, checkpoint):
    """A folder of rows, teachers and a tower. It is also the store, so that a stale result would be reused."""
    folder, rows, rng = tmp_path_factory.mktemp("settings"), toy_rows(18), np.random.default_rng(0)
    rows = [row | {"state": row["state"] + " a box" * (number % 4) * 5} for number, row in enumerate(rows)]
    write_lines(folder / "text.jsonl", rows)
    write_lines(folder / "other.jsonl", toy_rows(9, seed=1))
    write_lines(
        folder / "held.jsonl", [row | {"kl_only": number % 4 == 0} for number, row in enumerate(rows)]
    )
    for name in ("taught", "doubting"):
        targets = [rng.dirichlet(np.ones(2 if row["family"] == "ball" else 3)).tolist() for row in rows]
        write_lines(
            folder / f"{name}.jsonl", [r | {"teacher": t} for r, t in zip(rows, targets, strict=True)]
        )
    for number in range(9):
        Image.fromarray(rng.integers(0, 256, (40, 48, 3), np.uint8)).save(folder / f"{number}.png")
    shown = {
        **QUESTIONS["colour"],
        "criteria": {"red": "a red ball " * 12, "green": "a box", "blue": "a ball"},
    }
    pictured = [
        {"state": "", "images": [f"{number}.png"], "question": shown, "label": COLOURS[number % 3]}
        for number in range(9)
    ]
    write_lines(folder / "images.jsonl", pictured + toy_rows(12, seed=2))
    tiny.write_checkpoint(folder / "tower", "tower", TOWER)
    entry = 'plugin = "graft"\nsource = "./tower"\n'
    (folder / "registry.toml").write_text(
        f'[vision.eyes]\n{entry}[vision.glance]\n{entry}options.tokens = "summary"\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_HOME", str(folder))
        zoo.train(
            checkpoint("bert"), write_lines(folder / "toy.jsonl", toy_rows(45)), "start", set={"max_steps": 1}
        )
    return folder


@pytest.fixture
def planned(inputs, checkpoint, monkeypatch):
    """`planned(family, recipe, file, overrides)` is a checked run on all of a file's rows."""
    monkeypatch.setenv("ZOO_HOME", str(inputs))
    monkeypatch.chdir(inputs)
    registry = read_registry()

    def plan(family, recipe, file, overrides):
        config = RunConfig.plan(str(checkpoint(family)), recipe, overrides, registry)
        splits = Splits(train=read_parts({"train": [file]}, registry)["train"])
        StageData(config, splits).check()
        return Run(config, splits, 0, choose_device("cpu", "fp32"), "run")

    return plan


def result_of(run):
    """The digests of the tensors that the run's last stage leaves."""
    run.train()
    folders = [stage_job.step.folder for stage_job in run.stage_jobs[-1]]
    return [file_digest(path) for folder in folders for path in sorted(folder.rglob("*.safetensors"))]


def test_every_key_has_a_change():
    assert CHANGES.keys() == Settings.model_fields.keys()


@pytest.fixture(scope="module")
def unchanged():
    """For each case, its first stage's settings and its result, once they are known."""
    return {}


@pytest.mark.parametrize("key", sorted(CHANGES.keys() - {"checkpointing"}))
def test_a_changed_setting_gives_another_model_or_a_refusal(planned, unchanged, monkeypatch, key):
    # The architecture's keys also seed the first weights, which alone would make any of them seem applied.
    monkeypatch.setattr(job, "seed_torch", lambda name: seed_torch(name if key == "init_seed" else 0))
    unchanged = {} if key == "init_seed" else unchanged
    value, applied, ignored = CHANGES[key], [], []
    with loading_once():
        for case, (family, recipe, file, keys, stage) in CASES.items():
            if case not in unchanged:
                run = planned(family, recipe, file, SHORT | keys)
                unchanged[case] = run.data.describe()["stages"][0], result_of(run)
            settings, result = unchanged[case]
            if settings.get(key) == value:
                continue
            overrides = merge_overrides(SHORT | keys, {stage: {key: value}} if stage else {key: value})
            try:
                run = planned(family, recipe, file, overrides)
                (ignored if result_of(run) == result else applied).append(case)
            except zoo.InputError as error:
                assert key in str(error) or key in (*ALWAYS_REFUSED, "vision"), f"{case}: {error}"
            else:
                assert run.data.describe()["stages"][0].get(key, value) == value, case
    assert not ignored
    assert applied or key in ALWAYS_REFUSED


def test_checkpointing_recomputes_activations(planned, monkeypatch):
    """By design it leaves the model as it is, so its effect is counted: the layers run twice."""
    from zoo.plugins.attention import Plan

    calls, spans = [], Plan.spans  # each layer's attention asks once, whichever code runs the layer
    monkeypatch.setattr(Plan, "spans", lambda *given: calls.append(1) or spans(*given))
    counts = []
    for is_on in (False, True):
        planned("llama", "quick", "text.jsonl", SHORT | {"checkpointing": is_on}).train()
        counts.append(len(calls) - sum(counts))
    assert counts[1] > counts[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("epochs", "max_steps"),
        ("max_steps", "epochs"),
        ("rows_per_step", "tokens_per_step"),
        ("tokens_per_step", "rows_per_step"),
    ],
)
def test_the_later_layer_wins_in_each_exclusive_pair(planned, first, second):
    def in_effect(overrides):
        stage = planned("llama", "v19", "text.jsonl", overrides).data.describe()["stages"][0]
        return stage[first], stage[second]

    assert in_effect(merge_overrides({first: 7}, {second: 2})) == (None, 2)
    assert in_effect(merge_overrides({"v19": {first: 7}}, {second: 2})) == (None, 2)
    assert in_effect(merge_overrides({first: 7}, {"v19": {second: 2}})) == (None, 2)
    with pytest.raises(zoo.InputError, match="exclude each other"):
        in_effect({first: 7, second: 2})


def test_a_command_s_set_wins_over_a_bake_off_s_and_its_arms():
    for config in Plan.find("strands-bases", set={"epochs": 1}).configs.values():
        assert (config.first_settings.epochs, config.first_settings.max_steps) == (1, None)
    Path("b.toml").write_text(
        '[bakeoffs.b]\ntrain = "starter"\nset = { max_steps = 9, layers = 4 }\n'
        'arms.a = { base = "minilm-l6", layers = 2, set = { epochs = 3, max_rows = 50 } }'
    )
    config = Plan.find("b.toml", set={"max_rows": 20}).configs["a"]
    settings = config.first_settings
    assert (settings.epochs, settings.max_steps, settings.max_rows, config.layers) == (3, None, 20, 2)


def test_a_recipe_s_defaults_yield_to_the_start_and_the_record_says_so(planned, checkpoint):
    zoo.train(
        checkpoint("bert"),
        "toy.jsonl",
        "next",
        recipe="v19",
        set={"from": "start", "max_steps": 1, "lora_rank": 16},
    )
    model = find_model("next")
    (stage,) = model.record["stages"]
    assert {key: stage[key] for key in model.weights.architecture} == find_model("start").weights.architecture
    assert (stage["layout"], stage["head_start"], stage["lr"]) == ("compact", "tied", 1e-4)
    assert (stage["anchor_weight"], stage["blind_share"], stage["teacher_weight"]) == (None, None, None)


@pytest.mark.parametrize(
    ("family", "recipe", "overrides", "message"),
    [
        (
            "bert",
            "quick",
            {"from": "start", "lora_rank": 4},
            "`lora_rank` cannot be 4: start has lora_rank = 16",
        ),
        ("bert", "quick", {"from": "start", "init_seed": 0}, "the weights come from start"),
        ("llama", "v20-short", {"v20": {"layout": "compact"}}, '`v20.layout` cannot be "compact"'),
        ("bert", "quick", {"method": "ful"}, "unknown method 'ful'; did you mean 'full'"),
        ("bert", "quick", {"head": "slot"}, "cannot be trained"),
        ("bert", "v19", {"method": "head", "lora_rank": 4}, "the method 'head' does not read it"),
        ("bert", "quick", {"anchor_weight": 0.3}, "is an encoder"),
        ("bert", "quick", {"layers": 99}, r"`layers` cannot be 99: bert has \d+ layers"),
        ("bert", "quick", {"layers": 1, "lora_layers": 2}, "the model has 1 layers"),
        ("bert", "quick", {"window": 100_000}, "the context window of bert"),
        ("bert", "quick", {"teacher": "other.jsonl"}, "has no answer for any training row"),
        ("bert", "quick", {"teacher": "taught.jsonl", "teacher_weight": 0}, "are both 0"),
        ("llama", "v20", {}, "`--set teacher=MODEL`.*`--set teacher_weight=0`"),
        ("llama", "combfix", {"replay": ["other.jsonl"]}, "without with `--set teacher_mix=0`"),
    ],
)
def test_a_refusal_gives_its_cause(planned, family, recipe, overrides, message):
    with pytest.raises(zoo.InputError, match=message):
        planned(family, recipe, "text.jsonl", overrides)


def test_what_is_turned_off_or_applies_to_one_stage_is_accepted(planned):
    planned("bert", "v20", "text.jsonl", {"teacher_weight": 0, "anchor_weight": 0})
    planned("bert", "v20", "taught.jsonl", {})
    stages = planned("llama", "graft", "images.jsonl", {"vision": "eyes", "lora_rank": 2}).data.describe()[
        "stages"
    ]
    assert [stage["lora_rank"] for stage in stages] == [None, 2]


def test_a_user_s_recipe_is_held_to_the_same_rule(checkpoint):
    Path("registry.toml").write_text(
        '[recipes.anchored]\nanchor_weight = 1\nlayers = 2\nreplay = "starter"\n'
        '[recipes.restart]\nstages = [{ name = "a" }, { name = "b", from = "base" }]'
    )
    registry, rows = read_registry(), [{"state": "a", "question": QUESTIONS["ball"], "label": True}]
    with pytest.raises(zoo.InputError, match="`anchor_weight` of recipe 'anchored' cannot apply"):
        RunConfig.plan(str(checkpoint("bert")), "anchored", {}, registry)
    config = RunConfig.plan(str(checkpoint("llama")), "anchored", {}, registry, layers=1)
    splits = Splits(train=read_parts({"train": [str(write_lines("one.jsonl", rows))]}, registry)["train"])
    assert (config.layers, len(StageData(config, splits).rows[0]) > 100) == (1, True), "its replay is kept"
    for overrides in ({"a": {"lr": 0.1}}, {"from": "some-model"}):
        with pytest.raises(zoo.InputError, match="'b' has a start of its own"):
            resolve_recipe("restart", registry, overrides)


def test_data_is_read_when_the_run_names_none(checkpoint):
    data = write_lines("toy.jsonl", toy_rows(45))
    result = zoo.train(checkpoint("bert"), None, "m", set={"data": str(data), "max_steps": 1})
    assert 0 < result["training"]["rows"] < 45


def test_a_plan_pickles_and_its_record_holds_no_secret(planned):
    run = planned("llama", "quick", "images.jsonl", SHORT | EYES)
    key, copy = run.key, pickle.loads(pickle.dumps(run.config))
    assert Run(copy, run.splits, 0, run.device, "copy").key == key
    signed = {"teacher": "https://me:SECRET@127.0.0.1/t.tar?X-Amz-Signature=SECRET/SECRET"}
    assert planned("bert", "quick", "text.jsonl", signed).data.describe()["stages"][0]["teacher"] == "t.tar"
