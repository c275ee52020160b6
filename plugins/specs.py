"""The parts of a package's `zoo.json` that layouts and heads read."""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, PositiveInt

Kind = Literal["noul", "choice", "score"]
"""The name of a type of question."""
KINDS: tuple[Kind, ...] = get_args(Kind)
Pooling = Literal["first", "last", "mean"]


class Frozen(BaseModel):
    """An immutable record that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class PromptSpec(Frozen):
    """How a model writes its prompts, and where it reads them."""

    layout: str
    query: Pooling
    option: Pooling
    causal: bool
    order_free: bool
    window: int
    start_ids: list[int]
    end_ids: list[int]
    chat: tuple[str, str] | None = None
    """What the chat template writes before and after a user's message."""
    prefix: str = ""
    """What the base expects before a text that it reads alone."""
    stored: dict[str, int] = {}
    """For each question whose options the head has vectors for, by its `key`: the index of the first."""
    options: dict[str, Any] = {}
    """Whatever else the layout's plugin needs."""


class HeadSpec(Frozen):
    """The kind and the size of a model's head."""

    kind: str
    width: int
    """Of the torso's states."""
    dim: int
    """The recipe's `head_dim`: the width of a pointer's keys, or the number of slots."""
    hidden: PositiveInt | None = None
    """The width of a hidden layer, if the head has one."""
    classes: int = 0
    """How many options it has vectors for."""
    options: dict[str, Any] = {}
    """Whatever else the head's plugin needs in order to build it."""
