"""Puts a transcript in the form that is trained on and scored."""

import unicodedata
from collections import Counter

import regex

from w2v_xla.objectives.ctc.settings import CtcConfig

SPACE = " "
# The scripts that are written without spaces: Chinese and Japanese, Thai and its neighbours, Tibetan and Yi.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Tibetan}\p{Yi}]")
# Control characters, and marks of layout and direction. The joiners stay: in Persian and Sinhala they are spelling.
_UNSEEN = regex.compile(r"[\0-\x08\x0e-\x1b\x7f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# Editors curl these unasked, so a corpus tends to have both kinds.
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

# The classes are those of Unicode's word boundaries, UAX 29.
_LETTER, _ACCENTS = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*"
_EITHER = r"\p{WB=MidNumLet}\p{WB=Single_Quote}"
_APOSTROPHE, _ANY_LETTER = "['\u2018\u2019]", r"[\p{L}\p{M}]"
_PART_OF_A_WORD = (
    r"\p{WB=ALetter}",
    rf"(?<={_LETTER}{_ACCENTS})[\p{{WB=MidLetter}}{_EITHER}](?={_LETTER})",
    rf"(?<=\p{{WB=Numeric}})[\p{{WB=MidNum}}{_EITHER}](?=\p{{WB=Numeric}})",
    r"(?<=\p{WB=Hebrew_Letter})\p{WB=Double_Quote}(?=\p{WB=Hebrew_Letter})",
    rf"(?<={_ANY_LETTER})\p{{WB=ExtendNumLet}}(?={_ANY_LETTER})",
    # UAX 29 leaves an apostrophe at a word's edge to each language, and in many it is a letter.
    rf"(?<={_ANY_LETTER}){_APOSTROPHE}|{_APOSTROPHE}(?={_ANY_LETTER})",
)
_PUNCTUATION = regex.compile(rf"(?=\p{{P}})(?!{'|'.join(_PART_OF_A_WORD)}).")
_QUOTATION = regex.compile(
    rf"(?<!{_ANY_LETTER})(['\u2018\u201a])(?=\S)(.{{1,500}}?)(?<=\S)({_APOSTROPHE})(?!{_ANY_LETTER})", regex.S
)
TAG = regex.compile(rf"(?<!{_LETTER})(?:<[^<>\s]{{1,40}}>|\[[^\[\]]{{1,40}}\])(?!{_LETTER})")

# Unicode's SpecialCasing has Turkish and Azerbaijani. Crimean Tatar and Gagauz are written with the same two i's.
_TWO_IS = regex.compile(r"(?i)(tr|tur|turkish|türkçe|az|aze|azj|azerbaijani|crh|gag)(?!\p{L})")


def has_dotless_i(language: str | None) -> bool:
    return _TWO_IS.match(language or "") is not None


def lower_case(text: str, language: str | None) -> str:
    """Python alone would make U+0130 an i and a second dot."""
    return (text.replace("I", "\u0131") if has_dotless_i(language) else text).replace("\u0130", "i").lower()


def normalised(
    text: str | None, config: CtcConfig, language: str | None = None, dropped: Counter[str] | None = None
) -> str:
    """Returns the text in Unicode's composed form, with one space between words. It counts what it has `dropped`."""
    if config.text_rules == 2:
        return _as_release_2(text or "", config.plain_text)
    keep = config.keep + ("'\u2018\u2019" if "'" in config.keep.translate(_STRAIGHT) else "")

    def drop(found: str, instead: str = SPACE) -> str:
        if found[0] in keep:
            return found
        if dropped is not None:
            dropped[found] += 1
        return instead

    text = unicodedata.normalize("NFC", _UNSEEN.sub(lambda match: drop(match[0], ""), text or ""))
    if config.labels == "symbols":
        return SPACE.join(text.split())
    text = TAG.sub(lambda match: drop(match[0]), text)
    if config.lowers:
        text = lower_case(text, config.language or language)
    if config.drops_punctuation:
        text = _QUOTATION.sub(lambda match: drop(match[1]) + match[2] + drop(match[3]), text)
        text = _PUNCTUATION.sub(lambda match: drop(match[0]), text)
    return SPACE.join(unicodedata.normalize("NFC", text.translate(_STRAIGHT)).split())


def _as_release_2(text: str, plain: bool) -> str:
    text = _UNSEEN.sub("", text).translate(_STRAIGHT)
    if plain:
        spaced = (SPACE if each != "'" and unicodedata.category(each)[0] == "P" else each for each in text.lower())
        text = SPACE.join(word.strip("'") for word in "".join(spaced).split())
    return SPACE.join(unicodedata.normalize("NFC", text).split())
