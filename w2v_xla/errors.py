"""Errors that the commands print as a message, without a traceback."""

import difflib
import shlex
from collections.abc import Iterable, Sequence

EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the same command will continue the work.


class W2vError(Exception):
    """Reports something that the user can put right. The message names the cause and the fix."""

    exit_status = 2


class RunFailed(W2vError):
    """Reports a fault of the machine, the storage or the training, on sound input. Checkpoints are intact."""

    exit_status = 1


class RunStopped(RunFailed):
    """Every process of a run raises this failure at the same point, so they can wait for each other."""


def is_out_of_memory(error: BaseException) -> bool:
    """Tells by the message: only CUDA has a type for it, and torch_xla raises its compiler's refusals as ValueError."""
    phrases = ("out of memory", "can't allocate memory", "resource_exhausted", "unlikely to have enough memory")
    has_phrase = isinstance(error, RuntimeError | ValueError) and any(each in str(error).lower() for each in phrases)
    return has_phrase or isinstance(error, MemoryError)


def in_one_line(error: BaseException) -> str:
    """Shortens a library's error for a message of ours."""
    text = " ".join(str(error).strip().partition("\n\n")[0].split()).rstrip(".")
    return f"{type(error).__name__}: {text[:300]}"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)


def first_few(items: Sequence[str], count: int = 3) -> str:
    return ", ".join(items[:count]) + (f" and {len(items) - count:,} more" if len(items) > count else "")


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def shell(path: str) -> str:
    """Quotes `path` as one argument of a command that the user may copy."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
