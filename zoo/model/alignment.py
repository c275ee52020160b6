"""Aligning a projector with no photos: a fit between a tower's text side and a torso, made once for the pair."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from zoo.chunking import chunks
from zoo.model.images import ImageEncoder
from zoo.model.seeing import PHRASES_AT_ONCE
from zoo.model.tokens import Tokens
from zoo.plugins import InputError, Torso
from zoo.plugins.tensors import read_tensors, snapshot
from zoo.progress import progress
from zoo.store import Artifact

WORDS, PAIRS = 896, 128
"""How many words, and phrases of two words, the fit is made from. Each takes a pass of the text side."""
FIT = "projector.safetensors"


def vocabulary_phrases(tokens: Tokens) -> list[str]:
    """A fixed draw from a tokenizer's whole vocabulary, in which whole lower-case words come first."""
    tokenizer = tokens.vocabulary.tokenizer
    pieces = tokenizer.decode_batch([[index] for index in range(tokenizer.get_vocab_size())])
    spelt = {piece.strip() for piece in pieces if piece.strip().isalpha()}
    rng = random.Random(0)
    words = rng.sample(sorted(spelt), len(spelt))
    words.sort(key=lambda word: not (len(word) > 2 and word.islower() and len(tokens.ids(f" {word}")) == 1))
    if len(words) < 2:
        raise InputError("the base's vocabulary has no words to align a tower with")
    drawn = words[: WORDS + 2 * PAIRS]
    return drawn[:WORDS] + [" ".join(rng.sample(drawn, 2)) for _ in range(min(PAIRS, len(drawn)))]


@torch.no_grad()
def align(image_encoder: ImageEncoder, torso: Torso, tokens: Tokens) -> None:
    """Give a fresh projector the stored fit of its tower and torso, which is made now if need be."""
    projector, table = image_encoder.projector, torso.model.get_input_embeddings()
    assert projector, "a tower with a text side is a graft"

    def embed(phrase: str) -> torch.Tensor:
        return table(torch.tensor(tokens.ids(f" {phrase}"), device=torso.device)).float().mean(dim=0)

    def read(phrases: Sequence[str]) -> torch.Tensor:
        title, parts = f"{image_encoder.spec.name}: aligning with {image_encoder.base.name}, once", []
        with image_encoder.storing(()), progress(title, len(phrases)) as advance:
            for some in chunks(phrases, PHRASES_AT_ONCE):
                parts.append(torch.from_numpy(image_encoder.vectors(some)))
                advance(len(some))
        return torch.cat(parts).to(torso.device)

    def fit(folder: Path) -> None:
        image_encoder.eyes.align(projector, vocabulary_phrases(tokens), read, embed)
        save_file(snapshot(projector), folder / FIT)

    step = Artifact.of("alignment", tower=image_encoder.tower_identity, base=image_encoder.base.identity)
    step.run(fit)
    projector.load_state_dict(read_tensors(step.folder / FIT))
