"""Composed rows, against answers that are read back from their pictures."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

import zoo
from tests.support import write_lines
from zoo.data.rows import read_rows

COLOURS = ("red", "lime", "blue", "yellow")
WORDS = {
    "left": "left",
    "right": "right",
    "top": "top|above|upper|higher",
    "bottom": "bottom|below|lower|under",
}
NUMBERS = ("zero", "one", "two", "three", "four")


def labelled(question=None):
    question = question or {"type": "choice", "criteria": {name: f"A {name} card" for name in COLOURS}}
    for colour in COLOURS:
        Image.new("RGB", (30, 40), colour).save(f"{colour}.png")
    return [{"state": "", "images": [f"{c}.png"], "question": question, "label": c} for c in COLOURS]


def cells(path):
    """The colour in the middle of each quarter, by its two sides."""
    pixels = np.asarray(Image.open(path).resize((8, 8), Image.Resampling.NEAREST), int)
    found = {}
    for row, y in (("top", 2), ("bottom", 5)):
        for column, x in (("left", 2), ("right", 5)):
            near = (c for c in COLOURS if np.abs(pixels[y, x] - ImageColor.getrgb(c)).max() < 40)
            found[row, column] = next(near, None)
    return found


def is_true(row, option):
    """Whether an option is true of the picture, by its words and the question's."""
    seen, asked = cells(row.images[0]), row.question.instructions
    named = re.findall("|".join(COLOURS), f"{asked} {option}")[0]
    if row.family == "count":
        return option in (str(count := list(seen.values()).count(named)), NUMBERS[count])
    sides = [side for side, words in WORDS.items() if re.search(words, option)]
    sides = sides or [side for side, words in WORDS.items() if re.search(words, asked)]
    is_there = all(colour == named for place, colour in seen.items() if {*sides} <= {*place})
    return is_there != (option == "no")


def test_every_answer_is_true_of_its_picture_and_counts_are_even(cli):
    result = cli(
        "data",
        "compose",
        write_lines("in.jsonl", labelled()),
        "--out",
        "a/out.jsonl",
        "--rows",
        400,
        "--json",
    )
    rows = read_rows(Path("a/out.jsonl"))
    assert result.json["lines"] == len(rows) == 400
    for row in rows:
        assert [is_true(row, text) for text in row.question.option_texts] == [
            index == row.gold for index in range(len(row.question.names))
        ], row
    counts = Counter(row.gold for row in rows if row.family == "count")
    assert len(counts) == 5 and max(counts.values()) - min(counts.values()) <= 2
    assert {row.family for row in rows} == {"left_right", "above_below", "count", "corner"}
    assert 0.35 < np.mean([row.gold for row in rows if row.question.type == "noul"]) < 0.65


def test_a_seed_fixes_the_rows_and_another_leaves_their_pictures_alone():
    data = write_lines("in.jsonl", labelled())
    digests = []
    for seed in (0, 0, 1):
        zoo.compose_data(data, "out.jsonl", rows=9, seed=seed)
        digests.append([row.digest for row in read_rows(Path("out.jsonl"))])
        if len(digests) == 1:
            Path("first.jsonl").write_bytes(Path("out.jsonl").read_bytes())
    assert digests[0] == digests[1] != digests[2]
    assert [row.digest for row in read_rows(Path("first.jsonl"))] == digests[0]


def test_classes_that_no_question_sets_against_each_other_never_share_a_picture():
    rows = labelled()
    for row, pair in zip(rows, [COLOURS[:2]] * 2 + [COLOURS[2:]] * 2, strict=True):
        row["question"] = {"type": "choice", "criteria": dict.fromkeys(pair)}
    zoo.compose_data(write_lines("in.jsonl", rows), "out.jsonl", rows=60)
    shown = {frozenset(cells(row.images[0]).values()) - {None} for row in read_rows(Path("out.jsonl"))}
    assert all(colours <= {*COLOURS[:2]} or colours <= {*COLOURS[2:]} for colours in shown)


def test_rows_that_name_no_classes_are_refused_and_so_is_writing_over_the_input():
    rows = [row | {"label": True} for row in labelled({"type": "noul", "instructions": "Is it a card?"})]
    with pytest.raises(zoo.InputError, match="photos of at least two classes"):
        zoo.compose_data(data := write_lines("in.jsonl", rows), "out.jsonl")
    with pytest.raises(zoo.InputError, match="is also an input"):
        zoo.compose_data(data, data)
    assert not Path("out-images").exists()
