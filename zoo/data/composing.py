"""Composed rows: labelled photos laid side by side, with questions of place and number whose answers are known."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from PIL import Image, ImageOps

from zoo.data.captions import answer_text
from zoo.data.images import image_digest, read_image
from zoo.data.rows import Row
from zoo.files import file_digest
from zoo.plugins.errors import InputError
from zoo.plugins.questions import YES_NO, Question

CELL = 224
LONGEST_NAME = 6
"""In words. A longer description does not fit in a question, which then uses the option's name."""
EMPTY_SHARE = 0.15
BACKGROUNDS = ("white", "grey", "black")
STATES = ("", "See the attached photo.", "Look at the picture.", "Here is an image.")
NUMBERS = ("zero", "one", "two", "three", "four")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
PLACES = {
    "left": ("on the left", "at the left", "in the left half", "on the left side"),
    "right": ("on the right", "at the right", "in the right half", "on the right side"),
    "top": ("on top", "at the top", "in the upper half", "higher"),
    "bottom": ("at the bottom", "underneath", "in the lower half", "lower"),
}
RELATIONS = {
    "left": ("to the left of", "left of"),
    "right": ("to the right of", "right of"),
    "top": ("above", "higher than"),
    "bottom": ("below", "lower than"),
}
WHICH = ("Which is {}?", "What is {}?", "Which of these is shown {}?", "Which thing is {} in the picture?")
WHERE = ("Where is {}?", "Where in the picture is {}?", "Which half of the image shows {}?")
WHETHER = ("Is {} {}?", "In this picture, is {} {}?", "Does {} appear {}?")
HOW_MANY = (
    "How many of the photos show {}?",
    "How many times can you see {}?",
    "In how many cells of the grid is there {}?",
    "Count the pictures that show {}.",
)


@dataclass(frozen=True, order=True)
class Thing:
    """What a photo is labelled as: an option's name, and the words for it."""

    name: str
    text: str

    @classmethod
    def of(cls, question: Question, index: int) -> "Thing":
        name, text = question.names[index], answer_text(Row("", "", question, index))
        return cls(name, text if len(text.split()) <= LONGEST_NAME else name.replace("_", " "))

    @property
    def definite(self) -> str:
        return "the " + re.sub(r"(?i)^(an?|the) ", "", self.text).rstrip(".")

    @property
    def indefinite(self) -> str:
        return re.sub(r"(?i)^(an?|the) ", lambda article: article[0].lower(), self.text).rstrip(".")


Asked = tuple[Question, int]
"""A question, and the index of its right option."""


class Album:
    """Labelled photos by what they show. Two things are rivals if one question offers both, so no photo is both."""

    def __init__(self, rows: Sequence[Row]) -> None:
        shown: dict[str, set[Thing]] = defaultdict(set)
        paths, questions = {}, {}
        for row in rows:
            question = row.question
            is_class = question.kind.has_named_classes and not {*map(str.lower, question.names)} <= {*YES_NO}
            if is_class and len(row.images) == 1 and row.gold >= 0 and not row.kl_only:
                paths[digest := file_digest(row.images[0])], questions[question.key] = row.images[0], question
                shown[digest].add(Thing.of(question, row.gold))
        rivals: dict[Thing, set[Thing]] = defaultdict(set)
        for question in questions.values():
            things = {Thing.of(question, index) for index in range(len(question.names))}
            for thing in things:
                rivals[thing] |= {other for other in things if other.name != thing.name}
        self.photos: dict[Thing, list[Path]] = defaultdict(list)
        for digest, things in sorted(shown.items()):
            for thing in things:
                if things.isdisjoint(rivals[thing]):
                    self.photos[thing].append(paths[digest])
        self.rivals = {
            thing: found for thing in sorted(self.photos) if (found := sorted(rivals[thing] & {*self.photos}))
        }
        if not self.rivals:
            raise InputError(
                "composing needs photos of at least two classes: rows with one image, and a choice among "
                "things that it may show"
            )


def _choice(instructions: str, options: Sequence[Thing], right: Thing, rng: random.Random) -> Asked:
    shuffled = rng.sample(options, len(options))
    return Question("choice", instructions, {o.name: o.text for o in shuffled}), shuffled.index(right)


def _plain(words: Sequence[str]) -> list[Thing]:
    return [Thing(word.replace(" ", "_"), word) for word in words]


def _about_pair(things: Sequence[Thing], sides: Sequence[str], rng: random.Random) -> Iterator[Asked]:
    """Three questions: which thing is at a place, where a thing is, and whether it is there."""
    side, wording = rng.randrange(2), rng.randrange(len(PLACES["left"]))
    yield _choice(rng.choice(WHICH).format(PLACES[sides[side]][wording]), things, things[side], rng)

    side, wording = rng.randrange(2), rng.randrange(len(RELATIONS["left"]))
    subject, other = things[side].definite, things[1 - side].definite
    relations = [RELATIONS[name][wording] for name in sides]
    asked, words = rng.choice(
        [
            (rng.choice(WHERE).format(subject), sides),
            (rng.choice(WHERE).format(subject), [rng.choice(PLACES[name]) for name in sides]),
            (f"Where is {subject}, compared with {other}?", [word.removesuffix(" of") for word in relations]),
            (f"Is {subject} {' or '.join(relations)} {other}?", relations),
        ]
    )
    yield _choice(asked, _plain(words), _plain(words)[side], rng)

    side, claimed = rng.randrange(2), rng.randrange(2)
    relation = f"{rng.choice(RELATIONS[sides[claimed]])} {things[1 - side].definite}"
    place = rng.choice([relation, relation, rng.choice(PLACES[sides[claimed]])])
    yield Question("noul", rng.choice(WHETHER).format(things[side].definite, place)), int(side == claimed)


def _about_grid(named: Thing, cells: Sequence[Thing | None], rng: random.Random) -> Iterator[Asked]:
    """Two questions of how many cells show a thing, and one of what is in a corner, if the cells differ."""
    digits = [str(number) for number in range(len(NUMBERS))]
    forms = [("choice", dict.fromkeys(digits)), ("choice", dict.fromkeys(NUMBERS)), ("score", digits)]
    for kind, criteria in rng.sample(forms, 2):
        question = {"type": kind, "instructions": rng.choice(HOW_MANY).format(named.indefinite)}
        yield Question.parse({**question, "criteria": criteria}), cells.count(named)
    corner, thing = rng.choice(
        [(corner, thing) for corner, thing in zip(CORNERS, cells, strict=True) if thing]
    )
    if thing != named:  # two rivals of the named thing need not exclude each other
        yield _choice(rng.choice(WHICH).format(f"at the {corner}"), [named, thing], thing, rng)
    elif others := [cell for cell in cells if cell not in (None, named)]:
        yield _choice(rng.choice(WHICH).format(f"at the {corner}"), [named, rng.choice(others)], named, rng)


def _picture(photos: Sequence[Path | None], columns: int, rng: random.Random) -> Image.Image:
    """Photos in cells, row by row. The gaps and the background vary, so that a model does not lean on them."""
    gap, background = rng.choice([0, 0, 4, 12]), rng.choice(BACKGROUNDS)
    step = CELL + gap
    picture = Image.new("RGB", (columns * step - gap, len(photos) // columns * step - gap), background)
    for cell, photo in enumerate(photos):
        if photo:
            tile = ImageOps.pad(read_image(photo), (CELL, CELL), color=background)
            picture.paste(tile, (cell % columns * step, cell // columns * step))
    return picture


def _rows(album: Album, folder: Path, seed: int) -> Iterator[Row]:
    """Pictures in turn: a pair side by side, a pair one above the other, and a grid of 0, 1, 2, 3 or 4 of a thing."""
    rng, things = random.Random(seed), list(album.rivals)
    for number in count():
        named = rng.choice(things)
        cells: list[Thing | None]
        if number % 3 < 2:
            pair = rng.sample([named, rng.choice(album.rivals[named])], 2)
            family, sides = [("left_right", ("left", "right")), ("above_below", ("top", "bottom"))][
                number % 3
            ]
            cells, columns, asked = [*pair], 2 - number % 3, list(_about_pair(pair, sides, rng))
        else:
            # Others repeat too, or else the count could be told without the name.
            others = rng.choices(album.rivals[named], k=rng.randint(1, 4))
            cells = [named] * (number // 3 % len(NUMBERS))
            while len(cells) < len(CORNERS):
                cells.append(None if cells and rng.random() < EMPTY_SHARE else rng.choice(others))
            rng.shuffle(cells)
            family, columns, asked = "count", 2, list(_about_grid(named, cells, rng))
        picture = _picture([rng.choice(album.photos[cell]) if cell else None for cell in cells], columns, rng)
        # Named for its pixels, so that composing again never changes a picture that other rows use.
        path, state = folder / f"{image_digest(picture)[:16]}.jpg", rng.choice(STATES)
        picture.save(path, quality=92)
        for index, (question, gold) in enumerate(asked):
            kind = "corner" if (family, index) == ("count", 2) else family
            name = f"composed-{seed}-{number}"
            yield Row(f"{name}-{index}", state, question, gold, kind, group=name, images=(path,))


def composed_rows(rows: Sequence[Row], how_many: int, folder: Path, seed: int = 0) -> list[Row]:
    """Compose rows from the photos of labelled `rows`, and write their pictures in `folder`."""
    album = Album(rows)
    folder.mkdir(parents=True, exist_ok=True)
    return list(islice(_rows(album, folder, seed), how_many))
