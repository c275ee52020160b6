"""A trained model as one immutable value: all that it adds to its base."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file

from zoo.files import write_json
from zoo.hardware import token_budget
from zoo.model.cache import TorsoCache
from zoo.model.images import ImageEncoder
from zoo.model.spec import MANIFEST, TOKENIZER, Agreement, Spec, read_spec
from zoo.model.torsos import load_torso
from zoo.plugins import CheckError, Device
from zoo.plugins.head import Head
from zoo.plugins.manager import part
from zoo.plugins.method import Method
from zoo.plugins.network import Network
from zoo.plugins.reading import RecentStates
from zoo.plugins.tensors import Tensors, check_fit, read_tensors

HEAD, PROJECTOR = "pointer.safetensors", "projector.safetensors"


@dataclass(frozen=True)
class Weights:
    """A decision model: its settings, its tokenizer, and the tensors that were trained."""

    spec: Spec
    tokenizer_json: str
    adapter: Method | None
    """What its method changed in the torso. None if the base already holds that."""
    head: Tensors
    projector: Tensors | None = None

    def with_spec(self, **changes: Any) -> Self:
        return replace(self, spec=self.spec.model_copy(update=changes))

    @property
    def architecture(self) -> dict[str, Any]:
        """The recipe keys that these weights fix, with their values."""
        spec, prompt = self.spec, self.spec.prompt
        keys = {"layout": prompt.layout, "window": prompt.window, "final_norm": spec.final_norm}
        keys |= {"method": spec.method, "head": spec.head.kind, "head_dim": spec.head.dim}
        keys |= {"readout": prompt.query} if prompt.query == prompt.option != "first" else {}
        return keys | (self.adapter.settings if self.adapter else {})

    def on_trial(self) -> Self:
        """The same, allowed to run in any precision, so that it can be measured."""
        return self.with_spec(precisions={"int8": Agreement(rows=0, changed=0)})

    def build_head(self, where: Path | str = "the head") -> Head:
        with torch.random.fork_rng(devices=[]):  # loading must not move the generator of fresh weights
            head = part("head", self.spec.head.kind)(self.spec.head)
        check_fit(head, self.head, where)
        head.load_state_dict(self.head)
        return head.eval()

    def network(
        self, device: Device, cache: TorsoCache | None = None, cuts: Sequence["Weights"] = ()
    ) -> Network:
        """Load the module from tokens to logits.

        With a `cache`, it shares the base's weights with other models, which can make it slower. With the
        `cuts` of a depth sweep, it has each one's head.
        """
        spec = self.spec
        torso = load_torso(spec.base, spec.layers, device, spec.final_norm, cache)
        if spec.prompt.order_free and not torso.packs:
            raise CheckError(f"{spec.base.name} fails its packing check here, and this model needs packing")
        if self.adapter:
            (self.adapter.attach_to if cache else self.adapter.merge_into)(torso.model)
        images = ImageEncoder(spec.vision, spec.base, torso, device, self.projector) if spec.vision else None
        if cache and images:
            cache.share_tower(images)
        heads = [cut.build_head().to(device.name) for cut in cuts or [self]]
        network = Network(torso, heads, images, [cut.spec.layers for cut in cuts])
        network.cache, network.pass_tokens = RecentStates(), token_budget(device)
        return network

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.spec.model_dump(mode="json"))
        (folder / TOKENIZER).write_text(self.tokenizer_json, encoding="utf-8")
        save_file(self.head, folder / HEAD)
        if self.projector:
            save_file(self.projector, folder / PROJECTOR)
        if self.adapter:
            base = self.spec.base
            self.adapter.save(folder, base.source if base.revision else base.name)

    @classmethod
    def read(cls, folder: Path) -> Self:
        spec = read_spec(folder)
        adapter = None if spec.merged else part("method", spec.method).read(folder)
        projector = read_tensors(folder / PROJECTOR) if spec.vision and spec.vision.has_projector else None
        tokenizer_json = (folder / TOKENIZER).read_text(encoding="utf-8")
        weights = cls(spec, tokenizer_json, adapter, read_tensors(folder / HEAD), projector)
        weights.build_head(where=folder / HEAD)
        return weights
