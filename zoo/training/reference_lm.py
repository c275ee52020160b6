"""The anchor: a frozen language model's own answers to a student's prompts, read from its next-token logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from zoo.chunking import chunks
from zoo.files import digest_of
from zoo.hardware import free_memory, token_budget
from zoo.model.answers import softmax
from zoo.model.images import ImageEncoder
from zoo.model.passes import Budget, in_passes
from zoo.model.prompts import PromptEncoder
from zoo.model.tokens import Tokens
from zoo.model.torsos import load_checked
from zoo.plugins import CheckError, Device, Torso, WindowError
from zoo.plugins.batch import Tree
from zoo.plugins.layout import OrderedQuestion, Prompt, ReadoutSpans, Span, spelt_descriptions
from zoo.plugins.network import Network
from zoo.plugins.questions import Floats, as_text
from zoo.plugins.specs import PromptSpec
from zoo.progress import logger, progress
from zoo.registry.bases import Pinned
from zoo.store import Artifact, RowCache
from zoo.training.sampler import Sample

DIGITS = "123456789"


@dataclass(frozen=True)
class Query:
    """A prompt to answer. `key` names it, and `order` gives the option that each digit stands for."""

    key: str
    order: Sequence[int]
    tree: Callable[[], Tree]


class ReferenceLM:
    """A whole base with no adapter. It is in memory only while it gives the answers that are not stored yet."""

    def __init__(self, base: Pinned, device: Device, image_encoder: ImageEncoder | None = None) -> None:
        self.base, self.device, self.image_encoder = base, device, image_encoder

    @cached_property
    def torso(self) -> Torso:
        return load_checked(self.base, None, self.device)[0]

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.torso.tokenizer.backend_tokenizer.to_str())

    @cached_property
    def _numbered(self) -> PromptEncoder:
        spec = PromptSpec(
            layout="strands",
            query="last",
            option="last",
            causal=True,
            order_free=False,
            window=self.torso.window,
            start_ids=self.torso.start_ids,
            end_ids=[],
        )
        return PromptEncoder(spec, self.tokens, self.image_encoder)

    def anchors(self, samples: Sequence[Sample]) -> list[Floats | None]:
        """The answer to each numbered prompt, with the options in the order that the student sees."""
        eyes = self.image_encoder.identity if self.image_encoder else None

        def query(sample: Sample) -> Query:
            row, question = sample.row, sample.asked.question
            order, texts = sample.asked.order or range(len(question.names)), spelt_descriptions(question)
            shown = [
                question.type,
                as_text(question.instructions, 2),
                [[question.names[i], texts[i]] for i in order],
            ]
            key = digest_of([as_text(row.state, 2), shown, row.image_digests, eyes if row.images else None])
            return Query(
                key,
                order,
                lambda: self._numbered.prompts(row.state, [OrderedQuestion(question, order)], row.images)[
                    0
                ].trees[0],
            )

        return self._answers([query(sample) for sample in samples])

    def _answers(self, queries: list[Query]) -> list[Floats | None]:
        with RowCache(Artifact.of("anchor", base=self.base.identity, dtype=self.device.dtype)) as cache:
            usable = {query.key: query for query in queries if len(query.order) <= len(DIGITS)}
            if missing := [query for key, query in usable.items() if key not in cache]:
                self._compute(cache, missing)
                del self.torso
                free_memory()
            answers: list[Floats | None] = []
            for query in queries:
                is_stored = query.key in cache
                logits = np.frombuffer(cache[query.key] if is_stored else b"", np.float32)
                shown = logits[: len(query.order)]
                answers.append(softmax(shown)[np.argsort(query.order)] if len(shown) else None)
        return answers

    @torch.no_grad()
    def _compute(self, cache: RowCache, queries: list[Query]) -> None:
        torso = self.torso
        if not torso.causal:
            logger.info(
                f"{self.base.name} is an encoder, with no answers of its own: it trains without the anchor"
            )
            return
        network, budget = Network(torso, image_encoder=self.image_encoder), Budget(token_budget(self.device))
        digit_ids = [self.tokens.ids(digit)[-1] for digit in DIGITS]

        def read(prompts: list[Prompt]) -> Floats:
            return torso.lm_logits(network.states(prompts)[0], digit_ids).cpu().numpy()

        with progress(f"{self.base.name}: anchor answers", len(queries)) as advance:
            for chunk in chunks(queries):
                keys, prompts = [], []
                for query in chunk:
                    try:
                        tree = query.tree()
                    except WindowError:
                        cache.update([(query.key, b"")])
                        advance()
                        continue
                    keys.append(query.key)
                    prompts.append(Prompt([tree], [ReadoutSpans([Span(len(tree) - 1, len(tree))])]))
                for group, logits in in_passes(prompts, read, self.device.name, budget):
                    if not np.isfinite(logits).all():
                        raise CheckError(
                            f"{self.base.name} gave NaN or infinity in {self.device.dtype}; try `--precision fp32`"
                        )
                    cache.update(
                        (keys[index], row.tobytes()) for index, row in zip(group, logits, strict=True)
                    )
                    advance(len(group))
