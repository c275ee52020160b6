"""A model as an engine of the Decision Index kit: `--engine zoo.serving.engine:Engine --option model=NAME`."""

from typing import Any

from zoo.chunking import chunks
from zoo.data.requests import MAX_QUESTIONS
from zoo.inference.compiling import installed
from zoo.packages.loading import find_model
from zoo.plugins import WindowError
from zoo.plugins.errors import distribution
from zoo.plugins.questions import TooManyOptions

WARMUP = {"warmup": {"type": "choice", "instructions": "Pick one.", "criteria": {"a": None, "b": None}}}


def _refusal(error: Exception) -> Exception:
    """The error as the kit's `Unsupported`, the only final refusal that it knows; without the kit, as it is."""
    try:
        from decision_index.engines import Unsupported
    except ImportError:
        return error
    return Unsupported(str(error))


class Engine:
    """A loaded model, in the kit's interface.

    Nothing is cut, no option is dropped, and every benchmark gets the same prompt.
    """

    latency = "One request in this process: checks, tokenising, the forward pass and the answers."

    def __init__(
        self, model: str, device: str | None = None, precision: str = "auto", runtime: str = "auto"
    ) -> None:
        found = find_model(str(model))
        self._decider = found.decider(device, precision, runtime)
        self._device, spec = self._decider.device, self._decider.spec
        self.name = found.name
        self.provenance = {
            "model": found.reference,
            "sha256": found.digest,
            "window": spec.prompt.window,
            "base": spec.base.source,
            "base_revision": spec.base.revision,
            "layers": spec.layers,
        }

    def __call__(self, state: Any, questions: dict[str, Any]) -> tuple[dict[str, Any], None]:
        state = "" if state is None else state
        parts = [dict(part) for part in chunks(questions.items(), MAX_QUESTIONS)] or [{}]
        try:
            first, *later = self._decider.decide_many([{"state": state, "questions": part} for part in parts])
        except (WindowError, TooManyOptions) as error:
            raise _refusal(error) from None
        for reply in later:
            first.answers |= reply.answers
            first.usage.input_tokens += reply.usage.input_tokens
            first.usage.output_tokens += reply.usage.output_tokens
        return first.model_dump(), None

    def warmup(self) -> None:
        for _ in range(2):
            self(state="", questions=WARMUP)

    def runtime(self) -> dict[str, Any]:
        versions = {name: installed(name) for name in (distribution(), "torch", "transformers")}
        return {
            "runtime": self._decider.runtime_name,
            "device": self._device.name,
            "dtype": self._device.dtype,
            **versions,
        }

    def synchronize(self) -> None:
        if self._device.is_gpu:
            from zoo.hardware import synchronize

            synchronize(self._device)

    def close(self) -> None:
        vars(self).pop("_decider", None)
