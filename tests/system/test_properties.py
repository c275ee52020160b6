"""Seeded properties. `ZOO_TEST_SEEDS=50` tries more seeds."""

import copy
import json
import os
import random
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import tomlkit

import zoo
from tests.support import QUESTIONS, ROOT, probabilities, toy_rows
from zoo.data.rows import parse_row
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.packages.loading import find_model
from zoo.packages.probes import Probes
from zoo.packages.writing import write_files
from zoo.registry import read_registry
from zoo.serving.bodies import read_request
from zoo.serving.settings import Limits

seeded = pytest.mark.parametrize("seed", range(int(os.environ.get("ZOO_TEST_SEEDS", 1))))
WORDS = ["red", "a", "large box", "is it", "\n", "</s>", "é", "猫", "🙂", " ", "1.", '"']
ODD = [
    *(None, True, False, 0, -1, 1, 2.5, 1e308, 2**63 - 1, float("nan"), float("inf")),
    *(
        "",
        " ",
        "a",
        "\0",
        "~no-such-user/x",
        "./" + "x" * 5000,
        "x" * 300,
        "../..",
        "://",
        "{",
        "noul",
        "score",
    ),
    *([], {}, [[]], [None], ["a", "a"], [1, 2], [{}], {"a": 1}, {"": {}}, {"type": "choice"}, {"a": [None]}),
]


def text(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def random_question(rng):
    options = [f"{text(rng, 4)}{number}" for number in range(rng.randint(1, 6))]
    kind = rng.choice(["noul", "choice", "score"])
    criteria = {"choice": {name: rng.choice([None, text(rng, 5)]) for name in options}, "score": options}
    return {"type": kind, "instructions": f"is {text(rng, 20)}", "criteria": criteria.get(kind)}


def random_request(rng):
    state = rng.choice([text(rng, 80), "", {"a": text(rng, 9), "b": [1, None]}])
    return {"state": state, "questions": {f"q{n}": random_question(rng) for n in range(rng.randint(1, 4))}}


def shuffled(rng, entries):
    return dict(rng.sample(list(entries.items()), len(entries)))


def mutated(rng, value, odd):
    """A copy with one part replaced, removed or renamed."""
    root = {"": copy.deepcopy(value)}
    parent, key = root, ""
    while isinstance(inner := parent[key], dict | list) and inner and (parent is root or rng.random() < 0.85):
        parent, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    if (chance := rng.random()) < 0.1:
        del parent[key]
    elif chance < 0.2 and isinstance(parent, dict):
        parent[rng.choice([other for other in odd if isinstance(other, str)])] = parent.pop(key)
    else:
        parent[key] = copy.deepcopy(rng.choice(odd))
    return root[""]


def outcomes(read, inputs):
    """Whether each was read or refused. Any other error fails the test, showing its input."""
    counts = Counter()
    for given in inputs:
        try:
            read(given)
            counts["read"] += 1
        except zoo.InputError:
            counts["refused"] += 1
        except Exception as error:
            error.add_note(f"for {given!a:.1500}")
            raise
    return counts


@seeded
@pytest.mark.parametrize("family", ["llama", "qwen", "gemma", "bert", "t5"])
def test_batching_order_and_neighbours_change_nothing_and_probabilities_sum_to_1(trained, family, seed):
    rng, model = random.Random(f"{family} {seed}"), zoo.load(trained(family), precision="fp32")
    requests = [random_request(rng) for _ in range(5)]
    replies, order = model.decide_many(requests), rng.sample(range(5), 5)
    others = []
    for index in order:
        asked = shuffled(rng, requests[index]["questions"])
        for name, question in asked.items():
            if question["type"] == "choice":
                asked[name] = {**question, "criteria": shuffled(rng, question["criteria"])}
        others += [random_request(rng), {**requests[index], "questions": asked}]
    for index, again in zip(order, model.decide_many(others)[1::2], strict=True):
        request, first = requests[index], probabilities(replies[index])
        name = rng.choice(list(request["questions"]))
        alone = probabilities(model.decide(request["state"], {name: request["questions"][name]}))
        assert probabilities(again) == pytest.approx(first, abs=2e-4)
        assert {key: first[key] for key in alone} == pytest.approx(alone, abs=2e-4)
        assert all(0 <= value <= 1 for value in first.values())
        for answer in replies[index].answers.values():
            assert answer.type == "noul" or sum(answer.probabilities.values()) == pytest.approx(1, abs=1e-5)


@seeded
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_package_round_trips(trained, family, seed):
    rng = random.Random(f"{family} {seed}")
    weights = find_model(trained(family)).weights.with_spec(
        temperatures={kind: rng.uniform(0.3, 4) for kind in ("noul", "choice", "score")},
        questions=random_request(rng)["questions"],
        ordinal_smoothing=rng.uniform(0, 0.2),
    )
    Path("made").mkdir()
    Probes.of(weights).write(Path("made"))
    digest, place = write_files(Path("made"), weights, {"scores": {}}), "./made"
    for number, ending in enumerate(rng.sample(["", ".tar", ".tar"], 3)):
        place = zoo.pack(place, f"copy{number}{ending}")["path"]
    found = find_model(zoo.add(place, "back")["name"])
    assert (found.digest, found.weights.spec) == (digest, weights.spec)
    requests = [{"state": "a"}, *(random_request(rng) for _ in range(3))]
    for ours, back in zip(
        *(
            m.decide_many(requests)
            for m in (Decider(weights, choose_device("cpu", "fp32")), zoo.load("back"))
        ),
        strict=True,
    ):
        assert back.answers == ours.answers


@seeded
def test_a_request_gives_a_prompt_or_our_error(trained, seed):
    rng, model = random.Random(seed), zoo.load(trained("llama"))
    plain = {"state": {"a": ["P"]}, "questions": QUESTIONS, "model": "m", "images": [], "assets": {}}
    pictured = {**plain, "images": ["AAAA"], "assets": {"P": {"type": "image", "data_base64": "AAAA"}}}
    odd = [*ODD, "\ud800"]
    requests = [mutated(rng, rng.choice([plain, plain, pictured]), odd) for _ in range(800)]
    only_python = [b"a", (1,), {1: 2, "a": 3}, {(1, 2): 3}, {None: 1}, {1}, 10**5000, Path("a"), object()]
    requests_of_python = [mutated(rng, plain, ["a", *only_python]) for _ in range(400)]
    bodies = [json.dumps(request).encode() for request in requests]
    for body in bodies[:300]:
        place = rng.randrange(len(body))
        bodies.append(body[:place] + rng.randbytes(rng.randrange(3)) + body[place + rng.randrange(3) :])
    assert len(outcomes(model.prepare, requests + requests_of_python)) == 2
    assert len(outcomes(lambda body: model.prepare(read_request(body, {}, Limits())[0]), bodies)) == 2


@seeded
def test_a_labelled_row_gives_a_row_or_our_error(seed):
    rng, extras = (
        random.Random(seed),
        {"weight": 1, "group": "g", "variants": ["so"], "images": [], "tier": "easy"},
    )
    rows = [{**row, **extras, "target": None, "teacher": None} for row in toy_rows(3)]
    inputs = [mutated(rng, rng.choice(rows), ODD) for _ in range(1500)]
    assert len(outcomes(lambda row: parse_row(row, Path()).digest, inputs)) == 2


@seeded
def test_a_registry_gives_entries_or_our_error(seed, monkeypatch, tmp_path):
    rng, odd = random.Random(seed), [value for value in ODD if "None" not in repr(value)]
    files = [ROOT / "registry.toml", ROOT / "datasets.toml", *sorted((ROOT / "examples").glob("*.toml"))]
    kinds = {}
    for layer in (tomllib.loads(path.read_text()) for path in files):
        for kind in layer.keys() - {"format"}:
            kinds.setdefault(kind, []).extend(layer[kind].values())
    kinds["candidates"] = [{"source": "./m.tar", "sha256": "0" * 64, "options": {"a": 1}}]
    for path in files[:2]:  # reading the built-in layers each time would take most of the test
        (tmp_path / path.name).write_text(f"# {path.name}")
    monkeypatch.setattr("zoo.plugins.__file__", str(tmp_path / "plugins" / "__init__.py"))

    def read(data):
        Path("mine.toml").write_bytes(data)
        read_registry(Path("mine.toml"))

    layers = [{kind: {"mine": rng.choice(kinds[kind])}} for kind in rng.choices(sorted(kinds), k=600)]
    texts = [tomlkit.dumps(mutated(rng, layer, odd)).encode() for layer in layers]
    texts += [data[: rng.randrange(len(data) + 1)] + rng.randbytes(2) for data in texts[:60]]
    assert len(outcomes(read, texts)) == 2
