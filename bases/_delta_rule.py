"""The gated delta rule: over padded rows or packed sequences, in plain torch or by flash-linear-attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from zoo.plugins.batch import Ints

CHUNK = {"cpu": 32, "gpu": 64}
FORGOTTEN = -50.0
"""A log decay below this counts as this, which keeps products clear of slow subnormal numbers."""


def inverse(lower: torch.Tensor) -> torch.Tensor:
    """Return the inverses of unit triangular matrices, [..., size, size], given what is below their diagonals.

    It takes products alone, since `solve_triangular` is very slow on MPS. Each round joins pairs of inverted blocks.
    """
    index = torch.arange(size := lower.shape[-1], device=lower.device)
    apart = (index[:, None] ^ index).tril()  # its highest bit is the size of the blocks that an entry joins
    found = torch.eye(size, device=lower.device) - lower * (apart == 1)
    for bit in range(1, (size - 1).bit_length()):
        found = found - found @ (lower * (apart >> bit == 1)) @ found
    return found


def plain_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    counts: Sequence[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the outputs, [rows, tokens, heads, size], and the last states, [rows, heads, key size, size].

    Queries, keys and values are shaped as the outputs. `beta` and `g`, the log of the decay, are [rows, tokens, heads].
    With `counts`, each row is one chunk: the first chunks of `counts[0]` sequences, then the second chunks of the
    first `counts[1]` of those, and so on. The states are then those of the sequences.

    Within a chunk, the corrections that its tokens write depend on each other through one triangular system.
    Inverting that once leaves a few matrix products a chunk.
    """
    rows, length, heads = g.shape
    size = length if counts else min(length, CHUNK["cpu" if g.is_cpu else "gpu"])
    counts = counts or [rows] * -(-length // size)

    def chunked(values: torch.Tensor) -> torch.Tensor:
        """Return the values as [chunks * rows * heads, tokens, size]."""
        values = functional.pad(values.float(), (0, 0, 0, 0, 0, -length % size))
        values = values.view(rows, -1, size, values.shape[2], 1, values.shape[3])
        values = values.expand(-1, -1, -1, -1, heads // values.shape[3], -1)
        return values.permute(1, 0, 3, 4, 2, 5).flatten(0, 3)

    def unit(values: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return values * (scale * (values.norm(dim=-1, keepdim=True).square() + 1e-6).rsqrt())

    with torch.autocast(g.device.type, enabled=False):
        queries, keys = unit(chunked(query), query.shape[-1] ** -0.5), unit(chunked(key))
        rates, since_start = chunked(beta[..., None]), chunked(g[..., None]).cumsum(1)
        between = (since_start - since_start.mT).tril().clamp_min(FORGOTTEN).exp().tril()
        system = keys @ keys.mT * between * rates
        if g.is_cpu:
            scaled = torch.diag_embed(rates[..., 0])
            solver = torch.linalg.solve_triangular(system, scaled, upper=False, unitriangular=True)
        else:
            solver = inverse(system) * rates.mT
        scores, kept = queries @ keys.mT * between, since_start.clamp_min(FORGOTTEN).exp()
        if initial_state is None:
            initial_state = keys.new_zeros(counts[0], heads, key.shape[-1], value.shape[-1])
        state, ended, outputs = initial_state.flatten(0, 1), [], []
        parts = queries, keys, chunked(value), solver, scores, kept, between[:, -1, :, None]
        for chunk_queries, chunk_keys, values, solve, chunk_scores, left, until_end in zip(
            *(part.split([count * heads for count in counts]) for part in parts), strict=True
        ):
            if len(values) < len(state):
                state, rest = state.split([len(values), len(state) - len(values)])
                ended.append(rest)
            written = solve @ torch.addcmul(values, left, chunk_keys @ state, value=-1)
            outputs.append(torch.baddbmm(chunk_queries @ state * left, chunk_scores, written))
            state = torch.baddbmm(state * left[:, -1:], chunk_keys.mT, written * until_end)
    chunks = [output.unflatten(0, (-1, heads)).transpose(1, 2) for output in outputs]
    output = torch.cat(chunks, dim=0 if counts[0] < rows else 1)[:, :length]
    state = torch.cat([state, *reversed(ended)]) if ended else state
    return output.to(query.dtype), state.unflatten(0, (-1, heads))


def rows_of(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Gather rows, with zeros for -1: the convolution takes those as a text's start, and a state ignores them."""
    is_real = (index >= 0).view(-1, *[1] * (values.ndim - 1))
    return values.index_select(0, index.clamp_min(0)).mul_(is_real)


class PackedRule:
    """The rule in plain torch, over sequences that lie end to end. It runs all their n-th chunks together."""

    @staticmethod
    def index(bounds: Ints, is_fixed: bool) -> dict[str, Any]:
        """Return what `run` needs to know. With `is_fixed`, its shapes follow from the tokens and sequences alone."""
        size, lengths = CHUNK["gpu"], np.diff(bounds)
        order = np.argsort(-lengths, kind="stable")
        starts = range(size, bounds[-1] if is_fixed else lengths.max(), size)
        longer = [(bounds[-1] - 1) // start if is_fixed else (lengths > start).sum() for start in starts]
        counts = [len(lengths), *(min(len(lengths), int(count)) for count in longer)]
        owners = np.concatenate([order[:count] for count in counts])[:, None]
        places = np.repeat([0, *starts], counts)[:, None] + np.arange(size)
        tokens = np.where(places < lengths[owners], bounds[owners] + places, -1).ravel()
        slots = np.argsort(tokens)[-bounds[-1] :]
        return {
            "tokens": tokens,
            "slots": slots,
            "order": order,
            "ranks": np.argsort(order),
            "counts": counts,
        }

    @staticmethod
    def run(
        index: dict[str, Any], inputs: Sequence[torch.Tensor], states: torch.Tensor | None, gives_states: bool
    ) -> tuple[torch.Tensor, Any]:
        """Return the outputs, and with `gives_states` each sequence's last state. `states` are their first ones.

        `inputs` are `plain_rule`'s queries, keys, values, `g` and `beta`, with one axis of tokens for its two.
        """
        *vectors, g, beta = (rows_of(x, index["tokens"]).unflatten(0, (-1, CHUNK["gpu"])) for x in inputs)
        states = None if states is None else states.index_select(0, index["order"])
        output, ends = plain_rule(*vectors, g=g, beta=beta, initial_state=states, counts=index["counts"])
        ends = ends.index_select(0, index["ranks"]) if gives_states else None  # type: ignore[assignment]
        return output.flatten(0, 1).index_select(0, index["slots"]), ends


class KernelRule(PackedRule):
    """The rule by flash-linear-attention, with a batch of one: it would tune itself anew for each other size."""

    @staticmethod
    def index(bounds: Ints, is_fixed: bool) -> dict[str, Any]:
        """Left to list the chunks itself, the kernel would wait for the device to tell it how many there are."""
        if len(bounds) == 2:
            return {}
        if is_fixed:
            return {"cu_seqlens": bounds, "use_graph": True}
        counts = -(-np.diff(bounds) // CHUNK["gpu"])
        owners = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        return {"cu_seqlens": bounds, "chunk_indices": np.stack([owners, places], axis=1)}

    @staticmethod
    def run(
        index: dict[str, Any], inputs: Sequence[torch.Tensor], states: torch.Tensor | None, gives_states: bool
    ) -> tuple[torch.Tensor, Any]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, ends = chunk_gated_delta_rule(
            *(x[None] for x in inputs),
            initial_state=states,
            output_final_state=gives_states,
            use_qk_l2norm_in_kernel=True,
            chunk_size=CHUNK["gpu"],
            **index,
        )
        return output[0], ends
