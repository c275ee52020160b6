"""Starting a projector so that an image looks, to the torso, like the words of its right answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from operator import eq
from statistics import fmean

import torch
from torch.nn.functional import normalize, one_hot

from zoo.data.captions import answer_text
from zoo.data.rows import Row
from zoo.model.alignment import align
from zoo.model.images import ImageEncoder
from zoo.model.tokens import Tokens
from zoo.model.words import OPTION_WORDS, phrases_of
from zoo.plugins import Torso
from zoo.plugins.questions import as_text

MIN_EXAMPLES, MAX_EXAMPLES = 8, 4000


def _described(rows: Sequence[Row]) -> list[tuple[Row, str]]:
    """Pair rows with words for their image: right choices, or failing those, questions whose answer is yes."""
    single = [row for row in rows if len(row.images) == 1 and not row.kl_only]
    described = [(row, answer_text(row)) for row in single if row.question.kind.has_named_classes]
    if len(described) < len(single) / 10:
        described += [
            (r, as_text(r.question.instructions)) for r in single if r.question.type == "noul" and r.gold
        ]
    return described[:MAX_EXAMPLES]


def can_fit(rows: Sequence[Row]) -> bool:
    """Tell whether the rows hold enough different descriptions to fit a projector to."""
    texts = [text for _, text in _described(rows)]
    return len(texts) >= MIN_EXAMPLES and len(set(texts)) > 1


def _naming(rows: Sequence[Row], summaries: torch.Tensor) -> list[int]:
    """The indices of the rows whose question asks what their image shows, and not where, or how many.

    The answers to such a question follow from the images' `summaries`, [rows, width]: a ridge regression on its
    other rows gets each row right well above chance. Fitted to any other question, a projector would only learn the
    training rows' answers by heart, and the torso to trust it.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.question.kind.has_named_classes:
            groups[as_text(row.question.instructions)].append(index)
    kept = []
    for indices in (group for group in groups.values() if len(group) >= MIN_EXAMPLES):
        columns: dict[str, int] = {}
        offered = [
            [columns.setdefault(t, len(columns)) for t in rows[n].question.option_texts] for n in indices
        ]
        golds = [options[rows[n].gold] for n, options in zip(indices, offered, strict=True)]
        inputs, targets = summaries[indices], one_hot(torch.tensor(golds), len(columns)).float()
        gram = inputs.T @ inputs
        solved = torch.linalg.solve(gram + (gram.diagonal().mean() + 1e-9) * torch.eye(len(gram)), inputs.T)
        own_weight = (inputs * solved.T).sum(dim=1, keepdim=True)
        left_out = inputs @ (solved @ targets) - own_weight * targets
        picks = (
            options[int(scores[options].argmax())] for scores, options in zip(left_out, offered, strict=True)
        )
        accuracy, chance = fmean(map(eq, picks, golds)), fmean(1 / len(options) for options in offered)
        if accuracy - chance > max((1 - chance) / 3, 3 * math.sqrt(chance * (1 - chance) / len(indices))):
            kept += indices
    return sorted(kept)


def _refine(image_encoder: ImageEncoder, rows: Sequence[Row]) -> list[Row]:
    """Fit the matching of words to the rows that name what their image shows, and return those."""
    single = [row for row in rows if len(row.images) == 1 and not row.kl_only]
    single = sorted(single, key=lambda row: not row.question.kind.has_named_classes)[:MAX_EXAMPLES]
    if len(single) < MIN_EXAMPLES:
        return []
    images = [image_encoder.encode(row.images)[0] for row in single]
    naming = _naming(single, normalize(torch.stack([image.values[0].float() for image in images]), dim=1))
    rivals: dict[str, set[str]] = defaultdict(set)
    for texts in {tuple(single[index].question.option_texts) for index in naming}:
        for text in texts:
            rivals[text].update(texts)
    # A word that several options share, such as "a", belongs to none.
    spread = Counter(word for text in rivals for word in {*islice(phrases_of(text), OPTION_WORDS)})
    words = [
        (word, text)
        for text in sorted(rivals)
        for word in islice(phrases_of(text), OPTION_WORDS)
        if spread[word] == 1
    ]
    signs = {
        answer: torch.tensor([1.0 if text == answer else -float(text in rivals[answer]) for _, text in words])
        for answer in rivals
    }
    shown, vectors = torch.zeros(len(single), len(words)), torch.zeros(0)
    for index in naming:
        shown[index] = signs[single[index].question.option_texts[single[index].gold]]
    if words:
        vectors = torch.from_numpy(image_encoder.vectors([phrase for word, _ in words for phrase in word]))
        vectors = vectors.unflatten(0, (-1, 2))
    image_encoder.eyes.refine(image_encoder.projector, images, vectors, shown)
    return [single[index] for index in naming]


@torch.no_grad()
def ground(image_encoder: ImageEncoder, torso: Torso, tokens: Tokens, rows: Sequence[Row]) -> bool:
    """Fit the projector to the tower's text side and to the rows, and return whether the second could be done."""
    if image_encoder.has_text:
        align(image_encoder, torso, tokens)
        rows = _refine(image_encoder, rows)
    described = [(row, ids) for row, text in _described(rows) if (ids := tokens.ids(" " + text))]
    if image_encoder.projector is None or not can_fit(rows) or len({tuple(ids) for _, ids in described}) < 2:
        return False
    # Words that most descriptions share, such as "a", say little about any one image.
    spread = Counter(token for _, ids in described for token in set(ids))
    table, means, words = torso.model.get_input_embeddings(), [], []
    for _, ids in described:
        weights = torch.tensor([math.log((1 + len(described)) / spread[token]) for token in ids])
        words.append(table(torch.tensor(ids, device=torso.device)).float().cpu())
        means.append(weights @ words[-1] / weights.sum())
    centre = torch.stack(means).mean(dim=0)
    radius = (torch.cat(words) - centre).norm(dim=1).mean()
    targets = centre + radius * normalize(torch.stack(means) - centre, dim=1)
    features = (image_encoder.encode(row.images)[0] for row, _ in described)
    image_encoder.eyes.start(image_encoder.projector, zip(features, targets, strict=True))
    return True
