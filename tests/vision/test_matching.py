"""Towers with a text side: the fit with no photos, the marks on words, and answers with no training."""

import itertools
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageColor
from safetensors.torch import save_file
from torch.nn.functional import normalize

import zoo
from tests import tiny
from tests.support import probabilities, write_lines
from tests.vision.helpers import graft, noise
from zoo.data.rows import read_rows
from zoo.model.tokens import Tokens
from zoo.packages.loading import find_model
from zoo.plugins import Features
from zoo.plugins.vision import TextSide
from zoo.training.projector_init import _naming
from zoo.vision._matching import MatchingProjector, _counts
from zoo.vision.graft import GraftedTower

SEEN, UNSEEN = ("red", "lime", "blue", "yellow", "cyan"), ("magenta", "orange", "teal")
WIDTH = 256
SHORT = {"max_steps": 2, "rows_per_step": 4}
ASKED = {
    "which": {"type": "choice", "instructions": "which is left", "criteria": {"red box": None, "ball": None}},
    "whether": {"type": "noul", "instructions": "is it a blue ball"},
}


def register(**options):
    tiny.write_siglip(Path("siglip"))
    listed = "".join(f"options.{key} = {json.dumps(value)}\n" for key, value in options.items())
    Path("registry.toml").write_text(f'[vision.eyes]\nplugin = "graft"\nsource = "./siglip"\n{listed}')


def meaning(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=WIDTH).astype(np.float32)


@pytest.fixture
def knowing(monkeypatch):
    """The graft `eyes`, on a stand-in tower that knows colours by name. Returns the phrases that it has read."""
    palette = {name: ImageColor.getrgb(name) for name in (*SEEN, *UNSEEN, "white", "grey", "black")}
    read = []

    def region(pixels):
        distances = np.abs(pixels.reshape(-1, 1, 3) - np.array(list(palette.values()))).sum(axis=2)
        shares = np.bincount(distances.argmin(axis=1), minlength=len(palette)) / len(distances)
        return 1.5 * meaning("photos") + np.sqrt(shares) @ np.stack([meaning(name) for name in palette])

    def run(_tower, _method, images, *_):
        found = []
        for pixels in (np.asarray(image.resize((8, 8), Image.Resampling.NEAREST), int) for image in images):
            quarters = [pixels[row : row + 4, column : column + 4] for row in (0, 4) for column in (0, 4)]
            found.append(
                Features(torch.tensor(np.stack([region(part) for part in (pixels, *quarters)])).float())
            )
        return found

    def vectors(_side, phrases, *_):
        read.extend(phrases)
        return np.stack([sum(map(meaning, phrase.lower().rstrip("?").split())) for phrase in phrases])

    register(tokens="quarters", width=WIDTH)
    monkeypatch.setattr(GraftedTower, "_run", run)
    monkeypatch.setattr(TextSide, "vectors", vectors)
    return read


def swatches(name, colours, each):
    """Rows that ask for the colour of a plain image, in a choice and in a yes or no."""
    rows = []
    for number, colour in enumerate(colours * each):
        Image.new("RGB", (16 + number, 16 + number), colour).save(path := f"{name}-{number}.png")
        named = colours[(number + number // len(colours) % 2) % len(colours)]
        choice = {"type": "choice", "instructions": "which colour", "criteria": dict.fromkeys(colours)}
        shared = {"state": "", "images": [path]}
        rows.append({**shared, "question": choice, "label": colour})
        rows.append(
            {
                **shared,
                "question": {"type": "noul", "instructions": f"is it {named}"},
                "label": named == colour,
            }
        )
    return write_lines(f"{name}.jsonl", rows)


@torch.no_grad()
def test_regions_and_phrases_are_in_the_space_of_the_whole_model(tmp_path):
    tower, full = graft(tiny.write_siglip(tmp_path), tokens="patches"), tiny.full_model(tmp_path)
    output = full.vision_model(torch.from_numpy(tower.pixels([noise(0)])))
    values = tower.features([noise(0)], "cpu", torch.float32)[0].values
    torch.testing.assert_close(values[0], output.pooler_output[0])
    top_right = full.vision_model.head(output.last_hidden_state[:, [2, 3, 6, 7]])[0]
    torch.testing.assert_close(values[[2, 6]], top_right.expand(2, -1))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    phrases = ["a red ball", "box " * 20]
    ids = tokenizer(
        phrases, padding="max_length", max_length=8, truncation=True, return_tensors="pt"
    ).input_ids
    found = tower.text.vectors(["A Red ball", phrases[1]], "cpu", torch.float32)
    torch.testing.assert_close(torch.from_numpy(found), full.text_model(ids).pooler_output)


@torch.no_grad()
def test_an_open_clip_siglip_has_its_own_text_side(tmp_path, monkeypatch):
    import open_clip

    vision = {"timm_model_name": "test_vit3", "timm_pool": "map", "timm_proj": "none", "image_size": 160}
    text = {"context_length": 8, "vocab_size": tiny.VOCABULARY, "width": 8, "heads": 1, "layers": 1}
    stated = {
        "embed_dim": 96,
        "vision_cfg": vision,
        "text_cfg": text | {"no_causal_mask": True, "pool_type": "last"},
    }
    clip = open_clip.CustomTextCLIP(**stated).eval()
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"model_cfg": stated | {"custom_text": True}, "preprocess_cfg": colours}
    (tiny.write_siglip(tmp_path) / "open_clip_config.json").write_text(json.dumps(config))
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    tower = graft(tmp_path, library="open_clip", tokens="quarters")
    values = tower.features([noise(0)], "cpu", torch.float32)[0].values
    torch.testing.assert_close(values[:1], clip.encode_image(torch.from_numpy(tower.pixels([noise(0)]))))
    ids = open_clip.tokenizer.HFTokenizer(str(tmp_path), context_length=8)(["a red ball"])
    found = tower.text.vectors(["a red ball"], "cpu", torch.float32)
    torch.testing.assert_close(torch.from_numpy(found), clip.encode_text(ids))


def test_a_stored_graft_gains_no_text_side(tmp_path):
    new = graft(tiny.write_siglip(tmp_path), tokens="summary")
    stored = graft(tmp_path, **{key: value for key, value in new.options.items() if key != "words"})
    assert new.text and stored.text is None
    with pytest.raises(zoo.InputError, match="no text side to match words with"):
        _ = graft(tmp_path, words=True, layers=1).tokens


def test_the_chance_of_each_count_is_the_sum_over_its_cases():
    chances, expected = torch.tensor([0.9, 0.2, 0.5, 0.7]), torch.zeros(5)
    for case in itertools.product([False, True], repeat=4):
        expected[sum(case)] += torch.where(torch.tensor(case), chances, 1 - chances).prod()
    torch.testing.assert_close(_counts(chances[None])[0], expected)


@pytest.mark.parametrize(
    ("family", "layout"), [("bert", "compact"), ("llama", "compact"), ("llama", "strands")]
)
def test_each_word_s_tokens_are_marked_and_no_question_moves_another(checkpoint, knowing, family, layout):
    data = swatches("seen", SEEN, 4)
    zoo.train(checkpoint(family), data, "m", vision="eyes", layers=1, set=SHORT | {"layout": layout})
    model, image = zoo.load("m", precision="fp32"), Image.new("RGB", (9, 9), "red")
    question = {
        "type": "choice",
        "instructions": "Is teal left?",
        "criteria": {"teal": None, "big pot": None},
    }
    ((tree,),) = (
        p.trees
        for p in model.prepare({"state": "my jug", "questions": {"q": question}, "images": [image]})[1]
    )
    words, decode = tree.words, Tokens(find_model("m").weights.tokenizer_json).vocabulary.tokenizer.decode
    spelt = [decode(tree.ids[words.tokens[words.owners == n]]).strip() for n in range(len(words.vectors))]
    assert spelt == ["my", "jug", "Is", "teal", "left", "big", "pot", "teal"]
    assert np.argwhere(words.earlier).tolist() == [[1, 0], [3, 2], [4, 2], [4, 3], [6, 5]]
    assert np.array_equal(words.vectors[3, 0], words.vectors[7, 1])

    together = probabilities(model.decide("a ball", ASKED, [image, noise(0)]))
    for name, question in ASKED.items():
        alone = probabilities(model.decide("a ball", {name: question}, [image, noise(0)]))
        assert alone == pytest.approx({key: together[key] for key in alone}, abs=2e-4)
    assert model.prepare({"state": "my jug", "questions": ASKED})[1][0].trees[0].words is None


@pytest.mark.parametrize(
    ("quarters", "text", "word", "expected"),
    [
        ("cup jug cup jug", "cup left jug", 1, "agrees"),
        ("cup jug cup jug", "jug left cup", 1, "disagrees"),
        ("cup cup jug jug", "jug below cup", 1, "agrees"),
        ("cup cup jug jug", "jug above cup", 1, "disagrees"),
        ("pot pot cup jug", "cup", 0, "bottom left"),
        ("pot cup pot jug", "cup", 0, "top right"),
        ("cup pot cup cup", "cup", 0, "three"),
        ("cup cup cup cup", "cup", 0, "four"),
    ],
)
@torch.no_grad()
def test_a_mark_says_in_the_torso_s_words_where_and_how_often(quarters, text, word, expected):
    def read(phrases):
        return normalize(torch.from_numpy(np.stack([sum(map(meaning, p.split())) for p in phrases])), dim=1)

    projector = MatchingProjector(WIDTH, WIDTH, (1, 2))
    projector.align([f"w{n}" for n in range(300)], read, lambda phrase: read([phrase])[0])
    scene = " ".join("abcdefghi")  # a real region is only a little like the name of what it shows
    words, features = (
        read(text.split()),
        read([f"{name} {scene}" for name in (" ".join(sorted({*quarters.split()})), *quarters.split())]),
    )
    earlier = torch.ones(len(words), len(words)).tril(-1)
    mark = (projector.signs(torch.stack([words, words], 1), earlier, features) @ projector.marks)[word]
    rivals = (
        {"agrees": "true", "disagrees": "false"},
        {name: name for name in ("top left", "top right", "bottom left", "bottom right")},
        {name: name for name in ("one", "two", "three", "four")},
    )
    names = next(names for names in rivals if expected in names)
    assert list(names)[(read(names.values()) @ mark).argmax()] == expected


def test_a_model_answers_about_things_that_it_was_never_shown(checkpoint, knowing):
    settings = {
        "align": {"composed_rows": 12, "max_steps": 1},
        "photos": {"composed_rows": 6, "max_steps": 40},
    }
    arm = {
        "recipe": "places",
        "vision": "eyes",
        "layers": 1,
        "set": settings | {"lr": 0.005, "blind_share": 0},
    }
    result = zoo.train(checkpoint("bert"), swatches("seen", SEEN, 10), "m", **arm, precision="fp32")
    assert [(stage["name"], stage["rows"]) for stage in result["training"]["stages"]] == [
        ("align", 12),
        ("photos", 86),
    ]
    assert not {*UNSEEN} & {word for phrase in knowing for word in phrase.split()}
    assert zoo.evaluate("m", swatches("unseen", UNSEEN, 6))["accuracy"] > 0.9


def test_only_questions_that_name_what_a_photo_shows_are_fitted_to(knowing):
    zoo.compose_data(data := swatches("seen", SEEN, 6), "places.jsonl", rows=300)
    rows = read_rows(data) + read_rows(Path("places.jsonl"))
    tower = graft(Path("siglip").absolute(), tokens="quarters")
    summaries = torch.stack(
        [tower.features([Image.open(r.images[0])], "cpu", None)[0].values[0] for r in rows]
    )
    assert _naming(rows, normalize(summaries, dim=1)) == list(range(0, 60, 2))


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_base_and_a_tower_answer_with_no_training_from_one_stored_fit(cli, checkpoint, knowing, family):
    base, data = str(checkpoint(family)), swatches("all", SEEN + UNSEEN, 2)
    model = zoo.load(base, vision="eyes")
    asked = {"q": {"type": "choice", "criteria": dict.fromkeys(UNSEEN)}}
    answer = model.decide("", asked, Image.new("RGB", (9, 9), "teal")).answers["q"]
    assert (answer.choice, answer.needs_review) == ("teal", True)
    said = [model.decide(state, {"q": ASKED["whether"]}, noise(0)).answers["q"].noul for state in ("", "yes")]
    assert said[0] == said[1], "the tower alone says yes or no"
    assert model.decide("a ball", asked).answers == zoo.load(base).decide("a ball", asked).answers
    assert cli("eval", f"{base}+eyes", data, "--json").json["accuracy"] > 0.9

    assert "leftmost" in knowing
    knowing.clear()
    for stored in Path(zoo.files.home(), "runs").glob("*/features/*"):
        stored.unlink()
    zoo.train(base, data, "m", vision="eyes", layers=1, set=SHORT)
    assert knowing and "leftmost" not in knowing, "the fit is made once for the pair"


def test_a_tower_with_no_text_side_or_a_trained_model_is_refused(checkpoint, trained):
    register(words=False)
    with pytest.raises(zoo.InputError, match="eyes has no text side, so it needs training"):
        zoo.load(checkpoint("bert"), vision="eyes")
    with pytest.raises(zoo.InputError, match="only a base takes a tower"):
        zoo.load(trained("bert"), vision="eyes")
    with pytest.raises(zoo.InputError, match="eys"):
        zoo.load(checkpoint("bert"), vision="eys")


def test_a_package_with_its_tower_inside_keeps_the_text_side(checkpoint):
    register(tokens="quarters")
    zoo.train(checkpoint("bert"), swatches("seen", SEEN, 4), "m", vision="eyes", layers=1, set=SHORT)
    expected = zoo.load("m").decide("a", ASKED, noise(0)).answers
    zoo.pack("m", "whole", with_base=True)
    Path("siglip").rename("gone")
    assert zoo.load("whole").decide("a", ASKED, noise(0)).answers == expected


@pytest.mark.parametrize(("family", "words"), [("llama", True), ("bert", False), ("bert", None)])
def test_an_export_gives_torch_s_answers_about_images(checkpoint, family, words):
    register(tokens="patches", words=words is not False)
    name = f"{checkpoint(family)}+eyes" if words is None else "m"
    if words is not None:
        zoo.train(checkpoint(family), swatches("seen", SEEN, 4), name, vision="eyes", layers=1, set=SHORT)
    requests = [
        {"state": "a", "questions": ASKED, "images": [noise(n) for n in range(count)]} for count in (0, 1, 3)
    ]
    expected = zoo.load(name, precision="fp32", runtime="torch").decide_many(requests)
    zoo.pack(name, "export", format="onnx")
    Path("siglip").rename("gone")
    for found, right in zip(zoo.load("export").decide_many(requests), expected, strict=True):
        assert probabilities(found) == pytest.approx(probabilities(right), abs=3e-4)
    assert probabilities(expected[1]) != pytest.approx(probabilities(expected[2]), abs=1e-3)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(zoo.InputError, match=r"takes images.*\[images\]"),
    ):
        patch.setitem(sys.modules, "PIL", None)  # as in the lite distribution
        zoo.load("export")
