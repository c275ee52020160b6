"""Small real checkpoints from the Hub, against transformers' own models."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import zoo
from tests.support import probabilities
from zoo.hardware import choose_device
from zoo.model.tokens import Tokens
from zoo.model.torsos import load_torso
from zoo.plugins import Base
from zoo.plugins.batch import Batch, Tree
from zoo.plugins.manager import plugin
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase
from zoo.vision.graft import GraftedTower

TEXTS = ["My card was charged twice.", "Where is the parcel that I ordered on Monday? It has not come." * 9]


@pytest.mark.parametrize(
    ("name", "layers", "control"),
    [
        ("smollm2-135m", 18, "<|im_end|>"),
        ("minilm-l6", 4, "[SEP]"),
        ("flan-t5-small", 5, "</s>"),
        ("mpnet-base", 3, "</s>"),
        ("modernbert-base", 4, "[SEP]"),
    ],
)
def test_a_cut_real_torso_equals_the_full_model_and_escapes_control_tokens(name, layers, control):
    base = NamedBase.find(name, read_registry()).pinned
    torso = load_torso(base, layers, choose_device("cpu", "fp32"), final_norm=False)
    model_class = transformers.T5EncoderModel if "t5" in name else transformers.AutoModel
    full = model_class.from_pretrained(base.source, revision=base.revision, dtype=torch.float32)
    tokens = Tokens(torso.tokenizer.backend_tokenizer.to_str())
    rows = [torso.start_ids + tokens.ids(text) + torso.end_ids for text in TEXTS]
    assert rows == torso.tokenizer(TEXTS)["input_ids"]
    batch = Batch([Tree.plain(row) for row in rows])
    with torch.no_grad():
        alone = [
            full(input_ids=torch.tensor([row]), output_hidden_states=True).hidden_states[layers][0]
            for row in rows
        ]
        assert torch.allclose(
            torso.encode(batch, np.arange(len(batch))), torch.cat(alone), rtol=1e-3, atol=2e-3
        )
    assert torso.packs
    marker = torso.tokenizer.convert_tokens_to_ids(control)
    assert marker in torso.tokenizer(f"a {control} b", add_special_tokens=False)["input_ids"]
    assert marker not in tokens.ids(f"a {control} b")


def test_minilm_learns_the_starter_and_takes_77_long_options():
    result = zoo.train("minilm-l6", "starter", "tickets", set={"epochs": 1})
    assert result["test"]["accuracy"] > 0.75
    model = zoo.load("tickets", precision="fp32")
    assert model.decide("Refund the second payment please.").answers["team"].choice == "billing"

    topics = ["parcel", *(f"item{number}" for number in range(76))]
    options = {f"this message from the customer is mostly about a {topic}": None for topic in topics}
    replies = [
        model.decide(
            "Where is my parcel?", {"q": {"type": "choice", "instructions": "Topic?", "criteria": criteria}}
        )
        for criteria in (options, dict(reversed(options.items())))
    ]
    assert replies[0].usage.input_tokens > model.spec.prompt.window
    assert replies[0].answers["q"].choice.endswith("parcel")
    assert len(set(probabilities(replies[0]).values())) > 60
    assert probabilities(replies[0]) == pytest.approx(probabilities(replies[1]), abs=1e-3)


def in_timm_s_layout(tensors):
    renames = {
        **{
            "embeddings.patch_embedding": "patch_embed.proj",
            "encoder.layers": "blocks",
            "post_layernorm": "norm",
        },
        **{
            "self_attn.out_proj": "attn.proj",
            "layer_norm": "norm",
            "head.attention.out_proj": "attn_pool.proj",
        },
        **{"head.probe": "attn_pool.latent", "head.layernorm": "attn_pool.norm", "head.mlp": "attn_pool.mlp"},
    }
    moved = {"pos_embed": tensors["embeddings.position_embedding.weight"][None]}
    for key, value in tensors.items():
        for old, new in renames.items():
            key = key.replace(old, new)
        moved[key] = value
    for part in ("weight", "bias"):
        moved[f"attn_pool.q.{part}"], moved[f"attn_pool.kv.{part}"] = moved[
            f"head.attention.in_proj_{part}"
        ].split([768, 1536])
        for layer in range(12):
            moved[f"blocks.{layer}.attn.qkv.{part}"] = torch.cat(
                [moved[f"blocks.{layer}.self_attn.{x}_proj.{part}"] for x in "qkv"]
            )
    return {
        key: value.clone()
        for key, value in moved.items()
        if "self_attn" not in key and not key.startswith("head.")
    }


@torch.no_grad()
def test_siglip2_features_are_transformers_own_through_all_three_libraries(tmp_path):
    entry = read_registry().vision["siglip2-base"]
    full = transformers.SiglipVisionModel.from_pretrained(entry.source, revision=entry.revision)
    image = Image.effect_mandelbrot((320, 200), (-2, -1, 1, 1), 40).convert("RGB")
    processor = transformers.SiglipImageProcessorPil.from_pretrained(entry.source, revision=entry.revision)
    expected = full(**processor(images=[image], return_tensors="pt"))

    tensors = in_timm_s_layout(
        {key.removeprefix("vision_model."): value for key, value in full.state_dict().items()}
    )
    save_file(tensors, tmp_path / "model.safetensors")
    save_file(
        {f"visual.trunk.{key}": value for key, value in tensors.items()},
        tmp_path / "open_clip_model.safetensors",
    )
    colours = {"mean": processor.image_mean, "std": processor.image_std}
    timm = {"architecture": "vit_base_patch16_siglip_224", "pretrained_cfg": colours}
    (tmp_path / "config.json").write_text(json.dumps(timm))
    vision = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
    open_clip = {"model_cfg": {"vision_cfg": vision}, "preprocess_cfg": colours}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(open_clip))

    for library, source in (
        ("transformers", entry.source),
        ("timm", str(tmp_path)),
        ("open_clip", str(tmp_path)),
    ):
        options = plugin("graft").call("options", options={"library": library})
        tower = GraftedTower(Base(source, entry.revision, options))
        tokens, summary = tower.encoder.run(
            tower.encoder.load(torch.float32), torch.from_numpy(tower.pixels([image]))
        )
        assert torch.allclose(tokens, expected.last_hidden_state, atol=2e-3), library
        assert torch.allclose(summary, expected.pooler_output, atol=2e-3), library
        assert tower.tokens == 49 + 5 * bool(tower.text)
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
