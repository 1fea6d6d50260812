"""A CTC head's alphabet, as the JSON files of transformers' tokenizer."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from w2v_xla import storage
from w2v_xla.convert.names import WORD_END, UnusableHead, exported_symbols, labels_of
from w2v_xla.errors import W2vError, first_few
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.settings import CtcConfig

_CTC_FILES = ("vocab.json", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json")
FAST_FILE = "tokenizer.json"
FILES = (*_CTC_FILES, FAST_FILE)
LANGUAGE = "w2v_xla_language"  # The key under which a config, once read, has the LANG of MODEL:LANG.
_LETTER_TOKENIZER, _PHONE_TOKENIZER = "Wav2Vec2CTCTokenizer", "Wav2Vec2PhonemeCTCTokenizer"


class Vocabulary(NamedTuple):
    symbols: list[str]  # for each of the head's outputs there
    blanks: list[int]  # those that one of the files takes for the blank, the tokenizer's first
    labels: str

    def alphabet(self, blank: int) -> list[str]:
        """Returns the symbols after the blank. A padding token that is not the blank is never written."""
        symbols, pad = list(self.symbols), self.blanks[0]
        symbols[pad] = symbols[blank] if symbols[blank] == "<s>" else f"<unused{pad}>"
        return symbols[:blank] + symbols[blank + 1 :]


def read_vocabulary(folder: str, config: dict[str, Any]) -> Vocabulary:
    """`config` is the folder's config.json. Its LANGUAGE chooses among the languages of a vocabulary."""
    with reading_tokens_of(FILES[0]):
        return _vocabulary(folder, config)


@contextlib.contextmanager
def reading_tokens_of(file: str) -> Iterator[None]:
    """Turns whatever a tokenizer's malformed files raise into UnusableHead."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UnusableHead(f"{file} does not give a token for each output ({error!r}). Mend it") from None
    except W2vError as error:
        raise UnusableHead(str(error).rstrip(".")) from None


def _vocabulary(folder: str, config: dict[str, Any]) -> Vocabulary:
    paths = [storage.join(folder, name) for name in _CTC_FILES]
    vocab, added, special, settings = (read_json(path) if storage.is_file(path) else {} for path in paths)
    settings = special | settings
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class") or _LETTER_TOKENIZER
    if not vocab or kind not in (_LETTER_TOKENIZER, _PHONE_TOKENIZER, "Wav2Vec2Tokenizer"):
        raise UnusableHead(
            f"its tokenizer is a {kind}" if vocab else f"it has no {FILES[0]}. Copy that into its folder"
        )

    def token(name: str, default: str) -> str:
        value = settings.get(name) or default
        return value["content"] if isinstance(value, dict) else value

    outputs = config.get("vocab_size", 32)
    if all(isinstance(each, dict) for each in vocab.values()):
        if (language := config.get(LANGUAGE) or settings.get("target_lang")) not in vocab:
            raise UnusableHead(
                f"{FILES[0]} has {first_few(sorted(vocab))}. Choose a language, as in MODEL:{min(vocab)}"
            )
        if language != settings.get("target_lang"):  # The added tokens have the numbers of that one.
            added, settings = {}, settings | {"added_tokens_decoder": {}}
        vocab = vocab[language]
    elif config.get(LANGUAGE) not in (None, settings.get("target_lang")):
        raise UnusableHead(f"{FILES[0]} has one alphabet, and not one for each language. Leave out :{config[LANGUAGE]}")
    if odd := [text for text, place in (added | vocab).items() if type(place) is not int or place < 0]:
        raise UnusableHead(
            f"in {FILES[0]}, {odd[0]!r} must have the number of an output, not {(added | vocab)[odd[0]]!r}"
        )
    if len(set(vocab.values())) < len(vocab):
        raise UnusableHead(f"in {FILES[0]}, two tokens have one number. Give each its own")
    tokens = {int(place): entry["content"] for place, entry in settings.get("added_tokens_decoder", {}).items()}
    tokens |= {place: text for text, place in (added | vocab).items()}
    if beyond := [text for place, text in tokens.items() if place >= outputs and not text.startswith(("<", "["))]:
        raise UnusableHead(f"its head has {outputs} outputs, too few for {beyond[0]!r}. Is {FILES[0]} another model's")
    symbols = [tokens.get(place) or f"<unused{place}>" for place in range(outputs)]
    pad, delimiter = token("pad_token", "<pad>"), token("word_delimiter_token", WORD_END * (kind != _PHONE_TOKENIZER))
    trained = config.get("pad_token_id", None if pad in symbols else 0)
    # A model from fairseq keeps that one's order, where <s> comes first and is the blank.
    blanks = [symbols.index(pad) if pad in symbols else None, trained, 0 if symbols[0] == "<s>" else None]
    symbols = [
        SPACE if each == delimiter else each.lower() if settings.get("do_lower_case") else each for each in symbols
    ]
    return Vocabulary(
        symbols,
        [blank for blank in dict.fromkeys(blanks) if blank is not None and 0 <= blank < outputs] or [0],
        labels_of(symbols, are_phones=kind == _PHONE_TOKENIZER),
    )


def tokenizer_files(config: CtcConfig, processor: str) -> dict[str, Any]:
    """Returns the contents of the tokenizer's files, by name."""
    tokens, is_of_letters = ["<pad>", *exported_symbols(config)], config.labels == "letters"
    settings = {
        "tokenizer_class": _LETTER_TOKENIZER if is_of_letters else _PHONE_TOKENIZER,
        "processor_class": processor,
        "pad_token": tokens[0],
        "word_delimiter_token": WORD_END if is_of_letters or SPACE in config.symbols else None,
        "unk_token": "[UNK]" if "[UNK]" in tokens else "<unk>",
        "bos_token": None,
        "eos_token": None,
        "clean_up_tokenization_spaces": False,
    }
    settings |= {} if is_of_letters else {"do_phonemize": False}
    return {"vocab.json": {token: place for place, token in enumerate(tokens)}, "tokenizer_config.json": settings}


def read_json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise W2vError(f"{path} is not a JSON object ({error}).") from None
