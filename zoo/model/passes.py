"""Forward passes that grow smaller when a device runs out of memory. No torch is imported until one does."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from zoo.plugins import CheckError
from zoo.plugins.layout import Prompt, batches
from zoo.progress import logger

Result = TypeVar("Result")

NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|Invalid buffer size|_STATUS_ALLOC_FAILED"
)
"""The words of the plain `RuntimeError` that MPS, the CPU's allocator and CUDA's libraries raise."""


class OutOfMemory(CheckError):
    """The device cannot hold the smallest pass that there is."""


class Limited(Protocol):
    """A network, a runtime or a `Budget`."""

    pass_tokens: int


@dataclass
class Budget:
    """The most tokens that a pass takes."""

    pass_tokens: int


def is_out_of_memory(error: RuntimeError) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or bool(NO_MEMORY.search(str(error)))


def unless_out_of_memory(work: Callable[[], Result]) -> Result | None:
    """The result of `work`, or None if memory ran out, in which case what it held is free again."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    from zoo.hardware import free_memory

    free_memory()  # not in the `except` block, where the error's traceback holds the pass's tensors
    return None


def halved(device: str, tokens: int) -> int:
    """The budget that follows a pass of `tokens` which did not fit."""
    budget = max(1, tokens // 2)
    logger.warning(f"{device} ran out of memory; going on with {budget:,} tokens a pass")
    return budget


def in_passes(
    prompts: Sequence[Prompt], run: Callable[[list[Prompt]], Result], device: str, *limited: Limited
) -> Iterator[tuple[list[int], Result]]:
    """The indices of each pass's prompts, and what `run` gives for them.

    A pass that does not fit lowers the `pass_tokens` of all that are `limited`, for later calls too. If no budget
    will do, they get back what they had, so that one long request does not slow all later ones.
    """
    left, budgets = list(range(len(prompts))), [each.pass_tokens for each in limited]
    while left:
        done: set[int] = set()
        for places in batches([prompts[index] for index in left], limited[0].pass_tokens):
            indices = [left[place] for place in places]
            group = [prompts[index] for index in indices]
            if (result := unless_out_of_memory(lambda: run(group))) is None:  # noqa: B023 (it is called at once)
                break
            done.update(indices)
            yield indices, result
        else:
            return
        trees = [len(tree) for prompt in group for tree in prompt.trees]
        if len(trees) == 1 or (len(group) == 1 and limited[0].pass_tokens < 2 * min(trees)):
            for each, budget in zip(limited, budgets, strict=True):
                each.pass_tokens = budget
            raise OutOfMemory(
                f"{device} ran out of memory on a single prompt of {max(trees):,} tokens; "
                "try a shorter text, a narrower `--precision`, or `--device cpu`"
            )
        budget = halved(device, min(limited[0].pass_tokens, sum(trees)))
        for each in limited:
            each.pass_tokens = budget
        left = [index for index in left if index not in done]
