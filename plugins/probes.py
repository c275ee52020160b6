"""Small forward passes that find out what a model does, so that nothing is assumed of an unknown one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from zoo.plugins import attention, encoding
from zoo.plugins.batch import Batch, Tree
from zoo.plugins.errors import InputError
from zoo.plugins.torso import Torso, states_in

TOLERANCE = 1e-3
HALVES = (torch.bfloat16, torch.float16)
HALF_TOLERANCE = 0.05


def use_tree_attention(model: Any) -> None:
    model.config._attn_implementation = attention.NAME


def _ids(torso: Torso, count: int) -> np.ndarray:
    vocabulary = len(torso.model.get_input_embeddings().weight)
    return np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, count)


def _close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool((first - second).norm() <= TOLERANCE * second.norm())


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Compute in fp32, widening one module's weights at a time: 16-bit rounding is as large as a subtle leak."""
    narrow: dict[torch.nn.Module, list[tuple[torch.nn.Parameter, torch.Tensor]]] = {}

    def widen(module: torch.nn.Module, _inputs: Any) -> None:
        # A layer may read a child's weights without calling it, so the innermost modules go with their parent.
        parts = [module, *(child for child in module.children() if next(child.children(), None) is None)]
        parameters = (parameter for part in parts for parameter in part.parameters(recurse=False))
        narrow[module] = [(p, p.data) for p in parameters if p.dtype in HALVES]
        for parameter, values in narrow[module]:
            parameter.data = values.float()

    def restore(module: torch.nn.Module, _inputs: Any, _output: Any) -> None:
        for parameter, values in narrow.pop(module):
            parameter.data = values

    with ExitStack() as hooks:
        for module in model.modules() if model.dtype in HALVES else ():
            hooks.callback(module.register_forward_pre_hook(widen).remove)
            hooks.callback(module.register_forward_hook(restore, always_call=True).remove)
        yield


@torch.no_grad()
def holds_its_values(torso: Torso) -> bool:
    """Whether its states stay near those of fp32. A base that was pretrained in bf16 may overflow fp16."""
    ids = [*torso.start_ids, *_ids(torso, min(48, torso.window // 2))]
    batch, positions = Batch([Tree.plain(ids)]), np.arange(len(ids))
    with in_fp32(torso.model):
        exact = torso.encode(batch, positions).float()
    return bool((torso.encode(batch, positions) - exact).norm() <= HALF_TOLERANCE * exact.norm())


@torch.no_grad()
def is_causal(torso: Torso) -> bool:
    """Change the end of a sequence, and see whether its start moves."""
    ids = _ids(torso, 8)
    rows = torso.tensor(np.stack([ids[:5], np.concatenate([ids[:2], ids[5:]])]))
    last_layer, ran = torso.layers[-1], []
    try:
        with last_layer.register_forward_hook(lambda *_: ran.append(True)):
            states = torso.model(input_ids=rows, use_cache=False).last_hidden_state
    except Exception as error:
        raise InputError(
            f"{torso.base.source} does not run on token ids alone ({type(error).__name__}: {error}); "
            "it needs a plugin with a `zoo_load` hook"
        ) from error
    if not ran:
        raise InputError(
            f"{torso.base.source}: text never enters {torso.layers_path}; set `layers_path` in a `zoo_load` hook"
        )
    return _close(states[0, :2], states[1, :2])


@torch.no_grad()
def packs_exactly(torso: Torso) -> bool:
    """Compare two packed rows with the model's own attention, run on each row alone.

    The second row is stored in a shuffled or branched order, which exposes a model that takes
    positions from the order of the tokens and not from `position_ids`.
    """
    config, ids = torso.model.config, _ids(torso, 12)
    first, zeros = Tree.plain(ids[:4].tolist()), np.zeros(8, np.int64)
    if torso.causal:
        second = Tree(ids[4:], np.array([0, 1, 2, 3, 4, 2, 3, 4]), np.repeat([0, 1, 2], [2, 3, 3]), zeros)
        path = np.array([4, 5, 9, 10, 11])
    else:
        second = Tree(ids[4:], np.array([3, 0, 6, 1, 7, 2, 5, 4]), zeros + 1, zeros)
        path = 4 + np.argsort(second.positions)
    expected = torso.run(input_ids=torso.tensor(ids[path][None]))[0]

    batch, usual_attention = Batch([first, second]), config._attn_implementation
    plan = attention.Plan(batch, torso.causal, torso.device)
    use_tree_attention(torso.model)
    try:
        states = torso.run(
            input_ids=torso.tensor(batch.ids[None]),
            position_ids=torso.tensor(batch.positions[None] + torso.first_position),
            plan=plan,
        )[0]
    except Exception:  # whatever the model objects to, padded rows still work
        return False
    finally:
        config._attn_implementation = usual_attention
    if not torso.causal and any(plan.blocks):  # encoders differ in what the size of a window means
        return False
    return _all_masks_known(config, set(plan.blocks)) and _close(states[torso.tensor(path)], expected)


@torch.no_grad()
def pads_exactly(torso: Torso) -> bool:
    """Return whether masked padding leaves a row as it is. A convolution over the tokens lets padding in."""
    ids = torso.tensor(_ids(torso, 12)[None])
    mask = (torch.arange(12, device=torso.device) < 7).long()[None]
    return _close(torso.run(input_ids=ids, attention_mask=mask)[:, :7], torso.run(input_ids=ids[:, :7]))


@torch.no_grad()
def tail(torso: Torso) -> list[str]:
    """Watch which modules run after the last layer, and confirm that they alone make the states."""
    called: list[str] = []
    outputs: list[torch.Tensor] = []

    def restart(_module: Any, _inputs: Any, output: Any) -> None:
        called.clear()
        outputs.append(states_in(output))

    # Adapters' dropout draws numbers, and a resumed run must draw the same ones.
    with ExitStack() as hooks, torch.random.fork_rng([torso.device] if torso.device.type == "cuda" else []):
        hooks.enter_context(torso.layers[-1].register_forward_hook(restart))
        for name, module in torso.model.named_modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(lambda *_, name=name: called.append(name)))
        states = torso.encode(Batch([Tree.plain(_ids(torso, 5).tolist())]), np.arange(5))
    # A model that pads a row further itself would give its layers' outputs at other places than its states.
    lengths = outputs[-1].shape[1:2] if outputs and torso.packs else (5, encoding.padded_length(torso, 5)[0])
    if outputs and outputs[-1].shape[:-1] in [(1, length) for length in lengths]:
        again = torch.nn.Sequential(*map(torso.model.get_submodule, called))
        with suppress(RuntimeError, TypeError):  # they may not form a chain
            if _close(again(outputs[-1])[0, :5], states):
                return called
    raise InputError(
        f"{torso.base.source}: its states are not its last layer's output through a norm, so depth sweeps "
        "and `final_norm = false` need `run` and `tail` from a `zoo_load` hook"
    )


def _all_masks_known(config: Any, windows: set[int | None]) -> bool:
    """Return whether the layers passed on every window of the config, which a short probe cannot see."""
    kinds = set(getattr(config, "layer_types", None) or [])
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in kinds if kinds else bool(window)
    only_attention = kinds <= {"full_attention", "sliding_attention"}
    return bool(windows) and only_attention and (not slides or window in windows)
