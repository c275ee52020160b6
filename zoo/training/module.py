"""What the training loop needs of whatever it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from zoo.data.rows import Row
from zoo.hardware import DTYPES, token_budget
from zoo.model.images import ImageEncoder, storing
from zoo.model.passes import unless_out_of_memory
from zoo.model.prompts import PromptEncoder
from zoo.model.torsos import load_checked
from zoo.plugins import Device, InputError, Training
from zoo.plugins.layout import Prompt, by_budget
from zoo.plugins.linear import is_linear
from zoo.plugins.manager import plugin
from zoo.plugins.torso import states_in
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings
from zoo.training.memory import BYTES_A_TRAINED_WEIGHT, Footprint, activation_bound, saved_bytes
from zoo.training.projector_init import ground
from zoo.training.sampler import Sample

COUNTED_TOKENS = 2048
NARROW_WIDTH, NARROW_PASS_TOKENS = 768, 2560
"""In bf16, a narrower torso's products are so quick that what each pass costs besides outweighs a CPU's cache."""
ALIGNED_PROJECTOR_LR = 1e-5
Loss = Callable[[list[int]], torch.Tensor]
"""From some of a step's prompts, by index, to their part of its loss."""


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[nn.Parameter]
    lr: float
    weight_decay: float = 0.0


def default_lr(width: int) -> float:
    """LoRA's rate. Wider torsos need smaller steps: 1e-3 at width 384, 6e-4 at 576, 1.2e-4 at 2,048."""
    return 1e-3 * min(2.0, (384 / width) ** 1.25)


def as_advised(device: Device, advice: Training) -> Device:
    return replace(device, dtype=advice.dtype or device.dtype)


class TrainingModule(ABC):
    """A model while it trains: a torso, the parameters that learn, and their loss."""

    image_encoder: ImageEncoder | None
    prompt_encoder: PromptEncoder
    is_aligned = True
    """Whether any projector already maps images to something that the torso can read."""
    is_checkpointing = False
    _counted: float | None = None

    def __init__(
        self, base: Pinned, layers: int | None, settings: Settings, device: Device, final_norm: bool
    ) -> None:
        self.base, self.settings = base, settings
        self.advice: Training = plugin(base.plugin).call("training", base=base.files(), device=device)
        device = as_advised(device, self.advice)
        with torch.random.fork_rng(devices=[]):  # loading must not move the generator of fresh weights
            self.torso, self.device = load_checked(base, layers, device, final_norm)
        self.torso_parameters = sum(parameter.numel() for parameter in self.torso.model.parameters())
        self.lr = settings.lr or self.advice.lr or default_lr(self.torso.width)

    def start_projector(self, rows: Sequence[Row]) -> None:
        """Fit a fresh projector to the rows, if the recipe wants that."""
        if self.image_encoder:
            with storing(self.image_encoder, rows):
                self.is_aligned = self.settings.projector_start == "fitted" and ground(
                    self.image_encoder, self.torso, self.prompt_encoder.tokens, rows
                )

    def projector_group(self) -> ParameterGroup:
        """An aligned projector needs only small steps, and large ones undo it, unless it keeps its fit apart."""
        projector = self.image_encoder and self.image_encoder.projector
        parameters = [p for p in projector.parameters() if p.requires_grad] if projector else []
        is_fragile = self.is_aligned and not (self.image_encoder and self.image_encoder.has_text)
        lr = self.settings.projector_lr or (ALIGNED_PROJECTOR_LR if is_fragile else self.lr)
        return ParameterGroup(parameters, lr)

    @contextmanager
    def storing(self, rows: Sequence[Row]) -> Iterator[None]:
        """Compute once whatever training on these rows cannot change."""
        with storing(self.image_encoder, rows):
            yield

    @abstractmethod
    def groups(self) -> list[ParameterGroup]: ...

    @abstractmethod
    def prompt(self, sample: Sample) -> Prompt | None:
        """A sample's own prompt, or None if it does not fit the window."""

    def prompts(self, samples: Sequence[Sample], budget: int) -> tuple[list[Sample], list[Prompt]]:
        """The samples that fit the window, and prompts whose reads, one after another, are theirs."""
        fitting = [(sample, prompt) for sample in samples if (prompt := self.prompt(sample))]
        return [sample for sample, _ in fitting], [prompt for _, prompt in fitting]

    @abstractmethod
    def objective(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> Loss: ...

    def autocast(self, has_fp32_weights: bool = True) -> torch.autocast:
        """Products in the device's dtype, although trained weights are kept in fp32."""
        return torch.autocast(
            self.torso.device.type, DTYPES[self.device.dtype], has_fp32_weights and self.device.is_half
        )

    @property
    def can_checkpoint(self) -> bool:
        return self.torso.model.supports_gradient_checkpointing

    def saved_a_token(self, samples: Sequence[Sample]) -> float | None:
        """The bytes that a token keeps for the backward pass, counted in a forward pass over the first samples."""
        sized = ((sample, len(prompt)) for sample in samples if (prompt := self.prompt(sample)))
        if not (first := next(by_budget(sized, COUNTED_TOKENS), None)):
            return None
        first, prompts = self.prompts(first, 0)
        loss_of, tokens = self.objective(first, prompts), []
        # Padding counts too, so the tokens are those that the first layer is given.
        with self.torso.layers[0].register_forward_hook(
            lambda _layer, _inputs, output: tokens.append(states_in(output)[..., 0].numel())
        ):
            saved = saved_bytes(lambda: loss_of(list(range(len(prompts)))), self.torso.model)
        return saved / (sum(tokens) or sum(map(len, prompts)))

    @property
    def footprint(self) -> Footprint:
        """Until the activations have been counted, it has a bound on them."""
        layers, size = self.torso.layers, DTYPES[self.device.dtype].itemsize
        features = sum(sum(module.weight.shape) for module in layers.modules() if is_linear(module))
        trained = sum(parameter.numel() for group in self.groups() for parameter in group.parameters)
        fixed = sum(p.nbytes for p in self.torso.model.parameters()) + BYTES_A_TRAINED_WEIGHT * trained
        saved = activation_bound(features, size) if self._counted is None else self._counted
        return Footprint(fixed, saved, len(layers), 4 * self.torso.width)

    def fit_to_memory(self, longest: int, samples: Sequence[Sample] = ()) -> int:
        """The tokens that one pass may take. Activations are recomputed only if the longest row needs that.

        Where memory may be short, they are first counted on some of the `samples`.
        """
        memory, most = self.device.memory, token_budget(self.device)
        if self.device.dtype == "bf16" and self.torso.width < NARROW_WIDTH:
            most = max(most, NARROW_PASS_TOKENS)
        if samples and not self.is_checkpointing and self.footprint.affordable(memory) < max(most, longest):
            self._counted = unless_out_of_memory(lambda: self.saved_a_token(samples))
        is_needed = self.footprint.affordable(memory) < longest and self.can_checkpoint
        choices = self.settings.checkpointing, self.advice.checkpointing, is_needed
        if next(choice for choice in choices if choice is not None):
            self.start_checkpointing()
        return max(1, min(most, self.footprint.affordable(memory, self.is_checkpointing)))

    def start_checkpointing(self) -> None:
        if not self.can_checkpoint:
            raise InputError(f"{self.base.name} has no activation checkpointing; try a smaller `window`")
        if not self.is_checkpointing:
            # The reentrant kind gives wrong gradients where layers share keys and values.
            self.torso.model.activation_checkpointing_enable({"use_reentrant": False})
            for layer in (
                self.torso.layers
            ):  # a layer checkpoints only in training mode; its children stay as they are
                layer.training = True
            self.is_checkpointing = True
