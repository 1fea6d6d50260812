"""What all commands share: logging, exit statuses, and errors without a traceback."""

import argparse
import contextlib
import errno
import functools
import io
import json
import logging
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

import w2v_xla
from w2v_xla import storage
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.config.presets import presets
from w2v_xla.config.schema import DEVICES
from w2v_xla.convert import MODEL_KINDS
from w2v_xla.errors import EXIT_INTERRUPTED, RunFailed, W2vError, is_out_of_memory, printable

# The errors of the system that mean a wrong path. The others are faults of the machine or the storage.
_BAD_PATH = (*storage.NOT_THERE, errno.EISDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.EROFS)

Arguments = Sequence[str] | None

# The config key that each of these flags sets.
_FLAG_KEYS = {"--device": "device", "--init-from": "init_from", "--precision": "train.precision"}


class StrictArgumentParser(argparse.ArgumentParser):
    """An ArgumentParser that rejects two values for one flag or config key, where argparse would keep the last.

    Declare a repeatable flag with `action="append"`.
    """

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.flag_values: dict[str, Any] = {}  # by flag name; a parser parses one command line
        for name in (None, "store"):
            self.register("action", name, _StoreOnce)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._validate_overrides(super().parse_args(args, namespace))

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._validate_overrides(super().parse_intermixed_args(args, namespace))

    def _validate_overrides(self, namespace: argparse.Namespace) -> argparse.Namespace:
        """Exit with an error if two `key=value` arguments, or one and its flag, give a key different values."""
        flags = [(key, flag, self.flag_values[flag]) for flag, key in _FLAG_KEYS.items() if flag in self.flag_values]
        seen = {key: (value, f"{flag} {value}") for key, flag, value in flags}
        for action in self._get_positional_actions():  # Some commands take settings among their paths.
            for argument in getattr(namespace, action.dest) if action.nargs in ("*", "+") else ():
                key, _, value = argument.lstrip("+").partition("=")
                if action.dest == "overrides" or key in ARCHITECTURE_KEYS or re.fullmatch(r"ctc\.\w+", key):
                    first_value, first_argument = seen.setdefault(key, (value, argument))
                    if value != first_value:
                        self.error(f"{key} has two values: {first_argument} and {argument}. Remove one.")
        return namespace


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self.option_strings and (first := parser.flag_values.setdefault(self.option_strings[-1], values)) != values:
            raise argparse.ArgumentError(self, f"takes one value, but was given {first!r} and {values!r}. Remove one.")
        setattr(namespace, self.dest, values)


class _ConsoleHandler(logging.Handler):
    """Writes above a progress bar, if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # Ctrl-C ends a `| tee` at once, while the run still has to save.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def command(run: Callable[[Arguments], int | None]) -> Callable[..., int]:
    @functools.wraps(run)
    def main(argv: Arguments = None) -> int:
        log, handler = logging.getLogger("w2v_xla"), _ConsoleHandler()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        log.propagate = False  # torch_xla gives the root logger a handler of its own.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # A name need not be in the terminal's script.
        try:
            return run(argv) or 0
        except W2vError as error:
            log.error(error)
            return error.exit_status
        except OSError as error:
            if isinstance(error, BrokenPipeError) and _reader_has_left():  # As in `w2v-transcribe ... | head`.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
                return 128 + signal.SIGPIPE
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            full = error.errno in storage.DISK_FULL
            log.error(f"{cause}." + " Free some space, and run the same command again." * full)
            return W2vError.exit_status if error.errno in _BAD_PATH else RunFailed.exit_status
        except (RuntimeError, ValueError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            log.error("Out of memory. Use a device with more; for w2v-eval, lower train.device_batch_seconds.")
            return RunFailed.exit_status
        except KeyboardInterrupt:
            log.info("Interrupted.")
            return EXIT_INTERRUPTED
        finally:
            log.removeHandler(handler)
            log.propagate = True

    return main


def _reader_has_left() -> bool:
    """Says whether standard output has lost its reader. A broken pipe may also be a connection to the storage."""
    output = select.poll()
    output.register(1, select.POLLERR)
    return bool(output.poll(0))


def write_as_utf_8() -> None:
    """Results are UTF-8 whatever the terminal's own encoding, which may lack their script."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def as_json(value: object, indent: int | None = None) -> str:
    write_as_utf_8()
    return printable(json.dumps(value, indent=indent, ensure_ascii=False))


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = f"a YAML file, a fairseq recipe, or one of {', '.join(presets())}"
    parser.add_argument("--config", required=True, help=kinds)
    parser.add_argument("--init-from", metavar="MODEL", help=f"start from the weights of {MODEL_KINDS}")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as data.max_samples=160000")


def add_model_settings(parser: argparse.ArgumentParser) -> None:
    meaning = "what MODEL's files do not record, such as model.encoder_attention_heads=4"
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=meaning)


def add_lm_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lm", metavar="LM", help="a language model: a folder of w2v-lm, or an ARPA or KenLM file")


def add_model_arguments(parser: argparse.ArgumentParser, with_device: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_KINDS)
    parser.add_argument("--ema", action="store_true", help="use the run's averaged weights")
    parser.add_argument("--best", action="store_true", help="use the run's best checkpoint, not its newest")
    if with_device:
        parser.add_argument("--device", type=str.lower, choices=DEVICES, default="auto")
        parser.add_argument(
            "--precision",
            type=str.lower,
            choices=("auto", "fp32", "bf16", "fp16"),
            default="auto",
            help="auto is bf16 on a device that has instructions for it, and else fp32 (default: %(default)s)",
        )


def load_recogniser(args: argparse.Namespace, overrides: Sequence[str]) -> "w2v_xla.PretrainedModel":
    """Opens the model that `add_model_arguments` asked for, and refuses one without a CTC head."""
    model = w2v_xla.load_model(
        args.model, device=args.device, ema=args.ema, best=args.best, overrides=overrides, precision=args.precision
    )
    model._require_head(args.model)
    return model
