"""Recognizes tiers that are named after a language that speech is commonly translated into."""

import functools
import re
import unicodedata

# Tier names are looked up in these languages, and in the language's own.
_NAMING_LOCALES = ("ar", "de", "en", "es", "fr", "id", "it", "nl", "pt", "ru", "zh")
_CODE = re.compile(r"([a-z]{2,3}|[A-Z]{2,3}|[A-Z][a-z]|Eng)(?:[\W\d_].*)?")  # Ben is a speaker, and ben is Bengali.


def is_translation_language(tier_kind: str) -> bool:
    """Return whether `tier_kind` has the ISO 639 code or the name of a country's main official language."""
    if (match := _CODE.fullmatch(tier_kind)) and match[1].lower() in _load_codes():
        return True
    words = _split_words(tier_kind)
    phrases = {" ".join(words[start : start + count]) for start in range(len(words)) for count in (1, 2)}
    return not phrases.isdisjoint(_load_names())


@functools.cache
def _load_languages() -> frozenset[str]:
    from babel.core import get_global
    from babel.languages import get_official_languages

    by_speaker_count = (get_official_languages(each, de_facto=True) for each in get_global("territory_languages"))
    return frozenset(codes[0].partition("_")[0] for codes in by_speaker_count if codes)


@functools.cache
def _load_codes() -> frozenset[str]:
    from babel.core import get_global

    languages, aliases = _load_languages(), get_global("language_aliases")
    return languages | {alias for alias, code in aliases.items() if code.partition("_")[0] in languages}


@functools.cache
def _load_names() -> frozenset[str]:
    from babel import localedata

    def load_locale_names(locale: str) -> dict[str, str]:
        return localedata.load(locale, merge_inherited=False).get("languages", {})

    languages = _load_languages()
    names = [name for each in _NAMING_LOCALES for code, name in load_locale_names(each).items() if code in languages]
    names += (load_locale_names(code).get(code, "") for code in languages if localedata.exists(code))
    return frozenset(" ".join(_split_words(name)) for name in names) - {""}


def _split_words(name: str) -> list[str]:
    """Return the words of `name` in lower case and without accents."""
    spaced = unicodedata.normalize("NFKD", re.sub("(?<=[a-z])(?=[A-Z])", " ", name)).casefold()
    return re.findall(r"[^\W\d_]+", "".join(each for each in spaced if unicodedata.category(each)[0] != "M"))
