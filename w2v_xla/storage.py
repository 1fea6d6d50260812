"""Treats local paths and fsspec URLs alike. A path is only ever itself, never a pattern."""

import contextlib
import errno
import gzip
import hashlib
import io
import json
import os
import posixpath
import re
import shutil
import stat
import tempfile
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
import fsspec.config

from w2v_xla.errors import W2vError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_MAX_NAME_BYTES = 255
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
# The file system's ways of saying that a name leads to nothing, that a disk is full, and that it has failed.
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNABORTED)


class StorageFault(OSError):
    """The storage did not answer, or refused to. That says nothing about the file, and may pass."""


class AccessRefused(StorageFault):
    pass


def is_fault(error: OSError) -> bool:
    return isinstance(error, StorageFault) or error.errno in _FAULTS


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def absolute(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, name: str) -> str:
    return name if is_url(name) else posixpath.join(folder, name)


def add_suffix(path: str, suffix: str) -> str:
    """Return `path` + `suffix`. If the file name would exceed 255 bytes, a hash replaces the end of `path`."""
    name = os.fsencode(base_name := posixpath.basename(path))
    max_bytes = _MAX_NAME_BYTES - len(os.fsencode(suffix))
    if len(name) <= max_bytes:
        return path + suffix
    digest = f"~{hashlib.sha256(name).hexdigest()[:12]}"
    return path.removesuffix(base_name) + name[: max_bytes - len(digest)].decode(errors="ignore") + digest + suffix


def place_within(path: str, folder: str) -> str | None:
    """Returns what the names under `path` begin with, seen from `folder`, or None if it lies elsewhere."""
    inner, outer = (f"{each if is_url(each) else os.path.realpath(each)}/" for each in map(absolute, (path, folder)))
    return inner.removeprefix(outer) if inner.startswith(outer) else None


def is_same_place(first: str, second: str) -> bool:
    return place_within(first, second) == ""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "w2v_xla"


def filesystem(path: str) -> Any:
    protocol = path.partition("://")[0] if is_url(path) else "file"
    if protocol in ("s3", "s3a") and "?versionId=" in path:
        raise W2vError(f"{path}: the S3 client would cut this name short at ?versionId=. Choose another.")
    try:
        if protocol in ("gs", "gcs"):
            # gcsfs's default class speaks gRPC, which hangs or crashes in forked workers. This one speaks HTTP.
            from gcsfs.core import GCSFileSystem as client
        else:
            client = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        fix = f"Install it with: pip install '.[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else str(error)
        raise W2vError(f"{path} needs a storage client for {protocol}://. {fix}") from None
    except ValueError:
        raise W2vError(f"{path}: {protocol}:// is not a known kind of storage. Use a path, gs:// or s3://.") from None
    options = {}
    if protocol in ("s3", "s3a"):  # Its default of 10 connections would let a worker have 10 clips on their way.
        options["config_kwargs"] = {"max_pool_connections": 64} | fsspec.config.conf.get("s3", {}).get(
            "config_kwargs", {}
        )
    # Another process or machine may have written since a folder was last listed.
    return client(use_listings_cache=False, **options)


@contextlib.contextmanager
def client_errors(path: str) -> Iterator[None]:
    """Turns a storage client's errors, which have types of their own and seldom name the path, into OSError."""
    try:
        yield
    except W2vError:
        raise
    except Exception as error:
        if not is_url(path) or isinstance(error, StorageFault):
            raise
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "There is no such object or bucket", path) from error
        refused = isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # gcsfs's word for it
        cause = str(error).strip().rstrip(".") or repr(error)
        fault = AccessRefused if refused else StorageFault
        raise fault(f"{path}: {cause}. Check the address, the network and your credentials") from error


def is_file(path: str) -> bool:
    return _kind(path) == "file"


def is_folder(path: str) -> bool:
    return _kind(path) == "directory"


def size(path: str) -> int | None:
    """Returns a file's size, or None if there is no such file."""
    with client_errors(path), contextlib.suppress(FileNotFoundError):
        return filesystem(path).size(absolute(path))
    return None


def stamp(path: str) -> str:
    """Returns a text that changes when a file does, or one in a folder."""
    if is_folder(path):
        return " ".join(stamp(file) for name in list_names(path) if is_file(file := join(path, name)))
    if is_url(path) or not is_file(path):
        return str(size(path))
    status = os.stat(absolute(path))
    return f"{status.st_size}@{status.st_mtime_ns}"


def _kind(path: str) -> str | None:
    """Returns what a path is. isfile and isdir answer False to a fault, which would pass for a missing file."""
    if not is_url(path):
        try:
            return "directory" if stat.S_ISDIR(os.stat(absolute(path)).st_mode) else "file"
        except ValueError:  # No name holds a null.
            return None
        except OSError as error:
            if error.errno in NOT_THERE:
                return None
            raise
    with client_errors(path), contextlib.suppress(FileNotFoundError):
        return filesystem(path).info(path)["type"]
    return None


def as_spelt(path: str) -> str | None:
    """Returns the file of this name, whichever way its accents are composed: macOS and Linux differ in that."""
    forms = dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])
    return next(filter(is_file, forms), None)


def list_names(folder: str) -> list[str]:
    with client_errors(folder), contextlib.suppress(FileNotFoundError):
        paths = filesystem(folder).ls(folder, detail=False) if is_url(folder) else os.listdir(absolute(folder))
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
    return []


def open_binary(path: str, **options: Any) -> IO[bytes]:
    with client_errors(path):
        return filesystem(path).open(path, "rb", **options) if is_url(path) else open(absolute(path), "rb")


@contextlib.contextmanager
def open_text(path: str) -> Iterator[io.TextIOWrapper]:
    """Reads UTF-8, UTF-16 and UTF-32, with or without a byte-order mark, and any line ending. A .gz is unpacked."""
    with open_binary(path) as stored, client_errors(path):
        file: Any = gzip.GzipFile(fileobj=stored) if path.endswith(".gz") else stored
        try:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            # File names on Linux are bytes: one that is not UTF-8 must still reach its file.
            yield io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise W2vError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise W2vError(f"{path} is not a whole gzip file ({error}). Copy or download it again.") from None


def read_bytes(path: str) -> bytes:
    """Reads a file in one request: an open object fails if it is replaced, as a live run's files are."""
    with client_errors(path):
        return filesystem(path).cat_file(path) if is_url(path) else Path(absolute(path)).read_bytes()


def read_if_present(path: str) -> bytes:
    """Return the content of `path`, or no bytes if it is not a file."""
    return read_bytes(path) if is_file(path) else b""


def checksum(path: str) -> str:
    """Returns the CRC-32 of a file's content, in hexadecimal."""
    crc = 0
    with open_binary(path) as file, client_errors(path):
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def write_bytes(path: str, content: bytes) -> None:
    """Writes a file so that it appears whole or not at all. An object store's upload does so by itself."""
    if is_url(path):
        with client_errors(path):
            filesystem(path).pipe_file(path, content)
        return
    with writing(path) as file:
        file.write(content)


def append_bytes(path: str, content: bytes) -> None:
    """Append `content` to `path`. An object store cannot append, so there the object is rewritten."""
    if is_url(path):
        write_bytes(path, read_if_present(path) + content)
        return
    os.makedirs(os.path.dirname(absolute(path)), exist_ok=True)
    with open(absolute(path), "ab") as file:
        file.write(content)


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """Gives a file to write in pieces, which appears whole or not at all."""
    if is_url(path):
        with tempfile.NamedTemporaryFile(prefix="w2v-") as scratch:
            yield scratch
            scratch.flush()
            upload(scratch.name, path)
        return
    with replacing(Path(absolute(path))) as partial, open(partial, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def move(path: str, destination: str) -> None:
    """Renames a file within one storage."""
    if not is_url(path):
        os.replace(absolute(path), absolute(destination))
        return
    with client_errors(path):
        filesystem(path).cp_file(path, destination)
        filesystem(path).rm_file(path)


def copy(path: str, destination: str) -> None:
    """Copy a file within one storage. `destination` appears whole or not at all."""
    if is_url(path):
        with client_errors(path):
            filesystem(path).cp_file(path, destination)
        return
    with open_binary(path) as source, writing(destination) as file:
        shutil.copyfileobj(source, file)


def upload(local: str, url: str) -> None:
    with client_errors(url):
        filesystem(url).put_file(local, url)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path, which takes the place of `path` if the block succeeds."""
    with staging(path) as partial:
        yield partial
        partial.replace(path)


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and remove the file there when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(add_suffix(f".{path.name}", ".partial"))
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: str) -> None:
    """Makes a rename in a local folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system can.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it."""
    with client_errors(path):
        if is_url(path):
            files = filesystem(path)
            for name in sorted(files.find(path)):  # Not rm, which takes [, * and ? as a pattern.
                with contextlib.suppress(FileNotFoundError):
                    files.rm_file(name)
        elif is_folder(path) and not os.path.islink(absolute(path)):
            shutil.rmtree(absolute(path))
        else:
            Path(absolute(path)).unlink(missing_ok=True)
