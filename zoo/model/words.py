"""Finding a request's words in its prompts, so that a tower's text side can match them with its images. No torch."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.model.tokens import Tokens
from zoo.plugins.batch import Ints, Words
from zoo.plugins.layout import Prompt, ReadoutSpans, state_text
from zoo.plugins.questions import Question, as_text

WORD = re.compile(r"\w+(?:[-']\w+)*")
STATE_WORDS, INSTRUCTION_WORDS, OPTION_WORDS, OPTIONS = 24, 48, 8, 128
"""Only the first words and options are matched, as each new phrase takes a pass of the text side."""
KEPT_TEXTS = 4096
TOWER_ANSWERS = "tower_answers"
"""The key of `PromptSpec.options` in an untrained model, whose torso cannot read the marks on words."""

Vectors = Callable[[Sequence[str]], NDArray[np.float32]]
"""From phrases to the text side's unit vectors, [phrases, width]."""


class _Word(NamedTuple):
    phrases: tuple[str, str]
    tokens: list[int]


class _Text(NamedTuple):
    words: list[_Word]
    row: int | None = None
    """The row of `Words.pooling` that it counts in, if any."""


def phrases_of(text: str) -> Iterator[tuple[str, str]]:
    """Each word of a text alone, and with the word before it, which tells a milk carton from a juice carton."""
    before = None
    for word in WORD.finditer(text):
        start = before.start() if before and text[before.end() : word.start()] == " " else word.start()
        yield word[0].lower(), text[start : word.end()].lower()
        before = word


def with_evidence(
    prompts: Sequence[Prompt], questions: Sequence[Question], evidence: Callable[[Sequence[str]], Any]
) -> list[Prompt]:
    """The prompts, with each read biased by the `evidence` for its options. A yes is what its question says.

    An untrained base leans to yes or to no whatever an image shows. So both read the same spans, which cancel.
    """

    def biased(read: ReadoutSpans, question: Question) -> ReadoutSpans:
        texts = question.kind.standalone_texts(question)
        if question.type != "noul":
            return replace(read, bias=evidence(texts).tolist())
        bias = evidence(texts) if as_text(question.descriptions[0]) else [0, *evidence(texts[1:])]
        return replace(read, options=[*read.options[: len(read.options) // 2]] * 2, bias=[*map(float, bias)])

    waiting = iter(questions)
    return [replace(p, reads=[biased(read, next(waiting)) for read in p.reads]) for p in prompts]


class WordFinder:
    """A word finder gives each tree that has images the vectors of its words."""

    def __init__(self, tokens: Tokens, vectors: Vectors) -> None:
        self.tokens, self.vectors = tokens, vectors
        self._spellings = lru_cache(KEPT_TEXTS)(self._spell)

    def marked(
        self, prompts: Sequence[Prompt], state: Any, questions: Sequence[Question], has_branches: bool
    ) -> list[Prompt]:
        """With `has_branches`, a prompt's n-th question is its tree's n-th branch. Else only the state is in it."""
        waiting, marked = iter(questions), []
        for prompt in prompts:
            asked = list(islice(waiting, len(prompt.reads))) if has_branches else []
            if prompt.trees[0].images:
                tree = replace(prompt.trees[0], words=self._words(prompt, state, asked))
                prompt = replace(prompt, trees=[tree, *prompt.trees[1:]])
            marked.append(prompt)
        return marked

    def _words(self, prompt: Prompt, state: Any, questions: Sequence[Question]) -> Words | None:
        tree, ids = prompt.trees[0], prompt.trees[0].ids.astype(np.int64)
        for start, features in tree.images:
            ids[start : start + len(features.values)] = -1
        found = [_Text(words) for words in self._take(ids, state_text(state), STATE_WORDS)]
        firsts = np.cumsum([len(prompt.reads), *(len(read.options) for read in prompt.reads)]).tolist()
        for number, (question, read) in enumerate(zip(questions, prompt.reads, strict=False)):
            own = np.where(tree.branch == number + 1, ids, -1)
            texts = [
                (question.option_texts[n], OPTION_WORDS, firsts[number] + n) for n in question.order[:OPTIONS]
            ]
            texts.append((as_text(question.instructions), INSTRUCTION_WORDS, number))
            for text, limit, row in sorted(
                texts, key=lambda one: -len(one[0])
            ):  # a short one may lie in a long one
                places = list(self._take(own, text, limit))
                found += [
                    _Text(words, row if read.options and not n else None) for n, words in enumerate(places)
                ]
        words = [word for text in found for word in text.words]
        if not words:
            return None
        vectors = self.vectors([phrase for word in words for phrase in word.phrases])
        text_of = np.repeat(np.arange(len(found)), [len(text.words) for text in found])
        pooling = np.zeros((2, firsts[-1], len(words)), np.float32)
        for number, one in enumerate(found):
            if one.row is not None:
                pooling[int(one.row >= firsts[0]), one.row, text_of == number] = 1
        return Words(
            vectors=vectors.reshape(len(words), 2, -1),
            earlier=np.tril(text_of[:, None] == text_of, -1).astype(np.float32),
            pooling=pooling,
            tokens=np.array([token for word in words for token in word.tokens], np.int64),
            owners=np.repeat(np.arange(len(words)), [len(word.tokens) for word in words]),
        )

    def _take(self, ids: Ints, text: str, limit: int) -> Iterator[list[_Word]]:
        """The first words of a text, for each place where it stands in `ids`. Those places are then struck out."""
        ends = [word.end() for word in islice(WORD.finditer(text), limit)]
        for needle, words in self._spellings(text[: ends[-1]]) if ends else ():
            starts = np.flatnonzero(ids[: max(0, len(ids) - len(needle) + 1)] == needle[0])
            for start in starts.tolist():
                if np.array_equal(ids[start : start + len(needle)], needle):
                    ids[start : start + len(needle)] = -1
                    yield [word._replace(tokens=[start + token for token in word.tokens]) for word in words]

    def _spell(self, text: str) -> list[tuple[Ints, list[_Word]]]:
        """A text's ids with and without a space before it, each with its words."""
        spellings = []
        for spelt in (" " + text, text):
            ids, offsets = self.tokens.with_offsets(spelt)
            owner = np.full(len(spelt), -1)
            words = [_Word(phrases, []) for phrases in phrases_of(spelt)]
            for number, word in enumerate(WORD.finditer(spelt)):
                owner[word.start() : word.end()] = number
            for token, (start, stop) in enumerate(offsets):
                if (number := owner[start:stop].max(initial=-1)) >= 0:
                    words[number].tokens.append(token)
            spellings += [(np.array(ids), words)] if ids else []
        return spellings
