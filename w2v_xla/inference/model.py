"""Features, emissions and transcripts from a frozen model, for audio of any length."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import cast

import numpy as np
import torch
from torch import Tensor

from w2v_xla import storage
from w2v_xla.backends import Backend
from w2v_xla.checkpoint.models import SavedModel, complete_weights, model_on_device
from w2v_xla.data import audio
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.held_out.registry import HeldOutRegistry
from w2v_xla.data.held_out.runs import open_registry
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.table import ClipTable
from w2v_xla.data.transforms import for_model, normalize
from w2v_xla.errors import W2vError, shell
from w2v_xla.inference.alignment.align import Alignment, align, spell
from w2v_xla.inference.batching import choose_batching
from w2v_xla.inference.decoding import decode
from w2v_xla.inference.pipeline import Pipeline
from w2v_xla.inference.precision import cast_linear_weights
from w2v_xla.inference.transcripts import Transcript
from w2v_xla.inference.windows import (
    OpenSound,
    Sound,
    UnreadableAudio,
    Waveform,
    Window,
    copy_waveform,
    each_recording,
    joined_emissions,
    joined_features,
)
from w2v_xla.lm.search import LanguageModel, open_language_model
from w2v_xla.model.ops import windows_within
from w2v_xla.objectives.ctc.model import Recogniser
from w2v_xla.objectives.ctc.text import Alphabet


class PretrainedModel:
    """Runs a frozen model. Layer 0 is the transformer's input, layer n the output of its nth layer, and -1 the last."""

    def __init__(self, saved: SavedModel, backend: Backend):
        self.config, self.missing_parts, self._backend = saved.config, saved.missing, backend
        self._head_fault, self._checkpoint = saved.head_fault, saved.checkpoint
        weights = cast_linear_weights(complete_weights(saved), saved.config, backend.precision)
        self.module = model_on_device(saved.config, weights, backend).eval()
        self._batching = choose_batching(backend, saved.config)
        self._graph = functools.cache(self._make_graph)
        self._open_lm = functools.lru_cache(1)(lambda path, _: open_language_model(path, self._alphabet))

    @property
    def symbols(self) -> list[str]:
        """Returns what each column of the emissions writes. The first is the blank, which writes the empty string."""
        self._require_head()
        return ["", *self.config.ctc.symbols]

    def features(self, waveform: np.ndarray | Tensor, sample_rate: int | None = None, *, layer: int = -1) -> np.ndarray:
        """Maps float [samples] or [samples, channels] at `sample_rate` (default: the model's) to [frames, width]."""
        return np.concatenate([piece[:, 0] for piece in self._stream(self._array(waveform, sample_rate), [layer])])

    def features_of_file(self, path: str | os.PathLike[str], *, layer: int = -1) -> np.ndarray:
        """Returns one layer's features [frames, width] of an audio file."""
        return np.concatenate([piece[:, 0] for piece in self._stream(self._file(path), [layer])])

    def stream_file(self, path: str | os.PathLike[str], layers: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields consecutive pieces [layers, frames, width], in memory that does not grow with the file."""
        for piece in self._stream(self._file(path), layers):
            if len(piece):
                yield np.ascontiguousarray(piece.swapaxes(0, 1))

    def emissions(self, waveforms: Iterable[np.ndarray | Tensor], sample_rate: int | None = None) -> list[np.ndarray]:
        """Returns float32 log-probabilities [frames, symbols] for each waveform. It batches them by length."""
        if isinstance(waveforms, np.ndarray | Tensor):  # Its rows could be clips, or the channels of one instant.
            raise W2vError("emissions takes a list of waveforms. Give [waveform], or list(batch) for a batch's rows.")
        recordings = self._run(self._array(waveform, sample_rate) for waveform in waveforms)
        return [np.concatenate(list(joined_emissions(windows, self.config))) for windows in recordings]

    def transcribe(
        self, waveform: np.ndarray | Tensor, sample_rate: int | None = None, *, lm: str | os.PathLike[str] | None = None
    ) -> Transcript:
        """Transcribes float [samples] or [samples, channels] at `sample_rate` (default: the model's)."""
        return decode(self._emissions(self._array(waveform, sample_rate)), self._alphabet, self.config, self._lm(lm))

    def transcribe_file(self, path: str | os.PathLike[str], *, lm: str | os.PathLike[str] | None = None) -> Transcript:
        return decode(self._emissions(self._file(path)), self._alphabet, self.config, self._lm(lm))

    def align(self, path: str | os.PathLike[str], text: str) -> Alignment:
        """Finds where an audio file says each line of `text`."""
        name = f"The text for {path}"
        return align(self._emissions(self._file(path)), spell(text, self._alphabet, name), self.config, name)

    def layer_index(self, layer: int) -> int:
        last = self.config.model.encoder_layers
        if not -last - 1 <= layer <= last:
            raise W2vError(f"There is no layer {layer}. This model has 0 (the transformer's input) to {last}.")
        return layer % (last + 1)

    def _array(self, waveform: np.ndarray | Tensor, sample_rate: int | None) -> OpenSound:
        samples = copy_waveform(waveform)  # A background thread reads it later.
        return lambda: contextlib.nullcontext(Waveform(samples, sample_rate, self.config.data.sample_rate))

    def _file(self, path: str | os.PathLike[str]) -> OpenSound:
        return lambda: _named(audio.open_recording(os.fspath(path), self.config.data.sample_rate), str(path))

    def _clip(self, table: ClipTable, clip: int) -> OpenSound:
        rate = self.config.data.sample_rate
        return lambda: _named(audio.open_clip(table, clip, rate, trust_header=False), table.describe(clip))

    def _require_head(self, source: str | None = None) -> None:
        if not isinstance(self.module, Recogniser):
            raise W2vError(
                self._head_fault
                or f"{source or 'This model'} has no CTC head, so it cannot transcribe. Fine-tune it: "
                f"w2v-train --config ctc_1h --init-from {shell(source or 'MODEL')}"
            )

    def _stream(self, sound: OpenSound, layers: Sequence[int]) -> Iterator[np.ndarray]:
        for windows in self._run([sound], layers):
            yield from joined_features(windows, self.config)

    def _emissions(self, sound: OpenSound) -> Iterator[np.ndarray]:
        for windows in self._run([sound]):
            yield from joined_emissions(windows, self.config)

    def _lm(self, path: str | os.PathLike[str] | None) -> LanguageModel | None:
        """The last one stays open until its files change."""
        return None if path is None else self._open_lm(os.fspath(path), storage.stamp(os.fspath(path)))

    def _open_held_out(
        self, sources: Sequence[str], reading: Reading, tables: Sequence[ClipTable] = ()
    ) -> HeldOutRegistry:
        return open_registry(sources, reading, self._checkpoint, self.config, tables)

    def _checksum(self) -> int:
        """Returns a number that differs for other weights, or for another precision."""
        checksum = zlib.crc32(repr(self.config.model).encode())
        for weight in self.module.state_dict().values():
            checksum = zlib.crc32(self._backend.fetch([weight])[0].flatten().view(torch.uint8).numpy().data, checksum)
        return checksum

    @functools.cached_property
    def _alphabet(self) -> Alphabet:
        self._require_head()
        return Alphabet(self.config.ctc)

    def _run(self, sounds: Iterable[OpenSound], layers: Sequence[int] | None = None) -> Iterator[Iterator[Window]]:
        """Yields each recording's windows, with features [frames, layers, width] or else emissions [frames, V]."""
        config, width = self.config, self.config.model.encoder_embed_dim
        indices = None if layers is None else tuple(map(self.layer_index, layers))
        shape = (len(self.symbols),) if indices is None else (len(indices), width)

        def prepare(waveform: np.ndarray) -> np.ndarray:
            if indices is None:
                return for_model(waveform, config)
            return normalize(waveform) if config.data.normalize else waveform

        # A pool's outputs are held together, so those wider than one layer's take smaller batches.
        samples = self._batching.batch_samples // math.ceil(math.prod(shape) / width)
        batching = dataclasses.replace(self._batching, batch_samples=samples)
        frames = config.head_frames if indices is None else config.model.frames
        return each_recording(
            Pipeline(prepare, self._graph(indices), frames, shape, batching, self._backend, config).run(sounds)
        )

    def _make_graph(self, layers: tuple[int, ...] | None) -> Callable[[Tensor, Tensor], Tensor]:
        state = list(self.module.whole_state().values())
        return self._backend.compiler.graph(functools.partial(self._forward, layers), reads=state)

    @torch.no_grad()
    def _forward(self, layers: tuple[int, ...] | None, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Maps waveforms [B, S] with lengths [B] to fp32 features [B, T, layers, width] or emissions [B, T, V]."""
        indices = layers or (self.layer_index(-1),)
        with self._backend.autocast():
            states = itertools.islice(self.module.encoder.hidden_states(waveforms, lengths), max(indices) + 1)
            wanted = {index: state.float() for index, state in enumerate(states) if index in indices}
        if layers is None:  # The head is cheap in fp32, and in bf16 two symbols would often tie.
            last, model = wanted[indices[0]], self.config.model
            valid = windows_within(lengths, last.shape[1], model.receptive_field, model.hop)
            return cast(Recogniser, self.module).outputs(last, valid).logits.float().log_softmax(2)
        return torch.stack([wanted[index] for index in indices], 2)


@contextlib.contextmanager
def _named(opening: AbstractContextManager[Sound], name: str) -> Iterator[Sound]:
    try:
        with opening as sound:
            yield sound
    except BadAudio as cause:
        raise UnreadableAudio(f"{name}: {cause}.") from None
