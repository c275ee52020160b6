"""The torso: a text model that returns hidden states. Subclass it to state what differs in a family."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from zoo.plugins.checkpoint import Base
from zoo.plugins.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import torch

    from zoo.plugins.attention import Plan
    from zoo.plugins.batch import Batch, Ints
    from zoo.plugins.encoding import PassSizes
    from zoo.plugins.language import LanguageHead

MAX_WINDOW = 131072
WINDOW_KEYS = ("max_position_embeddings", "max_seq_len")


def states_in(output: Any) -> torch.Tensor:
    """Return the states in a layer's output, where they stand alone or first among other things."""
    return output[0] if isinstance(output, tuple | list) else output


class Torso:
    """A torso wraps a transformers model that has no output head. `prepare` must run once before `encode`."""

    causal: bool
    """Whether a token sees only earlier ones. Measured by `prepare` unless a subclass sets it."""
    packs: bool
    """Whether rows can share one sequence, and options be hidden from each other. Also measured."""
    is_recurrent: bool = False
    """Whether it packs by more than an attention mask, so that its work follows the shape of the trees."""
    pads: bool = True
    """Whether padding behind a row leaves it as it is. If `prepare` finds not, each row runs alone."""
    stand_ins: tuple[str, ...] = ()
    """The names of parameters that only stand in for weights kept elsewhere, so that no method trains them."""
    position_bias: Any = None
    """In a family that has one, a method that gives the `bias` of a `Plan`."""
    traced_recurrence: Any = None
    """For the export of a recurrent torso: a plan's `recurrence`, with the graph's inputs as its first argument."""

    def __init__(self, model: Any, base: Base) -> None:
        self.model, self.base = model, base
        self.taps: Sequence[int] = ()

    def prepare(self, device: str) -> None:
        """Move the model to the device, and measure whichever of `causal` and `packs` a subclass leaves unset."""
        from zoo.plugins import fixed, probes

        fixed.replace_gelus(self.model.to(device))
        with probes.in_fp32(self.model):
            if not hasattr(self, "causal"):
                self.causal = probes.is_causal(self)
            if not hasattr(self, "packs"):
                self.packs = probes.packs_exactly(self)
                self.pads = self.causal or self.packs or probes.pads_exactly(self)
        if self.packs:
            probes.use_tree_attention(self.model)

    # Shape

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def width(self) -> int:
        return getattr(self.model.config, "word_embed_proj_dim", self.model.config.hidden_size)

    @property
    def window(self) -> int:
        """How many positions a prompt may use."""
        config = self.model.config
        limit = next((size for key in WINDOW_KEYS if (size := getattr(config, key, None) or 0) > 0), 2048)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, one long row would change its neighbours
            limit = rope.get("original_max_position_embeddings", limit)
        return min(limit - self.first_position, MAX_WINDOW)

    @cached_property
    def first_position(self) -> int:
        """The position of a prompt's first token. A table that reserves a row for padding starts after it."""
        table = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return 0 if padding is None else padding + 1

    @cached_property
    def layers_path(self) -> str:
        """The name of the module list that holds the layers."""
        import torch

        depth = self.model.config.num_hidden_layers
        sizes = {
            name: sum(parameter.numel() for parameter in module.parameters())
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == depth
        }
        if not sizes:
            raise InputError(
                f"{self.base.source}: cannot find its layers; set `layers_path` in a `zoo_load` hook"
            )
        return max(sizes, key=sizes.__getitem__)

    @property
    def layers(self) -> Any:
        return self.model.get_submodule(self.layers_path)

    @cached_property
    def tail(self) -> list[str]:
        """The modules that turn the last layer's output into the states, by name. Measured at first use."""
        from zoo.plugins import probes

        return probes.tail(self)

    def drop_final_norm(self) -> None:
        """Read the last layer's raw output from now on."""
        import torch

        for name in self.tail:
            if "norm" in type(self.model.get_submodule(name)).__name__.lower():
                self.model.set_submodule(name, torch.nn.Identity())

    # Text

    @cached_property
    def tokenizer(self) -> Any:
        return self.base.tokenizer

    @property
    def start_ids(self) -> list[int]:
        """The ids that open every prompt; by default, what the tokenizer puts before a text."""
        return self._added_ids[0]

    @property
    def end_ids(self) -> list[int]:
        return [] if self.causal else self._added_ids[1]

    @cached_property
    def _added_ids(self) -> tuple[list[int], list[int]]:
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]

    # Running

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        import torch

        from zoo.plugins.tensors import to_device

        return to_device(torch.as_tensor(array), self.device)

    def embed(self, batch: Batch) -> torch.Tensor:
        """Return the token embeddings, [tokens, width], with each image's values at its tokens."""
        import numpy as np
        import torch

        embedded = self.model.get_input_embeddings()(self.tensor(batch.ids))
        if not batch.images:
            return embedded
        if batch.added:
            tokens, added = zip(*batch.added, strict=True)
            embedded = embedded.index_add(
                0, self.tensor(np.concatenate(tokens)), torch.cat(added).to(embedded.dtype)
            )
        values = torch.cat([image.values for _, image in batch.images]).to(embedded.dtype)
        return embedded.index_copy(0, self.tensor(batch.image_tokens), values)

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return the model's arguments that have one value a token, with tokens on the first axis."""
        inputs = (
            {"inputs_embeds": self.embed(batch)} if batch.images else {"input_ids": self.tensor(batch.ids)}
        )
        if getattr(self, "packs", False):
            inputs["position_ids"] = self.tensor(batch.positions + self.first_position)
        return inputs

    def run(self, **inputs: Any) -> torch.Tensor:
        """Run one forward pass, and return the last hidden states, [rows, tokens, width]."""
        import torch

        if self.causal:
            inputs.setdefault("use_cache", False)
        tapped: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for depth in self.taps:
                hook = self.layers[depth - 1].register_forward_hook(
                    lambda _module, _args, out: tapped.append(states_in(out))
                )
                hooks.callback(hook.remove)
            states = self.model(**inputs).last_hidden_state
        if not tapped:
            return states
        tail = torch.nn.Sequential(*map(self.model.get_submodule, self.tail))
        return torch.cat([tail(state) for state in tapped], dim=-1)

    def plan(self, batch: Batch) -> Plan:
        """Return the plan that says which tokens of a packed batch attend to which."""
        import torch

        from zoo.plugins import attention, gpu_plan, training_plan

        kind: type[Plan] = attention.Plan
        if self.device.type in gpu_plan.DEVICES:
            kind = gpu_plan.GpuPlan
        elif self.device.type == "cpu" and torch.is_grad_enabled():
            is_short = max(map(len, batch.trees)) <= training_plan.longest_for(self.width)
            kind = training_plan.TrainingPlan if is_short else kind
        plan = kind(batch, self.causal, self.device, bias=self.position_bias)
        if plan.bias:  # it may be training, so it must not be computed inside a layer that is checkpointed
            plan.prepare(self.model.dtype)
        return plan

    @cached_property
    def pass_sizes(self) -> PassSizes:
        """The sizes that passes are padded to on a GPU. A training run sets its own."""
        from zoo.plugins.encoding import PassSizes

        return PassSizes()

    def form(self, batch: Batch) -> Hashable | None:
        """Return what batches of one length must share for one CUDA graph to serve them, or None if none can."""
        is_one_row = len(batch.trees) == 1 and batch.branch.max() <= 1 and not batch.leaf.any()
        return () if is_one_row or not self.is_recurrent else None

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor:
        """Return the states, [positions, width], at `positions`, which are sorted indices into the batch.

        On a CPU, with gradients off, a tree's states do not depend on the other trees in the batch.
        """
        import torch

        from zoo.plugins import encoding

        if self.pads:
            return (encoding.packed if self.packs else encoding.padded)(self, batch, positions)
        inputs = self.inputs(batch)
        rows = ({name: row[None, a:b] for name, row in inputs.items()} for a, b in pairwise(batch.bounds))
        return torch.cat([self.run(**row)[0] for row in rows])[self.tensor(positions)]

    @contextmanager
    def tapped(self, depths: Sequence[int]) -> Iterator[None]:
        """While this is open, `encode` gives each depth's states side by side, [positions, depths * width]."""
        if depths:
            self.tail  # noqa: B018 (it must be measured with no taps)
        self.taps = depths
        try:
            yield
        finally:
            self.taps = ()

    # The language model's own answers

    @cached_property
    def lm_head(self) -> LanguageHead:
        from zoo.plugins.language import LanguageHead

        if not self.causal:
            raise InputError(f"{self.base.source} is not a causal language model with an output head")
        return LanguageHead(self.model, self.base)

    def lm_logits(self, states: torch.Tensor, token_ids: Sequence[int] | None = None) -> torch.Tensor:
        """Return next-token logits in fp32, [states, vocabulary], or [states, token_ids] if those are given."""
        return self.lm_head(states.float(), slice(None) if token_ids is None else list(token_ids))
