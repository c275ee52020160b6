"""Prompts of made-up text, so that no training row need travel with a package."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import TYPE_CHECKING

from zoo.model.prompts import PromptEncoder
from zoo.plugins import WindowError
from zoo.plugins.layout import OrderedQuestion, Prompt
from zoo.plugins.questions import Question, TooManyOptions

if TYPE_CHECKING:
    from zoo.model.seeing import Sight

SAMPLE_TOKENS, CHECKED_TOKENS, LONGEST_WORDS = 400, 3000, 600
Asked = tuple[Prompt, Sequence[Question]]
"""A prompt, and the question of each of its reads."""


class Samples:
    """A model's made-up requests: generated support tickets, and texts made of its own options."""

    def __init__(self, encoder: PromptEncoder, stored: Sequence[Question]) -> None:
        from zoo.data import starter

        rows, self.encoder = starter.generate(), encoder
        self.stored = list(stored)
        self.training, self.tickets = rows["train"], rows["test"]

    def _asked(self, state: str, questions: Sequence[Question]) -> list[Asked]:
        """The prompts of one request, or none if the model refuses it."""
        rest = iter(questions)
        with suppress(WindowError, TooManyOptions):
            prompts = self.encoder.prompts(state, [OrderedQuestion(question) for question in questions])
            return [(prompt, list(islice(rest, len(prompt.reads)))) for prompt in prompts]
        return []

    def for_calibration(self) -> list[Prompt]:
        asked = (pair for row in self.training for pair in self._asked(row.state, [row.question]))
        return [prompt for prompt, _ in _first(asked, SAMPLE_TOKENS)]

    def for_precision(self) -> list[Asked]:
        """Rounding moves a close call the most, so half of the texts name two of a stored question's options."""
        draw = random.Random(0)

        def requests() -> Iterator[Asked]:
            for row, stored in zip(self.tickets, cycle(self.stored or [None]), strict=False):
                yield from self._asked(row.state, [stored or row.question])
                if stored:
                    yield from self._asked(" or ".join(draw.sample(stored.option_texts, 2)), [stored])

        return _first(requests(), CHECKED_TOKENS)

    def with_images(self, sight: "Sight") -> list[Prompt]:
        """A request with two made-up images, or with one if the window has no room for two."""
        from PIL import Image

        encoder = PromptEncoder(self.encoder.spec, self.encoder.tokens, sight, self.encoder.known)
        images = [
            Image.radial_gradient("L").convert("RGB"),
            Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 9),
        ]
        asked = [OrderedQuestion(question) for question in self.stored[:2] or [self.tickets[0].question]]
        with suppress(WindowError):
            return encoder.prompts("a photo", asked, images)
        return encoder.prompts("a photo", asked, images[:1])

    def of_every_shape(self) -> list[list[Prompt]]:
        """Passes: single requests from one word to the longest that fits, a mixed batch, and several questions."""
        words = " ".join(row.state for row in self.tickets).split()
        questions = [*self.stored[:2], *{row.question.key: row.question for row in self.tickets}.values()]

        def prompts(count: int, asked: Sequence[Question]) -> list[Prompt]:
            found = self._asked(" ".join(words[count : 2 * count]), asked)
            return [prompt for prompt, _ in found] or (prompts(count * 3 // 4, asked) if count > 1 else [])

        passes = [
            *(prompts(count, questions[:1]) for count in (1, 60, LONGEST_WORDS)),
            [
                prompt
                for count, asked in zip((2, 3, 5, 30, 31), cycle(questions))
                for prompt in prompts(count, [asked])
            ],
            prompts(8, questions),
            prompts(200, questions),
        ]
        return [some for some in passes if some]


def _first(asked: Iterable[Asked], tokens: int) -> list[Asked]:
    """The fewest of the first that have more than this many tokens."""
    found = []
    for pair in asked:
        found.append(pair)
        if (tokens := tokens - len(pair[0])) < 0:
            break
    return found
