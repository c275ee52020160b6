"""The three types of question."""

from typing import Literal, get_args

Kind = Literal["noul", "choice", "score"]
KINDS: tuple[Kind, ...] = get_args(Kind)
