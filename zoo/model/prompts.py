"""From a request to prompts, through the model's layout. No torch is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.model.tokens import Tokens, chat_frame
from zoo.model.words import TOWER_ANSWERS, WordFinder, with_evidence
from zoo.plugins import InputError, Readout, Torso
from zoo.plugins.layout import Layout, OrderedQuestion, Pictures, Prompt, TreeLayout
from zoo.plugins.manager import part, plugin
from zoo.plugins.questions import Question, TooManyOptions
from zoo.plugins.specs import Pooling, PromptSpec

if TYPE_CHECKING:
    from zoo.model.seeing import Sight
    from zoo.registry.bases import Pinned
    from zoo.registry.recipes import Settings

PROMPT_TOKENS = 8192
"""Unless a caller says otherwise, questions past this many tokens go to another prompt."""


def prompt_spec(base: Pinned, torso: Torso, settings: Settings) -> PromptSpec:
    """How a new model on this torso writes its prompts. It reads none of the torso's weights."""
    layout: type[Layout] = part("layout", settings.layout)
    readout: Readout = plugin(base.plugin).call("readout", base=torso.base)
    chosen: Pooling | None = None if settings.readout == "auto" else settings.readout
    if layout.reads_state_alone:
        chosen = chosen or base.pooling or "mean"
    return PromptSpec(
        layout=settings.layout,
        query=chosen or readout.query,
        option=chosen or readout.option,
        causal=torso.causal,
        order_free=torso.packs and readout.order_free is not False and layout.can_be_order_free,
        window=min(torso.window, settings.window or torso.window),
        start_ids=torso.start_ids,
        end_ids=torso.end_ids,
        chat=chat_frame(torso.tokenizer) if layout.uses_chat and torso.causal else None,
        prefix=base.prefix if layout.reads_state_alone else "",
    )


class PromptEncoder:
    """A model's layout, tokenizer and image encoder together.

    `known` has each question that the model was trained on, by its `key`. None, as in training, means all.
    """

    def __init__(
        self,
        spec: PromptSpec,
        tokens: Tokens,
        image_encoder: Sight | None = None,
        known: Mapping[str, Question] | None = None,
    ) -> None:
        self.spec, self.tokens, self.image_encoder, self.known = spec, tokens, image_encoder, known
        self.layout: Layout = part("layout", spec.layout)(spec, tokens)

    def prompts(
        self,
        state: Any,
        questions: Sequence[OrderedQuestion],
        images: Sequence[Any] = (),
        budget: int = PROMPT_TOKENS,
    ) -> list[Prompt]:
        """Prompts whose reads, one after another, are these questions. Nothing is ever cut."""
        shown = list(map(self._shown, questions))
        pictures, encoder = self.pictures(images), self.image_encoder
        prompts = self.layout.prompts(state, shown, pictures, budget)
        if not (images and encoder and encoder.has_text):
            return prompts
        asked = [one.question for one in shown]
        if self.spec.options.get(TOWER_ANSWERS):
            return with_evidence(
                prompts,
                asked,
                lambda texts: np.max([encoder.evidence(texts, one) for one in pictures.features], 0),
            )
        return self._word_finder.marked(prompts, state, asked, isinstance(self.layout, TreeLayout))

    @cached_property
    def _word_finder(self) -> WordFinder:
        assert self.image_encoder, "only words that come with images are matched"
        return WordFinder(self.tokens, self.image_encoder.vectors)

    def pictures(self, images: Sequence[Any]) -> Pictures:
        if not images:
            return Pictures()
        if self.image_encoder is None:
            raise InputError("this is a text-only model, and it cannot take images")
        return Pictures(self.image_encoder.encode(images), self.image_encoder.frame)

    def forget(self) -> None:
        """Drop remembered tokens and image features, so that the next request pays its whole cost."""
        self.tokens.forget()
        if self.image_encoder:
            self.image_encoder.forget()

    def _shown(self, asked: OrderedQuestion) -> OrderedQuestion:
        """The question with its class vectors, or else with options that the tokenizer can tell apart."""
        question = asked.question
        if self.spec.stored and question.key in self.spec.stored:
            return OrderedQuestion(question, asked.order, self.spec.stored[question.key] + question.ranks)
        if asked.classes is None and (twin := self._stored_twin(question)):
            ranks = twin.ranks[[twin.names.index(name) for name in question.names]]
            return OrderedQuestion(question, asked.order, self.spec.stored[twin.key] + ranks)
        if asked.classes is not None or not (alike := self.alike_options(question)):
            return asked
        if self.known is None or question.key in self.known:
            return replace(asked, question=question.kind.numbered(question))
        raise TooManyOptions(
            f"the options {alike[0]!r:.80} and {alike[1]!r:.80} have the same tokens in this model, so it cannot "
            "tell them apart; describe them in words that its base can read"
        )

    def _stored_twin(self, question: Question) -> Question | None:
        """The one stored question that has all of these options. Where only options are read, it is the same."""
        if not (self.known and self.layout.reads_state_alone and question.kind.has_named_classes):
            return None
        twins = [
            stored
            for key, stored in self.known.items()
            if key in self.spec.stored
            and stored.type == question.type
            and {*question.names} <= {*stored.names}
        ]
        return twins[0] if len(twins) == 1 else None

    def alike_options(self, question: Question) -> tuple[str, str] | None:
        """The names of two options whose texts have the same tokens, if there are any."""
        first: dict[tuple[int, ...], str] = {}
        for name, text in zip(question.names, self.layout.option_texts(question), strict=True):
            if (other := first.setdefault(tuple(self.tokens.ids(" " + text)), name)) != name:
                return other, name
        return None
