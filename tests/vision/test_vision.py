"""Native towers against the full multimodal models, and the graft from training to answers."""

# ruff: noqa: F811
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import zoo
from tests import tiny
from tests.support import QUESTIONS, SHARED, needs_shared, probabilities, toy_rows, write_lines
from tests.vision.helpers import TOWER, encoded, graft, noise, photos  # noqa: F401
from zoo.data.captions import read_captions
from zoo.data.rows import read_rows
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.packages.loading import find_model
from zoo.plugins import Base
from zoo.plugins.manager import plugin
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase, pin
from zoo.registry.recipes import Settings
from zoo.registry.towers import NamedVision
from zoo.scoring.timing import latencies
from zoo.training.caption_module import CaptionModule
from zoo.training.config import RunConfig
from zoo.training.data import blind_copies
from zoo.training.sampler import draw
from zoo.training.temperatures import Scored, fit_temperatures
from zoo.training.trainer import Trainer
from zoo.vision._modules import unshuffle

SHORT = {"max_steps": 2, "rows_per_step": 4}


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_native_equals_the_full_multimodal_model(trained, checkpoint, family):
    model, full = zoo.load(trained(family), precision="fp32"), tiny.full_model(checkpoint(family))
    find_model(trained(family)).weights.adapter.merge_into(tiny.text_stack(full))
    images = [noise(0, (300, 260)), noise(1, (260, 420))]
    text_answer = model.decide("a red ball")
    (prompt,) = model.prepare(
        {
            "state": "a ball",
            "questions": {"q": {"type": "choice", "criteria": {"red": None}}},
            "images": images,
        }
    )[1]
    with torch.no_grad():
        batch = model.runtime.network.batch(prompt.trees)
        ours = model.torso.encode(batch, np.arange(len(batch)))
        ids = torch.tensor(batch.ids).index_fill(0, torch.tensor(batch.image_tokens), 7)[None]
        if family == "qwen":
            size = {"shortest_edge": 65536, "longest_edge": 16777216}
            processor = transformers.Qwen2VLImageProcessorPil(
                patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, size=size
            )
        else:
            processor = transformers.Gemma4ImageProcessorPil()
        inputs = processor(images=images, return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        theirs = full.model(input_ids=ids, mm_token_type_ids=(ids == 7).int(), **inputs).last_hidden_state[0]
        blind = full.model(input_ids=ids.masked_fill(ids == 7, 11)).last_hidden_state[0]
        wide = {k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}
        exact = full.double().model(input_ids=ids, mm_token_type_ids=(ids == 7).int(), **wide)
    assert ids[0, batch.images[0][0] - 1] == 8 and ids[0, batch.image_tokens[-1] + 1] == 9
    # Gemma's 35 random layers magnify rounding, so the yardstick is the full model's own distance from fp64.
    gaps, rounding = (ours - theirs).abs(), (theirs - exact.last_hidden_state[0]).abs().max()
    assert gaps.median() < 5e-5 and gaps.max() < max(rounding, 5e-4)
    assert (ours - blind)[-1].abs().max() > 0.1

    together = probabilities(model.decide("a ball", images=images[:1]))
    alone = {
        k: v
        for name in QUESTIONS
        for k, v in probabilities(model.decide("a ball", {name: QUESTIONS[name]}, images[0])).items()
    }
    assert together == pytest.approx(alone, abs=5e-4)
    assert model.decide("a red ball") == text_answer
    assert (find_model(trained(family)).weights.projector, model.spec.vision.max_pixels) == (None, 400_000)


def test_unshuffle_joins_whole_patches_row_by_row():
    merged = unshuffle(torch.arange(32.0).view(1, 16, 2), side=4, factor=2)
    assert merged[0, 1].tolist() == [4, 5, 6, 7, 12, 13, 14, 15]


def test_so400m_gives_144_tokens_through_the_published_projector():

    eyes = NamedVision.find(
        "siglip2-so400m", NamedBase.find("minicpm5-2b", read_registry()), read_registry()
    ).eyes
    with torch.device("meta"):
        torso = SimpleNamespace(
            model=SimpleNamespace(get_input_embeddings=lambda: torch.nn.Embedding(9, 2048))
        )
        shapes = {key: tuple(value.shape) for key, value in eyes.projector(torso).state_dict().items()}
    assert (eyes.tower.tokens, shapes["mlp.0.weight"], shapes["mlp.2.weight"]) == (
        144,
        (2048, 4608),
        (2048, 2048),
    )


def test_towers_in_timm_s_and_open_clip_s_layouts_equal_those_libraries(tmp_path):
    import open_clip
    import timm

    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
    vit = timm.create_model("vit_tiny_patch16_224", **arguments).eval()
    timm.models._hub.save_for_hf(vit, tmp_path, model_args=arguments, safe_serialization=True)
    stated = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 24, "layers": 2, "head_width": 12},
    }
    clip = open_clip.CLIP(**stated, text_cfg={"layers": 1, "width": 8, "heads": 1, "vocab_size": 9}).eval()
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": stated}))
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    clip.visual.output_tokens = True
    for library, oracle in (
        ("timm", lambda x: vit.forward_features(x)[:, 1:]),
        ("open_clip", lambda x: clip.visual(x)[1]),
    ):
        tower, cut = (
            graft(tmp_path, library=library, unshuffle=1),
            graft(tmp_path, library=library, unshuffle=1, layers=1),
        )
        with torch.no_grad():
            expected = oracle(torch.from_numpy(tower.pixels([noise(0)])))[0]
            assert torch.allclose(
                tower.features([noise(0)], "cpu", torch.float32)[0].values, expected, atol=1e-5
            )
            assert not torch.allclose(
                cut.features([noise(0)], "cpu", torch.float32)[0].values, expected, atol=1e-3
            )
    with pytest.raises(zoo.InputError, match="do not divide into squares of 3"):
        _ = graft(tmp_path, library="timm", unshuffle=3).tokens


@pytest.mark.parametrize(("family", "vision"), [("llama", "glance"), ("bert", "eyes")])
def test_a_graft_learns_and_its_package_stands_alone(cli, checkpoint, photos, encoded, family, vision):
    settings = ["--set", "max_steps=40", "--set", "lr=0.005", "--layers", 2, "--json"]
    result = cli(
        "train", "--base", checkpoint(family), "--vision", vision, "--data", photos, "--name", "m", *settings
    ).json
    assert result["test"]["accuracy"] > 0.9 and result["test"]["group_accuracy"] > 0.8
    assert result["test"]["blind_confidence"] < 0.6
    assert (result["temperatures"], set(result["image_temperatures"])) == ({}, {"noul", "choice"})
    zoo.train(checkpoint("minicpm"), photos, "other", vision=vision, seed=1, set=SHORT)
    assert len(encoded) == 90, "once for all arms, seeds and epochs"

    Path("registry.toml").unlink()
    model, image = zoo.load("m"), noise(500, tint=2)
    reply = model.decide("this", {"a": QUESTIONS["colour"], "b": QUESTIONS["ball"]}, images=[image])
    assert (reply.answers["a"].choice, len(encoded)) == ("blue", 91)
    if vision == "eyes":
        expected = (np.asarray(image.resize((32, 32), Image.Resampling.BICUBIC)) / 255 - [0.1, 0.2, 0.3]) / [
            0.9,
            0.4,
            0.2,
        ]
        assert np.allclose(
            model.image_encoder.eyes.tower.pixels([image])[0].transpose(1, 2, 0), expected, atol=1e-5
        )
    Path("broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(zoo.InputError, match=r"image 2: .*broken\.png"):
        model.decide("this", QUESTIONS, images=[image, "broken.png"])


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
@torch.no_grad()
def test_a_convolutional_tower_s_cells_are_its_patches(tmp_path, name):
    import timm

    model = timm.create_model(name, num_classes=0).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    patches, quarters = (
        graft(tmp_path, library="timm", size=96, tokens=kind) for kind in ("patches", "quarters")
    )
    cells = model.forward_features(torch.from_numpy(patches.pixels([noise(0)])))[0].permute(1, 2, 0)
    found = [tower.features([noise(0)], "cpu", torch.float32)[0].values for tower in (patches, quarters)]
    torch.testing.assert_close(found[0], cells.flatten(0, 1))
    regions = [cells, cells[:2, :2], cells[:2, 1:], cells[1:, :2], cells[1:, 1:]]
    torch.testing.assert_close(found[1], torch.stack([region.mean(dim=(0, 1)) for region in regions]))
    assert (patches.tokens, quarters.tokens) == (9, 5)


@pytest.mark.parametrize("has_text", [False, True])
@torch.no_grad()
def test_each_view_of_the_stored_outputs_is_what_a_request_gets(tmp_path, has_text):
    folder = tiny.write_siglip(tmp_path)
    (stored,) = graft(folder, tokens="summary", words=has_text).outputs([noise(0)], "cpu", torch.float32)
    for kind, count in {"summary": 1, "quarters": 5, "patches": 9 if has_text else 4}.items():
        tower = graft(folder, tokens=kind, words=has_text)
        assert torch.equal(
            tower.view(stored).values, tower.features([noise(0)], "cpu", torch.float32)[0].values
        )
        assert len(tower.view(stored).values) == tower.tokens == count


def test_the_tower_runs_once_for_its_summary_and_its_patches(checkpoint, photos, encoded):
    Path("registry.toml").write_text(
        "".join(
            f'[vision.{kind}]\nplugin = "graft"\nsource = "./tower"\noptions.tokens = "{kind}"\n'
            for kind in ("summary", "patches")
        )
    )
    for kind in ("summary", "patches"):
        zoo.train(checkpoint("bert"), photos, kind, vision=kind, layers=1, set=SHORT)
    assert len(encoded) == 90


def test_an_open_clip_tower_is_pinned_without_the_config_that_it_lacks(monkeypatch):
    def file(_base, name):
        assert name == "open_clip_config.json", "a mirror refuses any other as it does a missing repository"
        return Path("snapshots", "c" * 40, name)

    monkeypatch.setattr(Base, "file", file)
    assert pin("t", "org/tower", None, plugin("graft"), {"library": "open_clip"}).revision == "c" * 40


def test_latency_includes_the_tower(checkpoint, photos, encoded):
    zoo.train(checkpoint("llama"), photos, "m", vision="glance", set=SHORT)
    encoded.clear()
    latencies({"m": zoo.load("m")}, read_rows(photos)[:2] * 3)
    assert len(encoded) == 1 + 1 + 2 * 6, (
        "the check, the warm-up, and then each request's rehearsal and timing"
    )


def test_image_temperatures_apply_only_with_images(trained):
    weights, image = find_model(trained("qwen")).weights, noise(0)
    before, after = (
        [Decider(found, choose_device()).decide("a", images=images) for images in (None, image)]
        for found in (weights, weights.with_spec(image_temperatures={"choice": 9.0}))
    )
    assert before[0] == after[0] and before[1].answers["ball"] == after[1].answers["ball"]
    assert after[1].answers["colour"].confidence < before[1].answers["colour"].confidence


def test_image_removed_copies(photos):
    rows = read_rows(photos)
    even, anchored = (blind_copies(rows, Settings(blind_target=target)) for target in ("uniform", "anchor"))
    assert 0.08 < len(even) / len(rows) < 0.22 and not any(row.images for row in even + anchored)
    assert {row.target for row in even} == {(0.5, 0.5), (1 / 3,) * 3}
    assert [row.kl_only for row in anchored] == [True] * len(even)
    telling = read_rows(
        write_lines("telling.jsonl", [row.dump() | {"state": f"it is {row.id}"} for row in rows])
    )
    assert blind_copies(telling, Settings()) == []


@pytest.mark.parametrize(
    ("recipe", "family", "vision"),
    [
        ("image-a", "qwen", None),
        ("image-b", "llama", "eyes"),
        ("combfix", "llama", "eyes"),
        ("graft", "llama", "eyes"),
    ],
)
def test_published_image_recipes_continue_a_text_model_and_report_text_scores(
    trained, checkpoint, photos, recipe, family, vision
):
    text = write_lines("text.jsonl", toy_rows(30, seed=7))
    settings = {
        **SHORT,
        "from": str(trained(family, layers=2)),
        "replay": str(text),
        "replay_rows": 10,
        "max_rows": 30,
    }
    settings |= {"teacher": str(trained("llama")), "replay_noul_rows": 6} if recipe == "combfix" else {}
    few = write_lines("few.jsonl", [row.dump() for row in read_rows(photos)[:40]])
    result = zoo.train(checkpoint(family), few, "m", recipe=recipe, vision=vision, set=settings)
    assert (result["training"]["rows"] == 40) == (recipe == "image-b"), (
        "30 image rows, 10 replayed, and any copies"
    )
    assert result["training"]["teacher_rows"] == (10 if recipe == "combfix" else 0)
    assert result["training"]["anchor_rows"] > 0
    assert [stage["name"] for stage in result["training"]["stages"]] == ["align"] * (recipe == "graft") + [
        "images"
    ]
    assert result["text"]["n"] == 20 and result["text"]["before"]["nll"] != result["text"]["after"]["nll"]
    assert result["temperatures"] == find_model(trained(family, layers=2)).weights.spec.temperatures


def test_caption_loss_is_the_full_model_s_and_trains_only_the_projector(checkpoint, photos):

    config = RunConfig.plan(str(checkpoint("llama")), "graft", {}, read_registry(), vision="eyes")
    module = CaptionModule(
        config.base.pinned, config.stages[0].settings, choose_device("cpu", "fp32"), config.vision_spec, None
    )
    rows = read_captions(write_lines("captions.jsonl", [{"image": "0.png", "caption": "a red box"}]))
    draws = [draw(rows[0], module.settings, "0")]
    prompt = module.prompt(draws[0])
    labels = torch.tensor(prompt.trees[0].ids)
    labels[: prompt.reads[0].query[0][0] + 1] = -100
    with torch.no_grad():
        embedded = module.torso.embed(module.network.batch(prompt.trees))
        expected = tiny.full_model(checkpoint("llama"))(
            inputs_embeds=embedded[None], labels=labels[None]
        ).loss
    loop = Trainer(module, "0", 1024)
    losses = [loop.step(draws, number, 20) for number in range(20)]
    assert losses[0] == pytest.approx(float(expected), abs=1e-4) and losses[-1] < losses[0]
    assert labels[-1] == 1 and len(loop.parameters) == 4


def test_a_request_s_image_path_starts_from_its_file(cli, trained):
    Path("inbox").mkdir()
    noise(0).save("inbox/a.png")
    noise(1).save("a.png")
    reply = cli(
        "decide", trained("qwen"), write_lines("inbox/in.jsonl", [{"state": "", "images": ["a.png"]}])
    ).json
    model = zoo.load(trained("qwen"))
    assert reply["answers"] == model.decide("", images=noise(0)).model_dump()["answers"]
    assert reply["answers"] != model.decide("", images="a.png").model_dump()["answers"]


@needs_shared
def test_so400m_s_entry_matches_its_real_config_and_layout(tmp_path):
    real = SHARED / "configs" / "siglip2-so400m-patch16-384"
    options = read_registry().vision["siglip2-so400m"].options
    assert graft(real, mean=options["mean"], std=options["std"]).encoder.describe() == options

    config = json.loads((real / "config.json").read_text()) | {"architectures": ["SiglipModel"]}
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config["vision_config"] |= narrow
    config["text_config"] |= narrow | {"vocab_size": 16, "projection_size": 16}
    tower = graft(tiny.write_checkpoint(tmp_path / "so400m", "tower", config), **options | {"width": 16})
    with torch.no_grad():
        patches = (
            tiny.full_model(tmp_path / "so400m")
            .vision_model(torch.from_numpy(tower.pixels([noise(0)])))
            .last_hidden_state[0]
        )
        (features,) = tower.features([noise(0)], "cpu", torch.float32)
    assert features.values.shape == (144, 64)
    assert torch.allclose(features.values[13], patches[[50, 51, 74, 75]].flatten(), atol=1e-5)


def test_images_without_eyes_are_refused(checkpoint, photos):
    with pytest.raises(zoo.InputError, match="reads text only"):
        zoo.train(checkpoint("llama"), photos, "m")


@pytest.mark.parametrize(
    ("files", "options", "mean"),
    [
        ({}, {}, None),
        ({}, {"mean": [0.1] * 3}, None),
        ({"preprocessor_config.json": {"size": 32}}, {}, None),
        ({}, {"mean": [0.1] * 3, "std": [0.2] * 3}, 0.1),
        ({"preprocessor_config.json": {"do_normalize": False, "image_mean": [0.3] * 3}}, {}, 0.0),
        (
            {"processor_config.json": {"image_processor": {"image_mean": [0.3] * 3, "image_std": [1] * 3}}},
            {},
            0.3,
        ),
    ],
)
def test_a_tower_s_colours_are_never_guessed(tmp_path, files, options, mean):
    for name, settings in {"config.json": TOWER, **files}.items():
        (tmp_path / name).write_text(json.dumps(settings))
    if mean is None:
        with pytest.raises(zoo.InputError, match=r"no preprocessor_config\.json that says .* mean = "):
            _ = graft(tmp_path, **options).options
    else:
        assert graft(tmp_path, **options).options["mean"] == [mean] * 3


@pytest.mark.parametrize("margin", [1.0, 25.0])
def test_answers_about_images_are_no_surer_than_the_calibration_rows_can_show(photos, margin):
    rows = [row for row in read_rows(photos) if row.question.type == "noul"]
    logits = [margin * np.eye(2)[row.gold] for row in rows]
    temperature = fit_temperatures(Scored(rows, logits))[0].images["noul"]
    if margin == 1:
        assert temperature == 1
    else:  # Platt's odds for 90 right answers are 91 to 1, and few rows move a temperature only part of the way
        assert temperature == pytest.approx((margin / np.log(91)) ** (90 / 110), rel=0.01)
