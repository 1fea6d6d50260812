"""Finds the markup in a transcript that stands for speech, which the normalised text would then lack."""

import functools
from collections.abc import Callable, Iterable

import regex

from w2v_xla.data.manifests.placeholders import UNTRANSCRIBED_SPEECH
from w2v_xla.objectives.ctc.normaliser import TAG
from w2v_xla.objectives.ctc.settings import CtcConfig

_WORD = regex.compile(r"[\p{L}\p{M}'\u2019_-]+")
# A word that describes a sound: by its start, or as a whole where other words start like it.
_EVENT = regex.compile(
    r"(?i)(laugh|chuckl|giggl|nois|mus[iy]|m\u00fasic|cough|breath|applau|aplau|cheer|silen|pause|click|smack|sneez|"
    r"sniff|throat|background|static|beep|rire|bruit|lach|ger\u00e4usch|risa|ruido|"
    r"(sigh|sound|door|phone|ring|bark|speaker|unk|unknown)(s|ing|ed)?\b)"
)
_FUNCTION_WORD = regex.compile(r"(?i)an?|the|i|you|s?he|it|we|they|me|us|my|your|his|her|our|their|this|that|no|what")


class SpeechMarkup:
    """Checks the transcripts of one corpus. `get_texts` yields them all, and is called at most once."""

    def __init__(self, config: CtcConfig, get_texts: Callable[[], Iterable[str]]):
        self._config, self._get_texts = config, get_texts

    def find_mismatch(self, text: str) -> str | None:
        """Return the reason why `text`, once normalised, does not have all the speech of its clip, or None."""
        if self._config.labels == "symbols":
            return None
        if (marker := UNTRANSCRIBED_SPEECH.search(text)) and marker[0][0] not in self._config.keep:
            return f"its transcript has {marker[0]} in place of speech. Transcribe that, or cut it out of the clip"
        if "[" in text and "[" not in self._config.keep and any(map(self._is_speech, TAG.findall(text))):
            fix = "Remove the brackets if they are spoken, or write a sound as one tag, such as [door_slam]"
            return f"its transcript has words in square brackets, which would be dropped. {fix}"
        return None

    def _is_speech(self, tag: str) -> bool:
        """A single word is speech if the corpus also has it outside brackets."""
        if tag[0] != "[" or not tag[1:].lstrip()[0].isalpha():
            return False
        words = _WORD.findall(tag)
        others = [word for word in words if not _EVENT.match(word)]
        if len(others) < min(2, len(words)) and not any(map(_FUNCTION_WORD.fullmatch, others)):
            return False  # a sound with at most one modifier, as in [dog barking]
        return len(words) > 1 or (len(words[0]) > 1 and words[0] in self._vocabulary)

    @functools.cached_property
    def _vocabulary(self) -> set[str]:
        return {word for text in self._get_texts() for word in _WORD.findall(TAG.sub(" ", text))}
