"""The built-in heads."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import normalize, one_hot

from zoo.plugins.head import Head
from zoo.plugins.specs import HeadSpec
from zoo.plugins.tensors import Tensors

LENGTHS = (2.0, 3.0, 4.0, 6.0, 8.0)
"""Those that a class vector may start with. A longer one would leave the torso little to learn from."""


class _Normed(Head):
    """A head that puts its inputs through one LayerNorm."""

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.norm = nn.LayerNorm(spec.width)

    def normed(self, states: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.norm(states))


class PointerHead(_Normed):
    """The dot product of a projection of the query with a projection of the option."""

    keys = ("head_dim", "head_dropout", "head_start")

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.q, self.k = nn.Linear(spec.width, spec.dim), nn.Linear(spec.width, spec.dim)

    def forward(self, queries: torch.Tensor, options: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
        return (self.q(self.normed(queries))[owner] * self.k(self.normed(options))).sum(
            -1
        ) / self.spec.dim**0.5

    def start_as_similarity(self) -> None:
        self.k.load_state_dict(self.q.state_dict())

    @classmethod
    def stack(cls, spec: HeadSpec, members: Sequence[Tensors]) -> tuple[HeadSpec, Tensors]:
        """One wide head whose logit is the mean of theirs. Each norm's scale and shift move into q and k."""
        dim = sum(len(head["q.bias"]) for head in members)
        stacked = {"norm.weight": torch.ones(spec.width), "norm.bias": torch.zeros(spec.width)}
        for side in "qk":
            weights, biases = [], []
            for head in members:
                share = (dim / len(head["q.bias"])) ** 0.5 / len(members) if side == "k" else 1.0
                weights.append(share * head[f"{side}.weight"] * head["norm.weight"])
                biases.append(share * (head[f"{side}.bias"] + head[f"{side}.weight"] @ head["norm.bias"]))
            stacked[f"{side}.weight"], stacked[f"{side}.bias"] = torch.cat(weights), torch.cat(biases)
        return spec.model_copy(update={"dim": dim}), stacked


class BilinearHead(_Normed):
    """The query times one square matrix times the option."""

    keys = ("head_dropout", "head_start")

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.form = nn.Linear(spec.width, spec.width, bias=False)

    def forward(self, queries: torch.Tensor, options: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
        return (self.form(self.normed(queries))[owner] * self.normed(options)).sum(-1) / self.spec.width**0.5

    def start_as_similarity(self) -> None:
        self.form.weight.data = torch.eye(self.spec.width) / 3


class SlotHead(_Normed):
    """One output for each place in the list, read from the query alone. Only imported models have one."""

    can_train = False  # training shuffles the options, and a head is not told where each was shown

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.most_options = spec.dim
        self.proj = (
            nn.Sequential(nn.Linear(spec.width, spec.hidden), nn.GELU(), nn.Linear(spec.hidden, spec.dim))
            if spec.hidden
            else nn.Linear(spec.width, spec.dim)
        )

    def forward(self, queries: torch.Tensor, options: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
        firsts = (owner < torch.arange(queries.shape[0], device=owner.device)[:, None]).sum(1)
        place = torch.arange(owner.shape[0], device=owner.device) - firsts[owner]
        return self.proj(self.normed(queries))[owner, place]


class PrototypeHead(Head):
    """A learnt vector for each option of a recurring question. Any other option scores its cosine with the query."""

    keys = ("head_dropout",)
    lr = 1e-2
    is_seeded = False
    learns_classes = True
    centre: torch.Tensor

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.register_buffer("centre", torch.zeros(spec.width))
        self.vectors = nn.Parameter(torch.zeros(spec.classes, spec.width))
        self.bias = nn.Parameter(torch.zeros(spec.classes))
        self.log_scale = nn.Parameter(torch.tensor(LENGTHS[-1]).log())

    def _unit(self, states: torch.Tensor) -> torch.Tensor:
        centred = states - self.centre  # `normalize` would put four more operators in an exported graph
        return self.dropout(centred / centred.norm(dim=-1, keepdim=True).clamp_min(1e-12))

    def forward(self, queries: torch.Tensor, options: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
        return self.log_scale.exp() * (self._unit(queries)[owner] * self._unit(options)).sum(-1)

    def score_classes(self, queries: torch.Tensor) -> torch.Tensor:
        return self._unit(queries) @ self.vectors.T + self.bias

    def add_classes(self, queries: torch.Tensor, golds: torch.Tensor, counts: Sequence[torch.Tensor]) -> None:
        """Each vector points at the centroid of its examples, and each bias is its option's share of the rows."""
        if not len(self.vectors):
            self.centre = queries.mean(dim=0)
        units, vectors, biases = (
            normalize(queries - self.centre, dim=-1),
            [self.vectors.data],
            [self.bias.data],
        )
        for gold, rows in zip(golds.T, counts, strict=True):
            examples, members = units[gold >= 0], one_hot(gold[gold >= 0], len(rows)).float()
            biases.append(((rows + 1) / (rows + 1).mean()).log())
            sums = members.T @ examples
            vectors.append(_best_length(examples, members, sums, biases[-1], rows) * normalize(sums, dim=-1))
        self.vectors, self.bias = nn.Parameter(torch.cat(vectors)), nn.Parameter(torch.cat(biases))


def _best_length(
    examples: torch.Tensor, members: torch.Tensor, sums: torch.Tensor, bias: torch.Tensor, rows: torch.Tensor
) -> float:
    """The length of class vectors that best predicts each example from the centroids of the others.

    `examples` is [examples, width], `members` [examples, options] and one-hot, and `sums` [options, width].
    """
    cosines = examples @ normalize(sums, dim=-1).T
    without_itself = (examples * normalize(members @ sums - examples, dim=-1)).sum(dim=-1, keepdim=True)
    cosines = cosines.lerp(without_itself.expand_as(cosines), members)
    weighted = members * rows / members.sum(dim=0).clamp(min=1)
    return max(
        LENGTHS, key=lambda length: float((weighted * (length * cosines + bias).log_softmax(dim=1)).sum())
    )
