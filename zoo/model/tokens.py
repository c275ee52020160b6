"""Tokenising users' text so that none of it becomes a control token."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

from zoo.data.requests import MAX_CHARACTERS
from zoo.plugins import WindowError

MARKUP = re.compile(r"<.+>")
UNKNOWN = ("<unk>", "[UNK]")
CACHED_CHARACTERS = 2000
KEPT_VOCABULARIES = 3

Offsets = list[tuple[int, int]]


class Vocabulary:
    """A built tokenizer. Building one of 250,000 pieces takes a second, so the last few are kept."""

    def __init__(self, tokenizer_json: str) -> None:
        self._json = tokenizer_json
        self.tokenizer = self._build()
        self.tokenizer.encode_special_tokens = True
        self.control = {
            index
            for index, token in self.tokenizer.get_added_tokens_decoder().items()
            if (token.special or MARKUP.fullmatch(token.content)) and token.content not in UNKNOWN
        }
        self.trusted = lru_cache(self._trusted)

    def _build(self) -> Any:
        tokenizer = Tokenizer.from_str(self._json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None  # start ids are ours to add, and offsets must not be trimmed
        return tokenizer

    def _trusted(self, text: str) -> list[int]:
        """The ids of a template's own text, in which control tokens count."""
        return self._build().encode(text, add_special_tokens=False).ids

    @cached_property
    def unknown_id(self) -> int | None:
        model = json.loads(self._json)["model"]
        is_unigram = model["type"] == "Unigram"
        return model.get("unk_id") if is_unigram else model["vocab"].get(model.get("unk_token"))


_vocabulary = lru_cache(KEPT_VOCABULARIES)(Vocabulary)


class Tokens:
    """A package's tokenizer, as layouts use it."""

    def __init__(self, tokenizer_json: str) -> None:
        self.json, self.vocabulary = tokenizer_json, _vocabulary(tokenizer_json)
        self._tokenizer, self._control = self.vocabulary.tokenizer, self.vocabulary.control
        self._remembered = lru_cache(maxsize=1 << 16)(self._ids)
        self.trusted = self.vocabulary.trusted

    def ids(self, text: str) -> list[int]:
        """The ids of plain text. The list may be shared, so do not change it."""
        return self._remembered(text) if len(text) <= CACHED_CHARACTERS else self._ids(text)

    def forget(self) -> None:
        self._remembered.cache_clear()

    def _ids(self, text: str) -> list[int]:
        ids = self._encoded(text).ids
        return ids if self._control.isdisjoint(ids) else self.with_offsets(text)[0]

    def _encoded(self, text: str) -> Any:
        if len(text) > MAX_CHARACTERS:
            raise WindowError(f"a text of {len(text):,} characters is past any context window")
        if len(text) > CACHED_CHARACTERS:  # only the batch call lets other threads run meanwhile
            return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return self._tokenizer.encode(text, add_special_tokens=False)

    def with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        """The ids of plain text, and the characters that each covers."""
        encoded = self._encoded(text)
        if self._control.isdisjoint(encoded.ids):
            return encoded.ids, encoded.offsets
        # Some vocabularies hold their control tokens as ordinary pieces: spell those out.
        ids, offsets = [], []
        for token, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            if token not in self._control:
                ids.append(token)
                offsets.append((start, stop))
                continue
            for index in range(start, stop):
                letter = self._tokenizer.encode(text[index], add_special_tokens=False).ids
                letter = [piece for piece in letter if piece not in self._control]
                ids += letter
                offsets += [(index, index + 1)] * len(letter)
        return ids, offsets


def chat_frame(tokenizer: Any, system: str | None = None) -> tuple[str, str] | None:
    """What a transformers tokenizer's chat template writes around one user message, with thinking off."""
    if not tokenizer.chat_template:
        return None
    slot = "\ue000"
    messages = [{"role": "system", "content": system}] if system else []
    text = tokenizer.apply_chat_template(
        [*messages, {"role": "user", "content": slot}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    before, _, after = text.partition(slot)
    return before, after
