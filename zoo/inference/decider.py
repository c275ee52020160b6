"""A loaded model, ready to answer. Only its runtime imports torch."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from zoo.chunking import chunks
from zoo.data.content import parse_json
from zoo.data.requests import Request
from zoo.inference import tables
from zoo.inference.compiling import Compiler
from zoo.inference.runtimes import TORCH, choose, for_export, start_compiled, weight_count
from zoo.inference.upgrading import CAN_START_PYTHON, Upgrade
from zoo.model.answers import Reply, Usage, softmax
from zoo.model.passes import in_passes
from zoo.model.precision import of_floats, permitted
from zoo.model.prompts import PromptEncoder
from zoo.model.samples import Samples
from zoo.model.stored import StoredModel
from zoo.model.tokens import Tokens
from zoo.plugins import CheckError, Device, Torso
from zoo.plugins.errors import error_context
from zoo.plugins.graph import GraphRuntime
from zoo.plugins.layout import OrderedQuestion, Prompt
from zoo.plugins.manager import part, plugin
from zoo.plugins.questions import DECIMALS, Answer, Floats, Question, TooManyOptions
from zoo.plugins.runtime import Runtime
from zoo.progress import warn_once

if TYPE_CHECKING:
    from zoo.data.tables.frames import Data
    from zoo.model.cache import TorsoCache
    from zoo.model.weights import Weights

Prepared = tuple[Request, list[Prompt]]
ROW_CHARACTERS = 100
SMALL_BASE_SHARE = 0.05
"""Of the device's memory."""


class Decider:
    """A loaded model, as `zoo.load` returns it.

    Threads may share one, and it can be pickled. No answer depends on what else is asked with it.
    """

    def __init__(
        self,
        weights: Weights | StoredModel,
        device: Device,
        name: str = "unnamed",
        cache: TorsoCache | None = None,
        runtime: str = "auto",
        cuts: Sequence[Weights] = (),
        digest: str | None = None,
    ) -> None:
        self.name, self.spec, self.device = name, weights.spec, permitted(weights.spec, device, name)
        self.digest = digest
        """The digest of its package, which every reply carries. None if it was not loaded from one."""
        self._weights, self._asked_for, self._lock = weights, (device, runtime), threading.Lock()
        self.questions = {key: Question.parse(raw) for key, raw in self.spec.questions.items()}
        """The questions that it answers when a request has none."""
        self._labels = self._own_labels()
        known = {question.key: question for question in self.questions.values()}
        self.prompt_encoder = PromptEncoder(
            self.spec.prompt, (cache.tokens if cache else Tokens)(weights.tokenizer_json), known=known
        )
        samples = partial(Samples, self.prompt_encoder, list(self.questions.values()))
        self._compiler = Compiler(weights, name, digest, samples)
        self._upgrade: Upgrade | None = None
        cache = cache if cache and not self._compiler.is_export and self._gains_by_sharing() else None
        self.runtime_name: str = runtime
        """The runtime that it answers with now. Under `auto`, that can become a quicker one between two calls."""
        if runtime == "auto":
            self._choose_runtime(may_compile=cache is None)
        if self._compiler.is_export or part("runtime", self.runtime_name).runs_exports:
            self.runtime = start_compiled(self._compiler, self.runtime_name, self.device, device.is_automatic)
            self.device = self.runtime.device
        else:
            self.runtime = self._start_torch_module(cache, cuts)
        network = self.runtime.network
        self.image_encoder: Any = network and network.image_encoder
        if self.spec.vision and isinstance(self.runtime, GraphRuntime):
            self.image_encoder = self.runtime.image_encoder = self._compiler.graft(self._compiler.export)
            if not self.image_encoder:
                warn_once(f"{name} takes text only as an ONNX graph, which cannot hold its base's own tower")
        self.prompt_encoder.image_encoder = self.image_encoder
        self._most_options = network.heads[0].most_options if network else self.runtime.most_options

    def _choose_runtime(self, may_compile: bool) -> None:
        compiler, device = self._compiler, self.device
        self.runtime_name = for_export(device) if compiler.is_export else TORCH
        if compiler.stored and may_compile and not compiler.is_export:
            self.runtime_name, wanted = choose(*compiler.stored, device)
            self._upgrade = Upgrade(compiler, wanted, device) if wanted and CAN_START_PYTHON else None

    def _start_torch_module(self, cache: TorsoCache | None, cuts: Sequence[Weights]) -> Runtime:
        load = partial(self._weights.network, of_floats(self.device), cache, cuts)
        model = replace(self._compiler.runnable(self.device), network=load, shares_weights=cache is not None)
        runtime: Runtime = part("runtime", self.runtime_name)(model, self.device)
        if self.device.dtype == "int8" and runtime.network:
            from zoo.hardware import free_memory

            free_memory()  # of the weights that were replaced
        if runtime.network and self.device.is_gpu:
            base = runtime.network.torso.base
            warn_once(plugin(self.spec.base.plugin).call("training", base=base, device=self.device).notice)
        return runtime

    def begin_job(self, characters: int = 0) -> None:
        """Call this between jobs, with the size of the next if it is known. Here alone may `auto` change runtime."""
        if (upgrade := self._upgrade) and upgrade.advance(weight_count(self.spec) * characters / 2):
            with self._lock:
                if upgrade.ready:
                    self.runtime, self.runtime_name = upgrade.ready, upgrade.runtime
                self._upgrade = None

    @classmethod
    def of_cuts(cls, cuts: Sequence[Weights], device: Device) -> Decider:
        """One model for all the cuts of a sweep, shallowest first. Its logits have a last axis for the cut."""
        return cls(cuts[-1], device, cuts=cuts)

    @property
    def torso(self) -> Torso | None:
        """The loaded torso, if the runtime keeps it in torch."""
        return self.runtime.network.torso if self.runtime.network else None

    def _gains_by_sharing(self) -> bool:
        """An adapter that is not merged rounds differently in 16 bits, which only a large base's memory is worth."""
        if not self.device.is_half:
            return self.device.dtype == "fp32"
        return self.spec.base.files().stored_bytes > SMALL_BASE_SHARE * self.device.memory

    def _own_labels(self) -> dict[str, dict[str, Any]]:
        """A table's own label for each option's name, by the key of the question."""
        table = self.spec.table
        return {
            question.key: dict(zip(question.names, values, strict=True))
            for name, question in self.questions.items()
            if table and (values := table.values(name))
        }

    def __repr__(self) -> str:
        return f"<Decider {self.name} on {self.spec.base.name}, {self.device.name}, {self.device.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        device, runtime = self._asked_for
        model = self._weights  # its tensors travel, since the package's folder may not
        model = model.weights if isinstance(model, StoredModel) and not model.is_export else model
        return Decider, (model, device, self.name, None, runtime, (), self.digest)

    def decide(self, state: Any, questions: Mapping[str, Any] | None = None, images: Any = None) -> Reply:
        """Answer questions about one state.

        Args:
            state: Text, a dict or a list. A model of a table takes its text, or a dict of its text columns.
            questions: Questions by name. By default, those that the model was trained on.
            images: Paths, bytes or Pillow images, for a model that can see.
        """
        self.begin_job()
        return self.reply([self.prepare({"state": state, "questions": questions, "images": images})])[0]

    @overload
    def decide_many(self, requests: Mapping[str, Any] | str) -> Reply: ...
    @overload
    def decide_many(self, requests: Iterable[Any]) -> list[Reply]: ...
    def decide_many(self, requests: Any) -> Reply | list[Reply]:
        """Answer many requests in batches, and give the replies in order.

        Args:
            requests: Dicts with `state` and optionally `questions` and `images`, or their JSON text. A bad one
                raises an error that gives its index. One that is not in a list gets one reply, not in a list.
        """
        self.begin_job(_characters(requests) if isinstance(requests, list) else 0)
        if isinstance(requests, Mapping | str):
            return self.reply([self.prepare(requests)])[0]
        replies: list[Reply] = []
        for chunk in chunks(enumerate(requests)):
            prepared = []
            for index, request in chunk:
                with error_context(f"request {index}"):
                    prepared.append(self.prepare(request))
            replies += self.reply(prepared)
        return replies

    def decide_table(
        self,
        data: Data,
        *,
        text: tables.ColumnNames | None = None,
        image: tables.ColumnNames | None = None,
        questions: Mapping[str, Any] | str | PathLike[str] | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        out: str | PathLike[str] | None = None,
    ) -> Any:
        """Score every row of a table, and return it with the columns that `zoo decide` adds.

        A DataFrame, an Arrow table or a Dataset comes back as a new one of its type, with its index. A Series comes
        back as a DataFrame. A list of dicts or of texts, or a path, gives a list of dicts. A row that cannot be scored
        has the cause in its `error` cell.

        Args:
            data: A path, data in memory, or a list of texts.
            text, image: The columns to read, if they are not the model's own.
            questions: A questions file, or named questions as `decide` takes them.
            sheet, encoding: The sheet of a workbook, and the encoding of a text file.
            out: A file to write as well. From a path to `out`, rows are streamed, and the path of `out` is returned.
        """
        self.begin_job(_characters(data))
        return tables.decide_table(
            self, data, text=text, image=image, questions=questions, sheet=sheet, encoding=encoding, out=out
        )

    def prepare(self, raw: Any) -> Prepared:
        """Check and tokenise one request. Every refusal happens here."""
        raw = parse_json(raw) if isinstance(raw, str) else raw
        if self.spec.table and isinstance(raw, Mapping) and not raw.get("assets"):
            raw = {**raw, "state": self.spec.table.canonical_state(raw.get("state"))}
        request = Request.parse(raw, self.questions)
        most = max(len(question.names) for question in request.questions.values())
        if self._most_options and most > self._most_options:
            raise TooManyOptions(
                f"{most} options; this model's {self.spec.head.kind} head takes at most {self._most_options} "
                "options per choice"
            )
        prompts = []
        for images, group in groupby(map(request.shown, request.questions), key=lambda shown: shown[1]):
            asked = [OrderedQuestion(question) for question, _ in group]
            prompts += self.prompt_encoder.prompts(request.state, asked, images, self.runtime.pass_tokens)
        return request, prompts

    def reply(self, prepared: Sequence[Prepared]) -> list[Reply]:
        """The replies to prepared requests."""
        return self.answer_each(
            prepared, self.logits([prompt for _, prompts in prepared for prompt in prompts])
        )

    def answer_each(self, prepared: Sequence[Prepared], logits: Iterable[Floats]) -> list[Reply]:
        """The replies to prepared requests, from the logits of all their prompts in order."""
        rest = iter(logits)
        return [self.answer(item, list(islice(rest, len(item[0].questions)))) for item in prepared]

    def answer(self, prepared: Prepared, logits: Sequence[Floats]) -> Reply:
        """The reply to one request, from the logits of its prompts."""
        request, prompts = prepared
        answers = {
            name: self._answer(name, question, values, bool(request.shown(name)[1]))
            for (name, question), values in zip(request.questions.items(), logits, strict=True)
        }
        if self.spec.table:
            self.spec.table.keep_one_tag(answers)
        usage = Usage(input_tokens=sum(map(len, prompts)), output_tokens=len(answers))
        return Reply(model=self.name, answers=answers, usage=usage, digest=self.digest)

    def _answer(self, name: str, question: Question, logits: Floats, has_images: bool) -> Answer:
        probs = softmax(logits, self.spec.temperature(question.type, has_images, self.device.dtype))
        answer, top = question.kind.answer(question, probs, self.spec.ordinal_smoothing), int(probs.argmax())
        labels = self._labels.get(question.key) if self._labels else None
        answer.value = labels[question.names[top]] if labels else question.kind.value(question, top)
        # Thresholds that were shown on text alone say nothing about answers to images.
        is_untested = has_images and not self.spec.image_temperatures
        answer.needs_review = is_untested or self.spec.needs_review(
            name, question, round(float(probs[top]), DECIMALS)
        )
        return answer

    def logits(self, prompts: Sequence[Prompt], advance: Callable[[int], None] | None = None) -> list[Floats]:
        """The logits [options] of each question of each prompt, before any temperature."""
        found: list[list[Floats]] = [[] for _ in prompts]
        limited = filter(None, [self.runtime, self.runtime.network])
        for indices, padded in in_passes(prompts, self._pass, self.device.name, *limited):
            if not np.isfinite(padded).all():
                raise CheckError(
                    f"{self.name} gave NaN or infinity in {self.device.dtype} on {self.device.name}"
                )
            rows = iter(padded)
            for index in indices:
                found[index] = [next(rows)[: read.count] for read in prompts[index].reads]
            if advance:
                advance(len(indices))
        return [logits for of_prompt in found for logits in of_prompt]

    def _pass(self, prompts: Sequence[Prompt]) -> Floats:
        with self._lock:
            started = time.perf_counter()
            padded = self.runtime.logits(prompts)
            if self._upgrade:
                self._upgrade.busy_seconds += time.perf_counter() - started
        return padded

    @contextmanager
    def storing(self, images: Iterable[Path]) -> Iterator[None]:
        """While labelled rows are scored, store these images' features, and a frozen torso's states."""
        network, spec, paths = self.runtime.network, self.spec, list(images)
        with ExitStack() as stack:
            if self.image_encoder and paths:
                stack.enter_context(self.image_encoder.storing(paths))
            if network and part("method", spec.method).is_frozen:
                from zoo.model.states import storing_states

                inputs = {"final_norm": spec.final_norm, "dtype": self.device.dtype}
                stack.enter_context(storing_states(network, spec.base, **inputs))
            yield


def _characters(data: Any) -> int:
    """About how much text a file or some rows hold, or 0 if that cannot be told without reading them."""
    if isinstance(data, str | PathLike):
        return os.path.getsize(data) if os.path.isfile(data) else 0  # noqa: PTH113, PTH202 (it may be no path)
    return ROW_CHARACTERS * len(data) if isinstance(data, Sized) else 0
