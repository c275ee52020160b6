"""Tracing a model's own torso and head, on tensors that stand for a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from zoo.plugins.batch import Batch, Tree
from zoo.plugins.graph import Graph, suffix_of
from zoo.plugins.network import Network, shifted
from zoo.plugins.reading import Wanted
from zoo.plugins.torso import Torso

OPSET = 23
Tensors = Mapping[str, torch.Tensor]


@dataclass
class TracedBatch:
    """What `Torso.inputs` reads of a batch."""

    ids: torch.Tensor
    positions: torch.Tensor | None
    images: Any = ()


class TracedPlan:
    """A plan whose attention is one node of the graph. `fusing` says what that node does."""

    def __init__(self, inputs: Tensors, torso: Torso) -> None:
        self.inputs, self.bias, self._masks = inputs, torso.position_bias, dict[int | None, torch.Tensor]()
        self.recurrence = torso.traced_recurrence and partial(torso.traced_recurrence, inputs)

    def mask(self, window: int | None) -> torch.Tensor:
        """[trees, heads or 1, queries, keys]: true where a query sees a key, or with a bias, what is added."""
        if window not in self._masks:
            mask = self.inputs[f"mask{suffix_of(window)}"][:, None]
            if self.bias:
                offsets = self.inputs["offsets"]
                bias = self.bias(offsets.flatten(0, 1)).unflatten(1, offsets.shape[:2]).movedim(1, 0)
                mask = torch.where(mask, bias, -torch.inf)
            self._masks[window] = mask
        return self._masks[window]

    def attend(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """The inputs are [1, heads, tokens, size]; the output is [1, tokens, heads, size]."""
        _, heads, tokens, size = query.shape
        packed = [x.transpose(1, 2).reshape(-1, x.shape[1] * x.shape[3]) for x in (query, key, value)]
        names = ["queries", f"keys{suffix_of(window)}", f"blocks{suffix_of(window)}", "places"]
        output = torch.onnx.ops.symbolic(
            "zoo::TreeAttention",
            [*packed, *(self.inputs[name] for name in names), self.mask(window)],
            {"heads": heads, "key_heads": key.shape[1], "scale": float(scaling or size**-0.5)},
            dtype=query.dtype,
            shape=[tokens, heads * value.shape[3]],
            version=1,
        )
        return output.view(1, -1, heads, value.shape[3])


class _Windows(TracedPlan):
    """A plan that only notes which windows the layers ask for."""

    @property
    def windows(self) -> list[int | None]:
        return list(self._masks)

    def attend(self, module: nn.Module, query: torch.Tensor, *others: Any) -> torch.Tensor:
        self._masks[others[-1]] = query
        return torch.zeros_like(query).transpose(1, 2)


class TracedNetwork(nn.Module):
    """A network as a function of the graph's inputs, which `zoo.plugins.graph` lists."""

    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, head = dict(zip(self.names, arrays, strict=True)), self.network.heads[0]
        means = inputs["pooling"] @ self.states(inputs)
        spans = torch.cat([means, inputs["known"]])
        queries, options = inputs["reads"] @ spans, spans.index_select(0, inputs["options"])
        if "shifts" in inputs:
            every = shifted(torch.cat([queries, options]), inputs["shifts"])
            queries, options = every.split([queries.shape[0], options.shape[0]])
        logits = head(queries, options, inputs["owners"])
        return (means, logits, head.score_classes(queries)) if head.spec.classes else (means, logits)

    def states(self, inputs: Tensors, plan: TracedPlan | None = None) -> torch.Tensor:
        """The state of every token, [tokens, width]."""
        torso: Any = self.network.torso
        arguments = torso.inputs(batch := TracedBatch(inputs["ids"], inputs.get("positions")))
        if "added" in inputs:
            arguments.pop("input_ids", None)
            arguments["inputs_embeds"] = torso.embed(batch) * inputs["kept"][:, None] + inputs["added"]
        if torso.packs:
            plan = plan or TracedPlan(inputs, torso)
            return torso.run(**{name: x[None] for name, x in arguments.items()}, plan=plan).squeeze(0)
        rows = {name: x[inputs["rows"]] for name, x in arguments.items()}
        states = torso.run(**rows, attention_mask=inputs["row_mask"].long())
        return states.flatten(0, 1).index_select(0, inputs["places"])


def describe(network: Network) -> Graph:
    torso, has_graft = network.torso, network.image_encoder and network.image_encoder.spec.tower
    graph = Graph(
        width=torso.width,
        causal=torso.causal,
        positions=torso.window,
        windows=[None] if torso.packs else [],
        has_bias=bool(torso.position_bias),
        is_recurrent=torso.is_recurrent,
        most_options=network.heads[0].most_options,
        embedding_width=torso.model.get_input_embeddings().embedding_dim if has_graft else None,
    )
    if not torso.packs:
        return graph
    inputs = graph.torso_inputs(Batch([Tree.plain([0, 0, 0])]))
    plan = _Windows({name: torch.from_numpy(array) for name, array in inputs.items()}, torso)
    TracedNetwork(network, []).states(plan.inputs, plan)
    return graph.model_copy(update={"windows": plan.windows})


def trace(network: Network, graph: Graph) -> ir.Model:
    """The graph as torch writes it. Every size in the example differs from the others, and from 0 and 1."""
    trees = [Tree.branching([0] * size, [[0] * 2, [0] * 5]) for size in (2, 4, 7)]
    example = graph.inputs([Wanted(tree, False, {(0, 1): 0, (1, 3): 0}) for tree in trees])
    tensors = {name: torch.from_numpy(array) for name, array in example.items()}
    options = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 3, 3])
    tensors |= {"known": torch.zeros(2, graph.width), "reads": torch.ones(4, 8)}
    tensors |= {"options": options, "owners": options.clone()}
    if graph.embedding_width:
        tensors["shifts"] = torch.zeros(4 + len(options), graph.embedding_width)
    if graph.windows:
        tensors["queries"] = tensors["queries"].repeat(2, 1, 1)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    free = [
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(tensor.ndim - (name in ("known", "added", "shifts")))
        }
        for name, tensor in tensors.items()
    ]
    module = TracedNetwork(network, list(tensors)).eval()
    program = torch.export.export(
        module, tuple(tensors.values()), dynamic_shapes=(tuple(free),), strict=False
    )
    outputs = ["means", "option_logits", "class_logits"][: 2 + bool(network.heads[0].spec.classes)]
    written = torch.onnx.export(
        program,
        input_names=list(tensors),
        output_names=outputs,
        opset_version=OPSET,
        verbose=False,
        optimize=False,
    )
    assert written is not None
    return written.model
