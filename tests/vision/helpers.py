"""A tiny tower, and photos that it can tell apart."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.support import COLOURS, QUESTIONS, write_lines
from zoo.plugins import Base
from zoo.plugins.manager import plugin
from zoo.vision.graft import GraftedTower

TOWER = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
TOWER |= {
    "model_type": "siglip_vision_model",
    "architectures": ["SiglipVisionModel"],
    "image_size": 32,
    "patch_size": 8,
}


def noise(seed, size=(48, 40), tint=None):
    values = np.random.default_rng(seed).integers(
        0, 256 if tint is None else 80, (size[1], size[0], 3), np.uint8
    )
    if tint is not None:
        values[..., tint] += 170
    return Image.fromarray(values)


def graft(folder, **options):
    return GraftedTower(Base(str(folder), options=plugin("graft").call("options", options=options)))


@pytest.fixture
def photos(tmp_path):
    """Rows about tinted noise, and a registry with a tiny tower: `eyes` gives patches, `glance` a summary."""
    tiny.write_checkpoint(tmp_path / "tower", "tower", TOWER)
    unusual = 'mean = [0.1, 0.2, 0.3], std = [0.9, 0.4, 0.2], resample = "bicubic"'
    entry = 'plugin = "graft"\nsource = "./tower"\n'
    Path("registry.toml").write_text(
        f'[vision.eyes]\n{entry}options = {{ {unusual} }}\n[vision.glance]\n{entry}options.tokens = "summary"'
    )
    rows = []
    for number in range(90):
        noise(number, tint=number % 3).save(f"{number}.png")
        shared = {"state": "this", "images": [f"{number}.png"], "group": number}
        rows.append({**shared, "question": QUESTIONS["colour"], "label": COLOURS[number % 3]})
        rows.append(
            {**shared, "question": {"type": "noul", "instructions": "is it red"}, "label": number % 3 == 0}
        )
    return write_lines("photos.jsonl", rows)


@pytest.fixture
def encoded(monkeypatch):
    """The images that reach a grafted tower."""
    seen, pixels = [], GraftedTower.pixels
    monkeypatch.setattr(
        GraftedTower, "pixels", lambda self, images: seen.extend(images) or pixels(self, images)
    )
    return seen
