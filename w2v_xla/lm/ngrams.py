"""Opens ARPA and KenLM files for the library that searches with them."""

import contextlib
import itertools
import mmap
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from w2v_xla import storage
from w2v_xla.data.manifests.rows import bad_line
from w2v_xla.errors import W2vError

UNKNOWN, START, END = RESERVED = ("<unk>", "<s>", "</s>")
NOT_UTF_8 = re.compile("[\ud800-\udfff]")  # what storage.open_text makes of such bytes
_BINARY, _WORD_COUNT = b"mmap lm http://kheafield.com/code", slice(108, 116)  # in a binary file's header
_DATA = re.compile(r"^\s*\\data\\\s*$", re.M)
_NEVER = -20  # Tools write a log10 of -99 or -100 for what cannot occur.


class Ngrams(NamedTuple):
    source: str  # as the user named it
    file: Path  # that KenLM can load
    words: list[str]


def library() -> Any:
    try:
        import ctc_beam_decoder
    except ImportError:
        raise W2vError("A language model needs a beam search. Install it with: pip install '.[lm]'") from None
    return ctc_beam_decoder


def holds_ngrams(path: str) -> bool:
    if _is_binary(path):
        return True
    with storage.open_text(path) as file:
        return _DATA.search(file.read(1 << 16)) is not None


@contextlib.contextmanager
def open_ngrams(path: str) -> Iterator[Ngrams]:
    """Gives a local file in which unknown words are possible. It lasts as long as the block."""
    if not holds_ngrams(path):
        raise W2vError(f"{path} is not an ARPA file or a binary one of KenLM. To make one from text, use w2v-lm.")
    with tempfile.TemporaryDirectory(prefix="w2v-") as scratch:
        if _is_binary(path):
            ngrams = _open_binary(path, Path(scratch, "lm.bin"))
        else:
            copy = Path(scratch, "lm.arpa")
            with storage.open_text(path) as text, open(copy, "w", encoding="utf-8", errors="surrogateescape") as out:
                ngrams = Ngrams(path, copy, _copy_arpa(text, out, path))
        # A model of text from the web may have a few stray bytes.
        if 1000 * sum(map(bool, map(NOT_UTF_8.search, ngrams.words))) > len(ngrams.words):
            raise W2vError(f"The words of {path} are not UTF-8. Save its ARPA file as UTF-8.")
        yield ngrams._replace(words=[word for word in ngrams.words if word.lower() not in RESERVED])


def decoder(ngrams: Ngrams, labels: list[str], words: list[str], alpha: float, beta: float, unknown: float) -> Any:
    try:
        with _without_stderr():
            return library().build_ctcdecoder(labels, ngrams.file, words, alpha, beta, unknown)
    except ValueError as error:
        cause = _cause(str(error), ngrams.file)
        raise W2vError(
            f"KenLM cannot read {ngrams.source}: {cause}. It takes whole files of order 2 to 6, with tabs "
            "between an ARPA file's columns. Copy it again, or make one with w2v-lm."
        ) from None


def _cause(error: str, file: Path) -> str:
    """Shortens KenLM's error, which starts with a place in its source code, and quotes the line that it is about."""
    if "`index == 0" in error:  # The library cuts this one off before its explanation.
        return "it is cut short, or an n-gram has a word that the 1-grams lack"
    cause, _, place = re.sub(r"(?s).* threw \w+( because `.*?')?\.", "", error).partition(" Byte: ")
    cause = " ".join(re.sub(r" at byte \d+", "", cause).split()).rstrip(".")
    if not place.strip().isdigit():
        return cause
    with open(file, "rb") as stored, mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ) as content:
        content.seek(content.rfind(b"\n", 0, int(place) - 1) + 1)
        return f"{cause}, near {content.readline()[:100].decode(errors='replace')!r}"


def _copy_arpa(text: IO[str], out: IO[str], path: str) -> list[str]:
    """Returns the words. KenLM would all but forbid any other if <unk> had no probability, so it gets the rarest's."""
    numbered = ((number, line.strip(" \t\n")) for number, line in enumerate(text, start=1))
    lines = itertools.dropwhile(lambda each: each[1] != "\\data\\", numbered)
    header = "\n".join(line for _, line in itertools.takewhile(lambda each: each[1] != "\\1-grams:", lines) if line)
    unigrams, line, entry_count = {}, "", 0
    for number, line in lines:
        if line.startswith("\\"):
            break
        if match := re.fullmatch(r"(-?\d*\.?\d+(?:[eE][-+]?\d+)?|-inf)\t([^ \t]+)(\t\S+)?", line):
            # Of a repeated word the last entry counts. A common fix for pyctcdecode inserts a copy of <s> as </s>.
            unigrams[match[2]] = float(match[1]), match[3] or ""
            entry_count += 1
        elif line:
            raise bad_line(path, number, f"expected a log-probability, a tab and a word; got {line[:60]!r}")
    if not (stated := re.search(r"ngram +1 *= *(\d+)", header)) or int(stated[1]) != entry_count:
        raise W2vError(f"{path} lists {entry_count:,} words, and its header does not say so. Copy it again.")
    unknown = next((word for word in (UNKNOWN, UNKNOWN.upper()) if word in unigrams), UNKNOWN)
    score, backoff = unigrams.get(unknown, (_NEVER, ""))
    if score <= _NEVER:
        unigrams[unknown] = min((score for score, _ in unigrams.values() if score > _NEVER), default=0), backoff
    out.write(f"{header.replace(stated[0], f'ngram 1={len(unigrams)}')}\n\n\\1-grams:\n")
    out.writelines(f"{score}\t{word}{backoff}\n" for word, (score, backoff) in unigrams.items())
    out.write(f"\n{line}\n")
    shutil.copyfileobj(text, out)
    return list(unigrams)


def _is_binary(path: str) -> bool:
    with storage.open_binary(path) as file:
        return file.read(len(_BINARY)) == _BINARY


def _open_binary(path: str, scratch: Path) -> Ngrams:
    if storage.is_url(path):
        with storage.open_binary(path) as remote, open(scratch, "wb") as out, storage.client_errors(path):
            shutil.copyfileobj(remote, out)
    else:
        scratch.symlink_to(storage.absolute(path))
    with open(scratch, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"<unk>\0")  # The file ends with its words, and this is the first.
        words = content[start:].decode(errors="surrogateescape").split("\0")[:-1]
        stated = int.from_bytes(content[_WORD_COUNT], "little")
    if start < 0 or len(words) < stated:
        raise W2vError(f"{path} does not end with its words. Copy it again, or run build_binary without -v.")
    ngrams = Ngrams(path, scratch, words)
    ((*_, score),) = decoder(ngrams, ["", "\U0010fffd"], [], 1 / np.log(10), 0, 0).decode_beams(np.array([[-99, 0]]))
    if score <= 2 * _NEVER:
        raise W2vError(
            f"{path} gives unknown words no probability, so they could never be written. Give its ARPA file, or "
            "convert that again with build_binary -u -6."
        )
    return ngrams


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Hides KenLM's progress bar and advice, which it writes to the descriptor itself."""
    sys.stderr.flush()
    console = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(console, 2)
        os.close(console)
