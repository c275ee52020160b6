"""The projector of a tower that has a text side. It makes an image's tokens, and marks the words that it shows.

A small torso cannot learn, from a few thousand rows, to compare a word that it never trained on with an image's
tokens. The tower can. What it finds of each word is a few numbers, the word's signs: whether it is shown, where, and
how often. They are alike for all things, so what a model learns of some holds for the others.

The signs go two ways. The word's embedding gets a mark, which starts as the torso's own words for them: "yes", "top
left", "two". And what the head reads gets a shift, since a deep causal torso passes little of a mark on until it has
trained for long.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn.functional import normalize, softplus

TEXT_RIDGE, PHOTO_RIDGE, CUE_RIDGE = 3.0, 0.3, 0.1
METRIC_RIDGE, NEGATIVE_WEIGHT = 1e-4, 3.0
REFERENCE_PHRASES = 256
REGIONS = 5
"""The whole image and its quarters: the first of an image's features."""
SLOPE, THRESHOLD = 3.0, 2.0
"""A word is as likely shown as not when its cosine is `THRESHOLD` deviations above that of a random word."""
QUARTER_MARGIN, VAGUE_SHARE, MOST_VAGUE = 0.25, 0.6, 1.7
"""A quarter's threshold is higher, and more so for a word such as "picture", which is like the average photo."""
PHRASE_SLOPE, PHRASE_THRESHOLD = 6.0, 3.25
"""`SLOPE` and `THRESHOLD` for a whole question, any of which is a little like any photo."""
TOKEN_RATE, METRIC_RATE = 0.05, 0.1
"""These scale the trained corrections, which at the torso's rate would soon drown what the tower knows."""
COUNTS = (("one", "1"), ("two", "2"), ("three", "3"), ("four", "4"))
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
CUES = (
    ("left", "leftmost", "left-hand"),
    ("right", "rightmost", "right-hand"),
    ("top", "above", "upper", "higher", "over", "up"),
    ("bottom", "below", "lower", "under", "underneath", "beneath", "down"),
    ("zero", "0", "none"),
    *COUNTS,
)
"""Examples, from which a linear fit learns whether any word names a side or a number."""
QUERY_SHIFT, OPTION_SHIFT = 0.6, 0.7
"""The length of a shift, as a share of the state's."""
SIGNS = {"shown": 2, "quarters": 4, "counts": 4, "agreements": 2, "way": 2, "numbers": 5, "subject": 2}
"""How many numbers each kind of sign takes. A tower's summary alone gives only the first kind."""

Embed = Callable[[str], torch.Tensor]
"""From a phrase to the mean of the torso's embeddings of it, [width]."""
Read = Callable[[Sequence[str]], torch.Tensor]
"""From phrases to the text side's unit vectors, [phrases, inputs]."""


def centres(grids: Sequence[int]) -> torch.Tensor:
    """The place of each token of these grids, [tokens, 2]: from -1 to 1 rightward, and then downward."""
    across = [torch.linspace(-1, 1, side) * (side > 1) for side in grids]
    return torch.cat([torch.cartesian_prod(steps, steps) for steps in across]).flip(1)


class MatchingProjector(nn.Module):
    """A linear fit from the tower's space to the torso's, which training never moves, and corrections that it does."""

    fit: torch.Tensor
    origin: torch.Tensor
    centre: torch.Tensor
    radius: torch.Tensor
    reference: torch.Tensor
    cues: torch.Tensor
    corners: torch.Tensor

    def __init__(self, inputs: int, width: int, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids, tokens = grids, sum(side**2 for side in grids)
        self.regions = min(tokens, REGIONS)
        self.register_buffer("fit", torch.randn(inputs, width))
        self.register_buffer("origin", torch.zeros(inputs))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("radius", torch.ones(()))
        self.register_buffer("reference", normalize(torch.randn(REFERENCE_PHRASES, inputs), dim=1))
        self.register_buffer("cues", torch.zeros(inputs, len(CUES)))
        self.register_buffer("corners", centres([2]), persistent=False)
        self.correction = nn.Parameter(torch.zeros(inputs, width))
        self.places = nn.Parameter(torch.zeros(tokens, width))
        self.metric = nn.Parameter(torch.zeros(inputs, inputs))
        self.order = nn.Parameter(torch.zeros(len(ORDINALS), width))
        signs = sum(SIGNS.values()) if tokens > 1 else SIGNS["shown"]
        self.marks = nn.Parameter(torch.randn(signs, width) / width**0.5)
        self.shifts = nn.Parameter(torch.randn(2, signs, width) / width**0.5)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """From the features of whole images, [tokens, inputs], to token embeddings, [tokens, width]."""
        units = normalize(features, dim=1) - self.origin
        words = self.radius * (normalize(units @ self.fit, dim=1) + TOKEN_RATE * units @ self.correction)
        return (words.unflatten(0, (-1, len(self.places))) + self.centre + self.places).flatten(0, 1)

    def signs(self, words: torch.Tensor, earlier: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """What the tower finds of each word in one image, [words, signs], in the order of `SIGNS`.

        `words`, [words, 2, inputs], are the text side's vectors of each word alone and with the word before it.
        `earlier`, [words, words], is 1 where a column's word comes before a row's in one text.
        """
        excess = self._excess(words, normalize(features[: self.regions], dim=1), METRIC_RATE * self.metric)
        logits = SLOPE * excess
        signs = [logits[:, :1].sigmoid(), excess[:, :1].relu() / 2]
        if self.regions > 1:
            typical = self._deviations(words.mean(dim=1), normalize(self.origin[None], dim=1))
            logits = logits[:, 1:] - SLOPE * (QUARTER_MARGIN + VAGUE_SHARE * typical.clamp(0.0, MOST_VAGUE))
            # A thing is in the quarters that are most like it, even if it is not much like any.
            quarters = logits.softmax(dim=1) * (logits.amax(dim=1, keepdim=True) + SLOPE / 2).sigmoid()
            cues = (16 * ((words[:, 0] - self.usual) @ self.cues - 0.5)).sigmoid()
            place, way = quarters @ self.corners, cues[:, 1:4:2] - cues[:, 0:4:2]
            # In "the cup is left of the jug", "left" agrees with the cup's place, and the jug's disagrees with it.
            agreements = torch.stack([way * (earlier @ place), place * (earlier @ way)], dim=1).sum(dim=2)
            signs += [quarters, _counts(logits.sigmoid())[:, 1:], (2 * agreements).tanh(), way, cues[:, 4:]]
            # "Is the cup left or right of the jug?" asks for the place of the first thing that has one.
            is_placed = place.square().sum(dim=1, keepdim=True).clamp(max=0.99)
            signs.append(place * (earlier @ (1 - is_placed).log()).exp())
        return torch.cat(signs, dim=1)

    def match(
        self,
        words: torch.Tensor,
        earlier: torch.Tensor,
        pooling: torch.Tensor,
        features: torch.Tensor,
        number: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One image's marks on words, [words, width], and its shifts of what the head reads, [rows, width].

        `pooling`, [2, rows, words], has the weight of each word in each query, and in each option. `number`, [1],
        is the image's index among the request's images.
        """
        signs = self.signs(words, earlier, features)
        marks = signs @ self.marks + signs[:, :1] * self.order[number]
        return marks, (pooling @ signs @ self.shifts).sum(dim=0)

    def evidence(self, phrases: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The tower's own log-odds, [phrases], that an image shows what each of `phrases`, [phrases, inputs], says."""
        deviations = self._deviations(phrases, normalize(features[:1], dim=1))[:, 0]
        return PHRASE_SLOPE * (deviations - PHRASE_THRESHOLD)

    @property
    def usual(self) -> torch.Tensor:
        """The vector of a random word, on average."""
        return self.reference.mean(dim=0)

    def _excess(self, words: torch.Tensor, regions: torch.Tensor, metric: torch.Tensor) -> torch.Tensor:
        """How far each word passes the threshold in each region, [words, regions]."""
        phrases = words.mean(dim=1)
        learnt = normalize(phrases - self.usual, dim=1) @ metric @ normalize(regions - self.origin, dim=1).T
        return self._deviations(phrases, regions) - THRESHOLD + learnt

    def _deviations(self, phrases: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
        """Each phrase's cosine with each region, [phrases, regions], as a standard score among random words'."""
        spread = (self.reference @ regions.T).std(dim=0).clamp(min=1e-6)
        return (phrases - self.usual) @ regions.T / spread

    def align(self, phrases: Sequence[str], read: Read, embed: Embed) -> None:
        """Start from text alone."""
        vectors, embeddings = read(phrases), torch.stack([embed(phrase) for phrase in phrases])
        self.origin.copy_(vectors.mean(dim=0))
        self.centre.copy_(embeddings.mean(dim=0))
        self.radius.copy_((embeddings - self.centre).norm(dim=1).mean())
        self.reference.copy_(vectors[torch.arange(REFERENCE_PHRASES) % len(vectors)])
        self.fit.copy_(_ridge(vectors - self.origin, normalize(embeddings - self.centre, dim=1), TEXT_RIDGE))

        examples = [(word, cue) for cue, words in enumerate(CUES) for word in words]
        weight = (len(vectors) / len(examples)) ** 0.5  # together, they count as much as all the other words
        inputs = torch.cat(
            [weight * (read([word for word, _ in examples]) - self.usual), vectors - self.usual]
        )
        targets = inputs.new_zeros(len(inputs), len(CUES))
        targets[range(len(examples)), [cue for _, cue in examples]] = weight
        self.cues.copy_(_ridge(inputs, targets, CUE_RIDGE))

        def mark(*words: str) -> torch.Tensor:
            mean = torch.stack([embed(word) for word in words]).mean(dim=0)
            return self.radius * normalize(mean - self.centre, dim=0)

        axes = torch.stack([mark("right") - mark("left"), mark("bottom") - mark("top")]) / 2
        self.places.copy_(centres(self.grids).to(axes) @ axes)
        self.order.copy_(torch.stack([mark(word) - mark(ORDINALS[0]) for word in ORDINALS]))
        marks = [mark("yes"), mark("visible")]
        marks += [mark(row, column) for row in ("top", "bottom") for column in ("left", "right")]
        marks += [mark(*words) for words in COUNTS]
        marks += [mark("yes", "true") - mark("no", "false"), mark("same") - mark("opposite"), *axes]
        marks += [torch.zeros_like(self.centre)] * SIGNS["numbers"]  # the torso can read those for itself
        marks += [*axes / 2]
        self.marks.copy_(torch.stack(marks)[: len(self.marks)])
        self.shifts.copy_(_first_shifts(len(self.centre))[:, : len(self.marks)])

    def refine(self, summaries: torch.Tensor, words: torch.Tensor, shown: torch.Tensor) -> None:
        """Fit `metric` by logistic regression. Words unlike these keep the tower's own judgement.

        `summaries` is [images, inputs], and `shown`, [images, words], is 1, -1, or 0 where that is not known.
        """
        units = normalize(summaries, dim=1)
        self.origin.copy_(units.mean(dim=0))  # photos lie apart from phrases in the tower's space
        if not len(words):
            return
        sizes = [(shown == sign).sum().clamp(min=1) for sign in (1, -1)]
        weights = (shown == 1) / sizes[0] + (shown == -1) / sizes[1] * NEGATIVE_WEIGHT
        change = torch.zeros_like(self.metric, requires_grad=True)
        optimiser = torch.optim.LBFGS([change], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            optimiser.zero_grad()
            errors = softplus(-shown * SLOPE * self._excess(words, units, change).T)
            total = (weights * errors).sum() + METRIC_RIDGE * change.square().sum()
            total.backward()
            return total.detach()

        optimiser.step(loss)
        self.metric.copy_(change / METRIC_RATE)

    def ground(self, summaries: torch.Tensor, embeddings: torch.Tensor) -> None:
        """Move the fit toward photos and the words that describe them, as far as they bear it out."""
        units = normalize(summaries, dim=1) - self.origin
        self.fit /= (units @ self.fit).norm(dim=1).mean().clamp(min=1e-9)
        self.fit += _ridge(units, normalize(embeddings - self.centre, dim=1) - units @ self.fit, PHOTO_RIDGE)


def _first_shifts(width: int) -> torch.Tensor:
    """Each sign's shift of a query and of an option, [2, signs, width], along random directions.

    A head starts as a similarity, so signs that answer each other share a direction: the way that a question points
    and an option's place, its subject's place and the way that an option points, and a count and its number.
    """
    generator, corners = torch.Generator().manual_seed(0), centres([2])
    ways, sides, numbers, shown, agreed = normalize(torch.randn(15, width, generator=generator), dim=1).split(
        [2, 2, 5, 4, 2]
    )
    of_query = {
        "shown": shown[:2] * torch.tensor([[1.0], [0.5]]),
        "counts": numbers[1:] - numbers[0] / 2,
        "agreements": agreed * torch.tensor([[1.0], [0.5]]),
        "way": 2 * ways,
        "subject": 2 * sides,
    }
    of_option = {"shown": shown[2:] / 4, "quarters": corners @ ways / 2, "way": sides, "numbers": numbers}
    return torch.stack(
        [
            length * torch.cat([shifts.get(kind, torch.zeros(count, width)) for kind, count in SIGNS.items()])
            for length, shifts in ((QUERY_SHIFT, of_query), (OPTION_SHIFT, of_option))
        ]
    )


def _ridge(inputs: torch.Tensor, targets: torch.Tensor, strength: float) -> torch.Tensor:
    """The matrix of a ridge regression, whose penalty is `strength` times an input's mean sum of squares."""
    gram = inputs.T @ inputs
    penalty = (strength * gram.diagonal().mean()).clamp(min=1e-9)
    return torch.linalg.solve(gram + penalty * torch.eye(len(gram), device=gram.device), inputs.T @ targets)


def _counts(shown: torch.Tensor) -> torch.Tensor:
    """From the chance that each region shows a word, [words, regions], to that of each count, [words, regions + 1]."""
    counts = torch.ones_like(shown[:, :1])
    for chance in shown.split(1, dim=1):
        none = torch.zeros_like(chance)
        counts = torch.cat([counts * (1 - chance), none], dim=1) + torch.cat([none, counts * chance], dim=1)
    return counts
