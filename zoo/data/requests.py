"""Requests, as the wire protocol gives them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from zoo.data.assets import Assets
from zoo.data.content import characters, check_content, plain_data
from zoo.plugins.errors import InputError, WindowError, error_context, unknown
from zoo.plugins.questions import Question

MAX_QUESTIONS = 256
MAX_CHARACTERS = 4 << 20
"""Of a request. Tokenising takes about a hundred times as much memory."""
KEPT_QUESTIONS, KEPT_CHARACTERS = 512, 20_000

_recent_questions: dict[str, Question] = {}
"""Most requests repeat their questions. These are kept by the `repr` of plain data, which tells types and order."""


def _question(raw: Any) -> Question:
    if isinstance(raw, Question):
        return raw
    raw = raw.model_dump() if hasattr(raw, "model_dump") else raw
    if not isinstance(raw, Mapping):
        return Question.parse(raw)
    with suppress(KeyError, RecursionError, ValueError):  # it is new, or too deep or large to print
        return _recent_questions[repr(raw)]
    check_content(raw := plain_data(dict(raw)))
    question = Question.parse(raw)
    if len(text := repr(raw)) <= KEPT_CHARACTERS:
        if len(_recent_questions) >= KEPT_QUESTIONS:
            _recent_questions.clear()
        _recent_questions[text] = question
    return question


@dataclass(frozen=True)
class Request:
    """A state, and the named questions that are asked about it."""

    state: Any
    questions: dict[str, Question]
    images: tuple[Any, ...] = ()
    """Those that every question sees."""
    illustrated: dict[str, tuple[Question, tuple[Any, ...]]] = field(default_factory=dict)
    """The questions that name assets: each as a prompt shows it, with all the images that it sees."""

    def __post_init__(self) -> None:
        asked = sum(question.characters for question in self.questions.values())
        if (size := characters(self.state) + asked) > MAX_CHARACTERS:
            raise WindowError(
                f"the request holds {size:,} characters; "
                f"at most {MAX_CHARACTERS:,} are tried against the context window"
            )

    def shown(self, name: str) -> tuple[Question, tuple[Any, ...]]:
        return self.illustrated.get(name) or (self.questions[name], self.images)

    @classmethod
    def parse(cls, raw: Any, default_questions: Mapping[str, Any] | None = None) -> Self:
        """Other top-level fields are ignored, as the protocol asks, unless one looks like a misspelling."""
        if isinstance(raw, cls):
            return raw
        if not isinstance(raw, Mapping):
            raise InputError("a request must be an object with `state` and `questions`")
        if not isinstance(state := plain_data(raw.get("state")), str | dict | list):
            raise InputError("`state` is required, and must be text, an object or a list")
        with error_context("state"):
            check_content(state)
        asked = raw.get("questions")
        if asked is None:
            for key in raw:
                if str(key).lower() in ("question", "questions") and raw[key] is not None:
                    raise unknown("request key", key, ["questions"])
            asked = default_questions
            if not asked:
                raise InputError("`questions` is required: this model has no fixed questions of its own")
        if not isinstance(asked, Mapping) or not 1 <= len(asked) <= MAX_QUESTIONS:
            raise InputError(f"`questions` must be an object of 1 to {MAX_QUESTIONS} named questions")
        questions = {}
        for name, question in asked.items():
            with error_context(f"question {name!r:.200}"):
                check_content(name)
                if str(name) in questions:
                    raise InputError("its name is given twice")
                questions[str(name)] = _question(question)
        images = raw.get("images")
        images = () if images is None else images if isinstance(images, list | tuple) else [images]
        request = cls(state, questions, tuple(images))
        return request._with_assets(raw["assets"]) if raw.get("assets") else request

    def _with_assets(self, raw: Any) -> Self:
        """An asset that only one question names is hidden from the others; one that nothing names, from all."""
        assets = Assets(raw)

        def images(shown: list[str | None]) -> tuple[Any, ...]:
            return (*self.images, *(assets.images[name] for name in shown if name))

        for_all: list[str | None] = [None] * len(self.images)
        state, illustrated = assets.state(self.state, for_all), {}
        for name, question in self.questions.items():
            named = list(for_all)
            written = Question(
                question.type, *assets.numbered([question.instructions, question.criteria], named)
            )
            if written != question:
                illustrated[name] = written, images(named)
        return replace(self, state=state, images=images(for_all), illustrated=illustrated)
