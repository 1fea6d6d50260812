"""Chooses the decoder that gives all of a file, with its true length."""

import importlib.util

from w2v_xla.data.decoders import joins
from w2v_xla.data.decoders.base import LENGTH_TOLERANCE_SECONDS, BadAudio, Decoder, PartialHeader
from w2v_xla.data.decoders.containers import stated_extent
from w2v_xla.data.decoders.sndfile import NotForLibsndfile, SndfileDecoder
from w2v_xla.data.decoders.source import Source

SNDFILE_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64"),
)
MEDIA_SUFFIXES = (
    *(".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr", ".m4b", ".m4v", ".mov", ".3gp", ".mkv", ".mka", ".avi"),
    *(".flv", ".wmv", ".mpg", ".mpeg", ".mts", ".ogv", ".mp2", ".ac3", ".ape", ".wv", ".shn"),
)
AUDIO_SUFFIXES = SNDFILE_SUFFIXES + MEDIA_SUFFIXES
HEADERLESS_SUFFIXES = (".raw", ".pcm", ".sln", ".ulaw", ".alaw", ".ul", ".al", ".s16", ".f32", ".gsm", ".vox")
HEADERLESS = "raw samples have no header to give their rate; convert them to WAV or FLAC"
_JOINED = "it is several files joined end to end"
_USE_PYAV = "add FFmpeg's decoders with pip install '.[media]', or convert it to FLAC"


def has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


def open_decoder(source: Source, listed_seconds: float | None = None) -> Decoder:
    """Opens a file. A header that agrees with `listed_seconds` is believed, which spares a seek to the end."""
    try:
        decoder = _libsndfile(source)
    except NotForLibsndfile as refusal:
        return _what_libsndfile_refused(source, refusal)
    try:
        if listed_seconds and abs(decoder.frames / decoder.rate - listed_seconds) <= LENGTH_TOLERANCE_SECONDS:
            return decoder
        return _with_true_length(decoder, source)
    except BaseException:
        decoder.close()
        raise


def _libsndfile(source: Source) -> SndfileDecoder:
    """Hides what follows the samples where libsndfile would stumble over it, or would take it for more of them."""
    try:
        decoder = SndfileDecoder(source)
    except NotForLibsndfile:
        if (end := _end_before_other_bytes(source)) is None:
            raise
    else:
        if decoder.file.format not in ("W64", "NIST") or (end := _end_before_other_bytes(source)) is None:
            return decoder
        decoder.close()
    return SndfileDecoder(source.part(range(end)))


def _end_before_other_bytes(source: Source) -> int | None:
    extent = stated_extent(source)
    return extent.samples_end if extent and extent.is_closed and extent.samples_end < source.size else None


def _what_libsndfile_refused(source: Source, refusal: BadAudio) -> Decoder:
    name = source.path.lower()
    if name.endswith(HEADERLESS_SUFFIXES):
        raise BadAudio(HEADERLESS)
    if joins.is_joined(source):
        return _pyav(source, _JOINED)
    if has_pyav():
        from w2v_xla.data.decoders.pyav import PyavDecoder

        return PyavDecoder(source)
    if name.endswith(MEDIA_SUFFIXES):
        raise BadAudio(f"libsndfile does not read this format; {_USE_PYAV}")
    raise BadAudio(f"{refusal}; if it does play, {_USE_PYAV}")


def _with_true_length(decoder: SndfileDecoder, source: Source) -> Decoder:
    try:
        is_complete = not decoder.has_no_length and decoder.reaches_its_end()
    except BadAudio:
        if not joins.is_joined(source):
            raise
        is_complete = False
    # In a stream, another file can be found only by reading all of it, so that needs a reason.
    is_single = is_complete and decoder.is_stream and not joins.may_be_joined(source, source.tell())
    if not is_single and joins.is_joined(source):
        decoder.close()
        return _pyav(source, _JOINED)
    if decoder.has_no_length:
        decoder.close()
        return _pyav(source, "its header gives no length: it was not closed, or was written to a pipe", BadAudio)
    if not is_complete:
        if decoder.file.format not in ("MP3", "OGG"):
            raise BadAudio("it is truncated: it ends before its header says")
        decoder.find_its_end()
        return decoder
    if not (left := decoder.bytes_left_over()) or _end_before_other_bytes(source):
        return decoder
    seconds, is_stream = decoder.frames / decoder.rate, decoder.is_stream
    cause = (
        f"its header gives {seconds:.1f} s, but {left:,} more bytes follow: the length is a guess, or the file was "
        "not closed or was joined to another"
    )
    decoder.close()
    whole = _pyav(source, cause)
    if whole.frames / whole.rate > seconds + LENGTH_TOLERANCE_SECONDS:
        return whole
    whole.close()
    if not is_stream:
        raise PartialHeader(f"{cause}; save it again from an audio editor")
    return SndfileDecoder(source)  # What follows was no audio after all.


def _pyav(source: Source, cause: str, verdict: type[BadAudio] = PartialHeader) -> Decoder:
    """Opens a file that libsndfile cannot read whole for this `cause`, which any error then gives."""
    if not has_pyav():
        raise verdict(f"{cause}; {_USE_PYAV}")
    from w2v_xla.data.decoders.pyav import PyavDecoder

    try:
        return PyavDecoder(source)
    except BadAudio as error:
        raise verdict(f"{cause}, and {error}") from None
