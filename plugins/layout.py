"""The contract for layouts: how a request becomes trees of tokens, and which tokens are read."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from zoo.plugins.batch import SEES_ALL_LEAVES, Ints, Tree
from zoo.plugins.errors import InputError, WindowError
from zoo.plugins.questions import Question, as_text, one_line
from zoo.plugins.specs import PromptSpec
from zoo.plugins.vision import Features, Frame

MAX_OPTION_TOKENS = 32768
"""Options that share positions are not bounded by the window, so this bounds their sum."""
Item = TypeVar("Item")


class Tokenizer(Protocol):
    """The model's tokenizer. Nothing that a user wrote becomes a control token."""

    def ids(self, text: str) -> list[int]:
        """The ids of plain text. The list may be shared, so do not change it."""

    def with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of plain text, and the characters that each covers."""

    def trusted(self, text: str) -> list[int]:
        """The ids of a template's own text, in which control tokens count."""


class Span(NamedTuple):
    """The tokens from `start` up to `stop` in one of a prompt's trees."""

    start: int
    stop: int
    tree: int = 0


@dataclass(frozen=True)
class OrderedQuestion:
    """A question as it is shown."""

    question: Question
    order: Sequence[int] | None = None
    """The indices of its options, in the order to show them. None leaves that to the layout."""
    classes: Ints | None = None
    """If the head has a vector for each option, their indices. The options then need not be read."""


@dataclass(frozen=True)
class ReadoutSpans:
    """Where one question is read. The head gets the mean state of `query`'s tokens, and of each option's."""

    query: Sequence[Span]
    options: Sequence[Span] = ()
    """In the question's own order, whatever the order shown."""
    classes: Ints | None = None
    """The `classes` of its `OrderedQuestion`, in place of `options`."""
    bias: Sequence[float] | None = None
    """What to add to each option's logit: a tower's own evidence, in a model that was never trained to read it."""

    @property
    def count(self) -> int:
        return len(self.options if self.classes is None else self.classes)


@dataclass(frozen=True)
class Prompt:
    """The trees that a torso encodes, and where each question is read in them."""

    trees: Sequence[Tree]
    reads: Sequence[ReadoutSpans]
    recurring: int = 0
    """How many of the last trees come again in other requests, so that their states are worth keeping."""

    def __len__(self) -> int:
        """Its tokens, besides those of recurring trees."""
        return self._tokens

    @cached_property
    def _tokens(self) -> int:
        return sum(map(len, self.trees[: len(self.trees) - self.recurring]))


@dataclass(frozen=True)
class Pictures:
    """A request's images, as features, with what the torso expects around each."""

    features: Sequence[Features] = ()
    frame: Frame = field(default_factory=Frame)

    def between(self, pieces: Sequence[list[int]]) -> tuple[list[int], list[tuple[int, Features]]]:
        """Join one piece more than there are images. Returns the ids, and each image's first token."""
        ids, placed = list(pieces[0]), []
        for features, piece in zip(self.features, pieces[1:], strict=True):
            placed.append((len(ids) + len(self.frame.before), features))
            ids += self.frame.before + [0] * len(features.values) + self.frame.after + piece
        return ids, placed


class Layout(ABC):
    """A way to write requests as prompts. It must import no torch."""

    keys: ClassVar[tuple[str, ...]] = ("shuffle_options", "reverse_levels")
    """The recipe keys that matter to this layout and not to all."""
    can_be_order_free: ClassVar[bool] = False
    """Whether its options can be hidden from each other, where the torso allows that."""
    can_train: ClassVar[bool] = True
    """False for a layout that only untrained models use."""
    reads_state_alone: ClassVar[bool] = False
    """Whether a state's tokens are the same whatever is asked. Training then counts states, and not rows."""
    uses_chat: ClassVar[bool] = False
    """Whether it wants the base's chat template, in `spec.chat`."""

    def __init__(self, spec: PromptSpec, tokens: Tokenizer) -> None:
        self.spec, self.tokens = spec, tokens

    @abstractmethod
    def prompts(
        self, state: Any, questions: Sequence[OrderedQuestion], pictures: Pictures, budget: int
    ) -> list[Prompt]:
        """Prompts whose reads, one after another, are these questions; each near `budget` tokens, if it can be.

        Raise `WindowError` for what does not fit `spec.window`. Nothing may be cut.
        """

    def option_texts(self, question: Question) -> list[str]:
        """What the model is shown of each option. A request in which two tokenise alike is refused."""
        return question.option_texts

    def check_window(self, needed: int) -> None:
        """Refuse a prompt that needs this many positions, if the window has fewer."""
        if needed > self.spec.window:
            raise WindowError(
                f"the prompt needs {needed} tokens, and the model's context window is {self.spec.window}"
            )


@dataclass(frozen=True)
class EncodedQuestion:
    """A question's tokens, and the start and stop of each option among them, in the order shown."""

    ids: list[int]
    options: list[tuple[int, int]]


@dataclass(frozen=True)
class _Branch:
    """One question in a tree. Positions and spans count from the end of the state."""

    ids: Ints
    positions: Ints
    leaf: Ints
    options: list[tuple[int, int]]
    classes: Ints | None


class TreeLayout(Layout):
    """A layout that writes the state and then a question. A causal torso reads the state once for several."""

    ends_with_end_ids: ClassVar[bool] = True
    """Whether `question` closes with `spec.end_ids`, which a last-token query must then step back over."""

    def opening(self) -> list[int]:
        return self.spec.start_ids

    @abstractmethod
    def state(self, state: Any, images: int, frame: Frame) -> list[list[int]]:
        """The state's tokens, in one piece more than there are images: an image goes between each two."""

    @abstractmethod
    def question(self, question: Question, order: Sequence[int]) -> EncodedQuestion:
        """The question's tokens, with its options in this order."""

    def order(self, question: Question) -> Sequence[int]:
        """The order in which a request's options are shown."""
        return range(len(question.names))

    def around_images(self, before: str, images: int, frame: Frame, after: str) -> list[list[int]]:
        """For `state`: text around images that each have a line of their own."""
        starts, ends = [before, *[frame.after_text + "\n"] * images], [*[frame.before_text] * images, after]
        return [self.tokens.ids(start + end) for start, end in zip(starts, ends, strict=True)]

    def option_lines(self, before: str, lines: list[str], after: str) -> EncodedQuestion:
        """For `question`: one text with a line for each option, whose span is the tokens wholly inside it."""
        ids, offsets = self.tokens.with_offsets(before + "\n".join(lines) + after)
        starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
        spans, start = [], len(before)
        for line in lines:
            span = bisect_left(starts, start), bisect_right(stops, start + len(line))
            if span[0] >= span[1]:
                raise InputError(f"the option {line!r} has no token of its own")
            spans.append(span)
            start += len(line) + 1
        return EncodedQuestion(ids, spans)

    def trunk(self, state: Any, pictures: Pictures) -> tuple[list[int], list[tuple[int, Features]]]:
        """The ids that come before any question, and each image's first token among them."""
        first, *later = self.state(state, len(pictures.features), pictures.frame)
        return pictures.between([self.opening() + first, *later])

    def prompts(
        self, state: Any, questions: Sequence[OrderedQuestion], pictures: Pictures, budget: int
    ) -> list[Prompt]:
        trunk, images = self.trunk(state, pictures)
        branches = [self._branch(asked, len(trunk)) for asked in questions]
        # In an encoder the state attends to its question, so it cannot be shared. Elsewhere, the questions
        # get at least as many tokens as the state, so that reading it again at most doubles the work.
        room = max(budget - len(trunk), len(trunk)) if self.spec.causal else 0
        groups = by_budget(((branch, len(branch.ids)) for branch in branches), room)
        return [self._join(np.array(trunk, np.int64), images, group) for group in groups]

    def _branch(self, asked: OrderedQuestion, trunk: int) -> _Branch:
        order = self.order(asked.question) if asked.order is None else asked.order
        encoded = self.question(asked.question, order)
        count = len(encoded.ids)
        positions, leaf = np.arange(count), np.zeros(count, np.int64)
        if self.spec.order_free:
            first, last = encoded.options[0][0], encoded.options[-1][1]
            for number, (start, stop) in enumerate(encoded.options, 1):
                positions[start:stop] -= start - first
                leaf[start:stop] = number
            positions[last:] = positions[:last].max() + 1 + np.arange(count - last)
            leaf[last:] = SEES_ALL_LEAVES
            check_option_tokens(last - first)
        self.check_window(trunk + int(positions.max()) + 1)
        options = [span for _, span in sorted(zip(order, encoded.options, strict=True))]
        return _Branch(np.array(encoded.ids), positions, leaf, options, asked.classes)

    def _join(self, trunk: Ints, images: list[tuple[int, Features]], branches: list[_Branch]) -> Prompt:
        shared, sizes = len(trunk), [len(trunk), *(len(branch.ids) for branch in branches)]
        tree = Tree(
            ids=np.concatenate([trunk, *(branch.ids for branch in branches)]),
            positions=np.concatenate(
                [np.arange(shared), *(shared + branch.positions for branch in branches)]
            ),
            branch=np.array([0 if self.spec.causal else 1, *range(1, len(sizes))]).repeat(sizes),
            leaf=np.concatenate([np.zeros(shared, np.int64), *(branch.leaf for branch in branches)]),
            images=images,
        )
        starts = accumulate(sizes)
        return Prompt([tree], [self._read(*pair, shared) for pair in zip(branches, starts, strict=False)])

    def _read(self, branch: _Branch, start: int, shared: int) -> ReadoutSpans:
        spec = self.spec
        if spec.query == "mean":
            state = Span(len(self.opening()) if spec.causal else 0, shared)
            query = [Span(start, start + min(branch.options)[0]), state]
        elif spec.query == "first":
            query = [Span(0, 1)]
        else:
            last = start + len(branch.ids) - (len(spec.end_ids) if self.ends_with_end_ids else 0)
            query = [Span(last - 1, last)]
        if branch.classes is not None:
            return ReadoutSpans(query, classes=branch.classes)
        return ReadoutSpans(query, [pooled(start + a, start + b, spec.option) for a, b in branch.options])


def pooled(start: int, stop: int, pooling: str, tree: int = 0) -> Span:
    """The tokens of a range that stand for it: its `first`, its `last`, or for the `mean` all."""
    return Span(stop - 1 if pooling == "last" else start, start + 1 if pooling == "first" else stop, tree)


def biases(reads: Sequence[ReadoutSpans]) -> NDArray[np.float32]:
    """The reads' `bias`, [reads, most options], with 0 where there is none."""
    table = np.zeros((len(reads), max(read.count for read in reads)), np.float32)
    for row, read in zip(table, reads, strict=True):
        row[: read.count] = read.bias or 0
    return table


def check_option_tokens(count: int) -> None:
    if count > MAX_OPTION_TOKENS:
        raise WindowError(
            f"the options take {count} tokens, and the context window allows them {MAX_OPTION_TOKENS}"
        )


def state_text(state: Any) -> str:
    """A state with no markup: an object becomes a line for each key."""
    if isinstance(state, dict):
        state = "\n".join(f"{key}: {as_text(value)}" for key, value in state.items())
    return as_text(state)


def spelt_descriptions(question: Question) -> list[str]:
    """Each option's description on one line, with stock words for a yes or no that has none."""
    given = question.descriptions
    if question.type == "noul":
        stock = {
            "false": "the statement does not hold for this state",
            "true": "the statement holds for this state",
        }
        given = list((stock | (question.criteria or {})).values())
    return [one_line(as_text(text, 2)) for text in given]


def by_budget(sized: Iterable[tuple[Item, int]], budget: int) -> Iterator[list[Item]]:
    """Consecutive groups of items whose sizes sum to at most `budget`. A larger item stands alone."""
    group: list[Item] = []
    total = 0
    for item, size in sized:
        if group and total + size > budget:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def batches(items: Sequence[Any], budget: int) -> Iterator[list[int]]:
    """Indices of prompts or trees of similar length, longest first, within a token budget."""
    order = sorted(range(len(items)), key=lambda index: -len(items[index]))
    return by_budget(((index, len(items[index])) for index in order), budget)
