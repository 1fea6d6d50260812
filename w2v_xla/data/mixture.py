"""Joins several corpora into one run of clips, and gives each its share of the audio."""

import bisect
import copy
import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from w2v_xla.config import DataConfig
from w2v_xla.data.held_out.run_record import RunRecord
from w2v_xla.data.table import LEFT_OUT, Clip, ClipTable
from w2v_xla.errors import W2vError, first_few

log = logging.getLogger(__name__)


class Mixture:
    """Numbers each table's clips after those of the one before. A table is a corpus for each of its languages."""

    def __init__(self, tables: Sequence[ClipTable], sources: Sequence[str] = ()):
        self.tables = tuple(tables)
        self.sources = tuple(sources or (table.source for table in tables))  # as the user gave them
        self.starts = list(itertools.accumulate(map(len, tables), initial=0))
        self.names: list[str] = []  # of each corpus
        self.table_of: list[int] = []  # the place of each corpus's table
        ids = []
        for place, (source, table) in enumerate(zip(self.sources, tables)):
            languages, language_of = table.language_groups()
            ids.append(language_of + len(self.names) if self.names else language_of)
            self.names += [f"{source}:{language}" if language else source for language in languages]
            self.table_of += [place] * len(languages)
        self.lengths, self.corpus_ids = _joined([table.lengths for table in tables]), _joined(ids)
        self.unused: list[int] = []  # clips that are held out, or that the objective cannot use
        self.record: RunRecord | None = None  # of what is held out, if a run trains on this mixture

    def __len__(self) -> int:
        return len(self.lengths)

    def place_of(self, clip: int) -> int:
        """Returns the place of the table that holds a clip."""
        return bisect.bisect_right(self.starts, clip) - 1

    def locate(self, clip: int) -> tuple[ClipTable, int]:
        """Returns a clip's table, and its row there."""
        place = self.place_of(clip)
        return self.tables[place], clip - self.starts[place]

    def row(self, clip: int) -> Clip:
        table, row = self.locate(clip)
        return table[row]

    def describe(self, clip: int) -> str:
        table, row = self.locate(clip)
        return table.describe(row)

    def without(self, clips: list[int]) -> "Mixture":
        """Returns a mixture in which these clips keep their numbers, and have no length."""
        if not clips:
            return self
        fewer = copy.copy(self)
        fewer.unused, fewer.lengths = sorted({*self.unused, *clips}), self.lengths.copy()
        fewer.lengths[clips] = LEFT_OUT
        return fewer

    def without_named(self, causes: Mapping[int, str]) -> "Mixture":
        """Leaves these clips out, and names them. Those that share a cause are named together."""
        alike = defaultdict(list)
        for clip, cause in causes.items():
            alike[cause].append(self.describe(clip))
        for cause, names in alike.items():
            log.warning(f"Left out {first_few(names)}: {cause}.")
        return self.without(list(causes))

    def text_fingerprint(self) -> str:
        texts = "\n".join(table.text(row) or "" for table in self.tables for row in range(len(table)))
        return hashlib.sha256(texts.encode(errors="surrogateescape")).hexdigest()[:16]

    def fingerprint(self) -> str:
        return "+".join(table.fingerprint() for table in self.tables)

    def unreadable(self) -> list[str]:
        return stored_labels(map(table.label, table.unreadable) for table in self.tables)

    def usable_samples(self, shortest: int) -> np.ndarray:
        return np.bincount(self.corpus_ids, self.lengths * (self.lengths >= shortest), len(self.names))

    def shares(self, config: DataConfig, shortest: int) -> np.ndarray:
        """Returns each corpus's share of the audio that is drawn."""
        samples = self.usable_samples(shortest)
        shares = np.where(samples > 0, (samples / samples.max()) ** config.sampling_alpha, 0)
        if config.weights is None:
            return shares / shares.sum()
        weights = np.array(config.weights) / max(config.weights)
        if len(weights) == len(self.names):
            shares = weights * (samples > 0)
        elif len(weights) == len(self.tables):  # A table's languages share its weight.
            shares *= (weights / np.bincount(self.table_of, shares))[self.table_of]
        else:
            raise W2vError(
                f"data.weights has {len(weights)} values. Give one for each entry of data.train, which has "
                f"{len(self.tables)}, or for each of its {len(self.names)} corpora: {first_few(self.names, 10)}."
            )
        return shares / shares.sum()


def stored_labels(by_table: Iterable[Iterable[str]]) -> list[str]:
    """Returns one list, for a checkpoint. Tables may have a label in common, so all but the first's are numbered."""
    return sorted(f"{n}\t{label}" if n else label for n, labels in enumerate(by_table) for label in labels)


def labels_by_table(stored: Iterable[str], tables: int) -> list[list[str]]:
    places = {str(place): place for place in range(1, tables)}
    found: list[list[str]] = [[] for _ in range(tables)]
    for entry in stored:
        number, _, label = entry.partition("\t")
        found[places.get(number, 0)].append(label if number in places else entry)
    return found


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
