"""The model while it trains: a frozen torso, a LoRA adapter through peft, and one head or several."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from zoo.hardware import token_budget
from zoo.model.adapter import PREFIX, Adapter, is_linear, is_transposed
from zoo.model.heads import HEADS
from zoo.model.layouts import LAYOUTS
from zoo.model.network import load_torso, read_states
from zoo.model.prompts import Prompt, Prompter
from zoo.model.spec import HeadSpec, PromptSpec, Spec
from zoo.model.tensors import snapshot
from zoo.model.tokens import Tokens, chat_frame
from zoo.model.weights import Weights
from zoo.plugins import Device, InputError, Readout, Torso, Training
from zoo.plugins.manager import plugin
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings

USABLE_MEMORY = 0.75


def prompt_spec(torso: Torso, readout: Readout, settings: Settings) -> PromptSpec:
    chosen = None if settings.readout == "auto" else settings.readout
    can_hide_options = torso.packs and readout.order_free is not False
    return PromptSpec(
        layout=settings.layout,
        query=chosen or readout.query or ("last" if torso.causal else "mean"),
        option=chosen or readout.option,
        causal=torso.causal,
        order_free=can_hide_options and LAYOUTS[settings.layout].can_be_order_free,
        window=min(torso.window, settings.window or torso.window),
        start_ids=torso.start_ids,
        end_ids=torso.end_ids,
        chat=chat_frame(torso.tokenizer) if settings.layout == "ptr14" and torso.causal else None,
    )


def lora_targets(torso: Torso, endings: Sequence[str] | None) -> list[str]:
    """Full module names. An ending that matches nothing is an error: peft would pass over it."""
    names = [
        name for name, module in torso.layers.named_modules(prefix=torso.layers_path) if is_linear(module)
    ]
    for ending in endings or ():
        if not any(name.endswith(f".{ending}") for name in names):
            raise InputError(
                f"the LoRA target {ending!r} matches no linear layer; fix the `zoo_training` hook"
            )
    if not names:
        raise InputError(f"{torso.base.source} has no linear layers for LoRA to adapt")
    return [name for name in names if not endings or name.endswith(tuple(f".{e}" for e in endings))]


class Student:
    """Fresh weights are drawn from torch's generator, so seed it first.

    With `depths`, there is a head on the output of each of those layers.
    """

    def __init__(
        self,
        base: Pinned,
        layers: int,
        settings: Settings,
        device: Device,
        start: Weights | None = None,
        depths: Sequence[int] = (),
    ) -> None:
        reader, files = plugin(base.plugin), base.files()
        self.advice: Training = reader.call("training", base=files, device=device)
        self.device = device = replace(device, dtype=self.advice.dtype or device.dtype)
        final_norm = start.spec.final_norm if start else settings.final_norm
        with torch.random.fork_rng(devices=[]):
            self.torso = torso = load_torso(base, layers, device, final_norm)
        self.frozen_parameters = sum(parameter.numel() for parameter in torso.model.parameters())
        self.depths = list(depths)
        if start:
            self.spec, tokenizer_json = start.spec, start.tokenizer_json
            heads = [start.build_head(settings.head_dropout)]
        else:
            self.spec = Spec(
                base=base,
                layers=layers,
                final_norm=final_norm,
                prompt=prompt_spec(torso, reader.call("readout", base=files), settings),
                head=HeadSpec(kind=settings.head, width=torso.width, dim=settings.head_dim),
            )
            tokenizer_json = torso.tokenizer.backend_tokenizer.to_str()
            heads = [HEADS[settings.head](self.spec.head, settings.head_dropout) for _ in depths or [layers]]
            for head in heads if settings.head_start == "tied" else ():
                head.start_as_similarity()
        self.heads = nn.ModuleList(heads).to(device.name).train()
        self.prompter = Prompter(self.spec.prompt, Tokens(tokenizer_json))
        self._attach_adapter(settings, start.adapter if start else None)

    def _attach_adapter(self, settings: Settings, start: Adapter | None) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        model = self.torso.model
        targets = list(start.modules(model)) if start else lora_targets(self.torso, self.advice.targets)
        self.alpha = start.alpha if start else settings.lora_alpha
        config = LoraConfig(
            r=start.rank if start else settings.lora_rank,
            lora_alpha=self.alpha,
            lora_dropout=settings.lora_dropout,
            target_modules=targets,
            fan_in_fan_out=is_transposed(model.get_submodule(targets[0])),
        )
        inject_adapter_in_model(config, model)
        model.eval()  # the frozen torso's own dropout stays off
        self.factors: dict[str, nn.Parameter] = {}
        stored = start.tensors() if start else {}
        for name in targets:
            layer = model.get_submodule(name)
            layer.lora_dropout.train()
            layer.cast_input_dtype_enabled = False  # autocast does this without an fp32 copy
            for letter in "AB":
                key, weight = (
                    f"{PREFIX}{name}.lora_{letter}.weight",
                    getattr(layer, f"lora_{letter}").default.weight,
                )
                weight.data = stored.get(key, weight.data).to(self.device.name, torch.float32, copy=True)
                self.factors[key] = weight.requires_grad_()

    def fit_to_memory(self, longest: int, wanted: bool | None) -> int:
        """The tokens that one pass may take. Activations are recomputed only if the longest row needs that."""
        model, size = self.torso.model, 2 if self.device.dtype == "bf16" else 4
        matrices = [module.weight for module in self.torso.layers.modules() if is_linear(module)]
        free = USABLE_MEMORY * self.device.memory - self.frozen_parameters * size
        affordable = int(free / activation_bytes(sum(sum(matrix.shape) for matrix in matrices), size))
        wanted = self.advice.checkpointing if wanted is None else wanted
        if wanted or (wanted is None and affordable < longest):
            model.activation_checkpointing_enable({"use_reentrant": False})  # the reentrant kind can be wrong
            for layer in self.torso.layers:
                layer.training = (
                    True  # a layer checkpoints only in training mode; its children stay as they are
                )
            affordable *= max(1, len(self.torso.layers) // 2)
        return max(1, min(token_budget(self.device), affordable))

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {**self.factors, **dict(self.heads.named_parameters())}

    def logits(self, prompts: Sequence[Prompt]) -> list[torch.Tensor]:
        """Each head's logits."""
        is_bf16 = self.device.dtype == "bf16"
        with self.torso.tapped(self.depths), torch.autocast(self.torso.device.type, torch.bfloat16, is_bf16):
            states = read_states(self.torso, prompts)
        count = len(self.heads)
        parts = zip(self.heads, states.queries.chunk(count, 1), states.options.chunk(count, 1), strict=True)
        return [
            replace(states, queries=queries, options=options).logits(head) for head, queries, options in parts
        ]

    def weights(self, index: int = 0) -> Weights:
        """The model that ends at one head."""
        depth = self.depths[index] if self.depths else self.spec.layers
        kept = tuple(f"{PREFIX}{self.torso.layers_path}.{layer}." for layer in range(depth))
        factors = {key: value.detach().cpu() for key, value in self.factors.items() if key.startswith(kept)}
        return Weights(
            self.spec.model_copy(update={"layers": depth, "merged": False}),
            self.prompter.tokens.json,
            Adapter.from_tensors(factors, self.alpha),
            snapshot(self.heads[index]),
        )


def activation_bytes(features: float, size: int) -> float:
    """What one token keeps for the backward pass, from the summed inputs and outputs of the linear layers."""
    return 0.75 * features * size
