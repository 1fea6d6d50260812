"""The provenance of an output file, and the hashes by which its utterance texts are recognized."""

import base64
import functools
import hashlib
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

_HASH_BYTES, _HASH_LENGTH = 6, 8  # The length is in base64.
_SEPARATORS = regex.compile(r"\s+|[^\P{P}'\u2019]+")  # An apostrophe is a letter in many orthographies.

type TextMatcher = Callable[[str], bool]


class Provenance(NamedTuple):
    """Describes how a command made a file."""

    text_source: str | None = None  # "model" or "aligner", for a file of transcripts
    cache_key: str | None = None  # Equal keys mean that one file is a recomputation of the other.
    recording: str | None = None  # the absolute path of the recording that a draft transcribes
    texts: Iterable[str] = ()  # its utterances, cues and words


@dataclass(frozen=True)
class OutputInfo:
    command: str
    is_edited: bool  # The bytes differ from those that `command` wrote.
    text_source: str | None = None
    cache_key: str | None = None
    recording: str | None = None
    text_matcher: TextMatcher = field(default=lambda text: False, compare=False, repr=False)

    def has_original_text(self, text: str) -> bool:
        """Return whether `command` wrote `text` as an utterance, cue or word, once both are normalized."""
        return self.text_matcher(text)


def normalize_text(text: str) -> str:
    """Remove what changes without a correction of the words: whitespace, Unicode form, case and punctuation."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFC", text).casefold())


def hash_texts(texts: Iterable[str]) -> str:
    """Return the concatenated hashes of the distinct `texts`."""
    return "".join(sorted({_hash_text(text) for text in texts if text.strip()}))


def build_text_matcher(text_hashes: str) -> TextMatcher:
    """Return a membership test for the texts that `hash_texts` was given."""

    @functools.cache
    def split_hashes() -> set[str]:
        return {text_hashes[start : start + _HASH_LENGTH] for start in range(0, len(text_hashes), _HASH_LENGTH)}

    return lambda text: _hash_text(text) in split_hashes()


def _hash_text(text: str) -> str:
    encoded = normalize_text(text).encode(errors="backslashreplace")
    return base64.b64encode(hashlib.blake2b(encoded, digest_size=_HASH_BYTES).digest()).decode()
