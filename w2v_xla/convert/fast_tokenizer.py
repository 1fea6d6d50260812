"""A CTC head's alphabet, as the tokenizer.json of transformers' fast tokenizers."""

from typing import Any

from w2v_xla import storage
from w2v_xla.convert.names import UnusableHead, labels_of, symbols_of_pieces
from w2v_xla.convert.transformers_tokenizer import FAST_FILE, Vocabulary, read_json, reading_tokens_of
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.settings import CtcConfig


def read_fast_vocabulary(folder: str, config: dict[str, Any]) -> Vocabulary:
    """`config` is the folder's config.json."""
    if not storage.is_file(path := storage.join(folder, FAST_FILE)):
        raise UnusableHead(f"it has no {FAST_FILE}. Copy that into its folder")
    outputs, blank = config.get("vocab_size", 10_288), config.get("blank_token_id", 0)
    with reading_tokens_of(FAST_FILE):
        tokenizer = read_json(path)
        vocab = tokenizer["model"]["vocab"]  # A Unigram model lists its pieces with their scores.
        pairs = vocab.items() if isinstance(vocab, dict) else ((text, place) for place, (text, _) in enumerate(vocab))
        tokens = {place: text for text, place in pairs}
        tokens |= {entry["id"]: entry["content"] for entry in tokenizer.get("added_tokens", ())}
        if len(tokens) != outputs or blank not in range(outputs):
            raise UnusableHead(
                f"its config has vocab_size={outputs} and blank_token_id={blank}, and {FAST_FILE} has "
                f"{len(tokens)} tokens. Is that another model's"
            )
        symbols = symbols_of_pieces([tokens[place] for place in range(outputs)], blank)
    return Vocabulary(symbols, [blank], labels_of(symbols, are_phones=False))


def fast_tokenizer_files(config: CtcConfig, processor: str) -> dict[str, Any]:
    """Returns the contents of the tokenizer's files, by name. Its decoder drops the padding token as the blank."""
    tokens, is_of_letters = ["<pad>", *config.symbols], config.labels == "letters"
    if len(set(tokens)) < len(tokens):
        raise W2vError("transformers cannot express this ctc.alphabet: it has a symbol twice, or <pad>.")
    unknown = tokens.index("<unk>") if "<unk>" in tokens else None
    tokenizer: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": None if is_of_letters else {"type": "WhitespaceSplit"},
        "decoder": {"type": "Fuse"} if is_of_letters else None,
        # With equal scores, the fewest tokens win, so a digraph stays whole.
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": [[token, -1.0] for token in tokens]},
    }
    settings = {"tokenizer_class": "ParakeetTokenizer", "processor_class": processor, "pad_token": tokens[BLANK]}
    return {FAST_FILE: tokenizer, "tokenizer_config.json": settings | {"clean_up_tokenization_spaces": False}}
