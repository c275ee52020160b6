"""Next-token logits, by the model's own code: families scale, shift and cap them in ways of their own."""

import copy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.utils import ModelOutput

from zoo.plugins.checkpoint import Base, quiet_transformers
from zoo.plugins.errors import InputError

HEAD_NAMES = ("lm_head.", "embed_out.")


class _States(ModelOutput):
    """A stack's output with nothing in it but the states."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return None


def _given_states(*_arguments: Any, inputs_embeds: torch.Tensor, **_options: Any) -> _States:
    states = _States.__new__(_States)
    states["last_hidden_state"] = inputs_embeds
    return states


class LanguageHead:
    """The causal model's class, built with no weights and with its stack passing states through."""

    def __init__(self, model: Any, base: Base) -> None:
        self.refusal = (
            f"{base.source} has no plain output head in a safetensors file; "
            "its own answers need `lm_logits` from a `zoo_load` hook"
        )
        stored = base.tensor_names() if base.weights[0].suffix == ".safetensors" else {}
        names = {name.partition(head)[2]: name for name in stored for head in HEAD_NAMES if head in name}
        is_tied = getattr(model.config, "tie_word_embeddings", False) or (
            "weight" not in names and base.config.get("tie_word_embeddings")
        )
        if names.keys() - {"weight", "bias"} or not (is_tied or "weight" in names):
            raise InputError(self.refusal)
        self.tensors = {"weight": model.get_input_embeddings().weight} if is_tied else {}
        self.tensors |= {
            part: base.tensor(names[part]).to(model.device) for part in names.keys() - self.tensors
        }
        self.shell = None
        if (
            type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        ):  # the text model of a multimodal one may have none
            config = copy.deepcopy(model.config)
            config._attn_implementation = "eager"
            with quiet_transformers(), torch.device("meta"):
                self.shell = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config).eval()
            for name, module in self.shell.named_modules():
                if name and isinstance(module, PreTrainedModel):
                    module.forward = _given_states
                if module is self.shell.get_output_embeddings():
                    self.path = name

    def __call__(self, states: torch.Tensor, rows: slice | list[int]) -> torch.Tensor:
        tensors = {part: values[rows].float() for part, values in self.tensors.items()}
        if self.shell is None:
            return torch.nn.functional.linear(states, **tensors)
        try:
            named = {f"{self.path}.{part}": values for part, values in tensors.items()}
            given = {"inputs_embeds": states.reshape(1, -1, states.shape[-1])}
            output = torch.func.functional_call(self.shell, named, kwargs=given, tie_weights=False)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(self.refusal) from error
        if output.logits.is_meta:
            raise InputError(self.refusal)
        return output.logits.reshape(*states.shape[:-1], -1)
