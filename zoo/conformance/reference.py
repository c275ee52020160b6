"""The publisher's whole model, loaded by transformers with no plugin's help."""

from dataclasses import dataclass

import torch
import transformers

from zoo.conformance.subject import Skip
from zoo.plugins import Base
from zoo.plugins.batch import Ints

LOGIT_ROWS = 4


@dataclass(frozen=True)
class Reference:
    name: str
    states: torch.Tensor
    logits: torch.Tensor | None
    """Of the last tokens, if it is a language model that generates from its states alone."""


@torch.no_grad()
def run_reference(base: Base, ids: Ints) -> Reference:
    name = (base.config.get("architectures") or ["AutoModel"])[0]
    if base.config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Skip("transformers has no such model to compare with")
    model = getattr(transformers, name, transformers.AutoModel).from_pretrained(
        base.weights[0].parent, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    row, logits = torch.from_numpy(ids)[None], None
    if getattr(model.config, "is_encoder_decoder", False):
        return Reference(name, model.get_encoder()(input_ids=row).last_hidden_state[0], None)
    if model.can_generate():
        logits = model(input_ids=row, use_cache=False).logits[0, -LOGIT_ROWS:]
    stack = getattr(model.base_model, "language_model", model).base_model
    stack = getattr(stack, "model", stack)
    options = {"use_cache": False} if logits is not None else {}
    return Reference(name, stack(input_ids=row, **options).last_hidden_state[0], logits)
