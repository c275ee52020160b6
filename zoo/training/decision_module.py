"""A decision model while it trains: a torso that its method has made trainable, and one head or several."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from zoo.data.rows import Row
from zoo.data.splits import by_state
from zoo.model.images import ImageEncoder, storing
from zoo.model.prompts import PromptEncoder, prompt_spec
from zoo.model.spec import Spec, VisionSpec
from zoo.model.states import storing_states
from zoo.model.tokens import Tokens
from zoo.model.weights import Weights
from zoo.plugins import Device, InputError, WindowError
from zoo.plugins.batch import Batch, Tree
from zoo.plugins.errors import error_context
from zoo.plugins.head import Head
from zoo.plugins.layout import OrderedQuestion, Prompt
from zoo.plugins.manager import part, plugin
from zoo.plugins.method import Method
from zoo.plugins.network import Network
from zoo.plugins.specs import HeadSpec
from zoo.plugins.tensors import Tensors, snapshot
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings
from zoo.training.class_vectors import add_classes, names_as_rows
from zoo.training.compiling import compile_parts
from zoo.training.embeddings import as_in_answering, query_states
from zoo.training.losses import Targets
from zoo.training.module import Loss, ParameterGroup, TrainingModule, default_lr
from zoo.training.sampler import Sample


class DecisionModule(TrainingModule):
    """A decision model in training. Fresh weights are drawn from torch's generator, so seed it first.

    With `depths`, there is a head on the output of each of those layers. `rows` are those that it will train on,
    from which a fresh projector and class vectors get their start.
    """

    def __init__(
        self,
        base: Pinned,
        layers: int,
        settings: Settings,
        device: Device,
        start: Weights | None = None,
        depths: Sequence[int] = (),
        vision: VisionSpec | None = None,
        projector: Tensors | None = None,
        rows: Sequence[Row] = (),
    ) -> None:
        super().__init__(
            base, layers, settings, device, start.spec.final_norm if start else settings.final_norm
        )
        self.spec = start.spec if start else self._new_spec(layers)
        self.method: type[Method] = part("method", self.spec.method)
        self.lr *= 1 if settings.lr else self.method.lr_factor
        heads = [start.build_head()] if start else [self._new_head() for _ in depths or [layers]]
        for head in heads:
            if not head.can_train:
                raise InputError(f"a model with a {self.spec.head.kind} head cannot be trained further")
            head.dropout.p = settings.head_dropout
        self.image_encoder = (
            ImageEncoder(vision, base, self.torso, self.device, projector) if vision else None
        )
        self.network = Network(self.torso, heads, self.image_encoder, depths)
        self.heads = self.network.heads.to(device.name).train()
        tokens = Tokens(start.tokenizer_json if start else self.torso.tokenizer.backend_tokenizer.to_str())
        self.prompt_encoder = PromptEncoder(self.spec.prompt, tokens, self.image_encoder)
        if projector is None and rows:
            self.start_projector(rows)
        if self.method.is_frozen:
            as_in_answering(self.network, self.device)
        if start:
            self._attach(start.adapter)
        if heads[0].learns_classes and rows:
            with self._storing(rows), self.autocast(bool(start) and not self.method.is_frozen):
                self.spec = add_classes(self.spec, self.network, self.prompt_encoder, rows)
            self.prompt_encoder = PromptEncoder(self.spec.prompt, tokens, self.image_encoder)
        if not start:
            self._attach(None)

    def _new_spec(self, layers: int) -> Spec:
        settings = self.settings
        return Spec(
            base=self.base,
            layers=layers,
            final_norm=settings.final_norm,
            method=settings.method,
            prompt=prompt_spec(self.base, self.torso, settings),
            head=HeadSpec(kind=settings.head, width=self.torso.width, dim=settings.head_dim),
        )

    def _new_head(self) -> Head:
        head = part("head", self.spec.head.kind)(self.spec.head)
        if self.settings.head_start == "tied":
            head.start_as_similarity()
        return head

    def _attach(self, start: Method | None) -> None:
        self.method_settings = {key: getattr(self.settings, key) for key in self.method.keys}
        self.method_settings |= start.settings if start else {}
        with self.torso.tapped(self.network.depths):  # a method may need the depth of the shallowest head
            self.trained = self.method.attach(self.torso, self.method_settings, self.advice, start)
        if self.method.is_frozen and self.network.projector:
            self.network.projector.requires_grad_(False)

    def groups(self) -> list[ParameterGroup]:
        settings, head = self.settings, list(self.heads.parameters())
        # A recipe's `lr` is also the head's, unless the head has a rate of its own and something else takes `lr`.
        shared = settings.lr if self.method.is_frozen or not self.heads[0].lr else None
        head_lr = settings.head_lr or shared or self.heads[0].lr or default_lr(self.torso.width)
        return [
            ParameterGroup(list(self.trained.values()), self.lr),
            ParameterGroup([p for p in head if p.ndim > 1], head_lr, settings.weight_decay),
            ParameterGroup([p for p in head if p.ndim <= 1], head_lr),
            self.projector_group(),
        ]

    @contextmanager
    def _storing(self, rows: Sequence[Row]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(storing(self.image_encoder, rows))
            if self.method.is_frozen:
                inputs = {"final_norm": self.spec.final_norm, "dtype": self.device.dtype}
                stack.enter_context(storing_states(self.network, self.base, **inputs))
            yield

    @contextmanager
    def storing(self, rows: Sequence[Row]) -> Iterator[None]:
        with self._storing(rows):
            if self.method.is_frozen and self.prompt_encoder.layout.reads_state_alone:
                # In passes of similar lengths, which is quicker than a step at a time.
                firsts = [rows[group[0]] for group in by_state(rows)]
                for _ in query_states(self.network, self.prompt_encoder, firsts):
                    pass
            yield

    def class_names(self, rows: Sequence[Row]) -> list[Row]:
        """A row for each class that has a vector and a name in words, with that name as its state."""
        stored = {row.question.key: row.question for row in rows} if self.spec.prompt.stored else {}
        questions = [question for key, question in sorted(stored.items()) if key in self.spec.prompt.stored]
        return [row for question in questions for row in names_as_rows(question, self.prompt_encoder)]

    def _asked(self, sample: Sample) -> OrderedQuestion:
        """Class vectors belong to a question's own wording. Hidden options in one order have one stored state."""
        row, prompt = sample.row, self.spec.prompt
        asked = (
            OrderedQuestion(row.question)
            if prompt.stored and row.question.key in prompt.stored
            else sample.asked
        )
        return OrderedQuestion(asked.question) if self.method.is_frozen and prompt.order_free else asked

    def _prompts_of_state(self, samples: Sequence[Sample], budget: int) -> list[Prompt]:
        row = samples[0].row
        with error_context(f"row {row.id}"):
            return self.prompt_encoder.prompts(row.state, list(map(self._asked, samples)), row.images, budget)

    def prompt(self, sample: Sample) -> Prompt | None:
        with suppress(WindowError):
            return self._prompts_of_state([sample], 0)[0]
        return None

    def prompts(self, samples: Sequence[Sample], budget: int) -> tuple[list[Sample], list[Prompt]]:
        """Samples of one state share it, as the questions of one request do."""
        kept, prompts = [], []
        for indices in by_state([sample.row for sample in samples]):
            group = [samples[index] for index in indices]
            try:
                shared = self._prompts_of_state(group, 0 if self.method.is_frozen else budget)
            except WindowError:
                group, shared = super().prompts(group, budget)
            kept += group
            prompts += shared
        return kept, prompts

    def objective(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> Loss:
        targets = Targets.of([sample.row for sample in samples], [s.anchor for s in samples], self.settings)
        ends = np.cumsum([len(prompt.reads) for prompt in prompts]).tolist()

        def loss(indices: list[int]) -> torch.Tensor:
            rows = [row for n in indices for row in range(ends[n] - len(prompts[n].reads), ends[n])]
            each_head = self.logits([prompts[index] for index in indices])
            return torch.stack(
                [targets.loss(rows, logits, self.settings.brier_weight) for logits in each_head]
            ).mean()

        return loss

    def logits(self, prompts: Sequence[Prompt]) -> Sequence[torch.Tensor]:
        """Each head's logits [reads, most options]."""
        with self.autocast(not self.method.is_frozen):
            return self.network(prompts).unbind(-1)

    def compile(self) -> bool:
        """Compile the torso, and return whether that passed its check."""
        batch = Batch([Tree.plain(range(start, 2 * start)) for start in (17, 23)])

        def gradients() -> Sequence[torch.Tensor]:
            with self.autocast():
                states = self.torso.encode(batch, np.arange(len(batch))).float()
            pull = torch.arange(states.numel(), device=states.device).sin().view_as(states)
            return torch.autograd.grad(states, list(self.trained.values()), pull, materialize_grads=True)

        return bool(self.trained) and compile_parts(self.torso.layers, gradients, self.device.dtype)

    def weights(self, index: int = 0) -> Weights:
        """The model that ends at one head."""
        depth = self.network.depths[index] if self.network.depths else self.spec.layers
        slices = plugin(self.base.plugin).call("truncate", base=self.torso.base, layers=depth).slices
        in_layer = re.compile(rf"(?:^|\.){re.escape(self.torso.layers_path)}\.(\d+)\.")
        tensors = {
            name: value.detach().cpu()[slices.get(name, ...)]
            for name, value in self.trained.items()
            if not (layer := in_layer.search(name)) or int(layer[1]) < depth
        }
        fixed = {key: value for key, value in self.method_settings.items() if key in self.method.fixed_keys}
        projector = snapshot(self.network.projector) if self.network.projector else None
        vision = self.image_encoder and self.image_encoder.spec.model_copy(
            update={"has_projector": bool(projector)}
        )
        return Weights(
            self.spec.model_copy(update={"layers": depth, "vision": vision}),
            self.prompt_encoder.tokens.json,
            self.method(tensors, fixed),
            snapshot(self.heads[index]),
            projector,
        )
