"""Does the clips that the output folder has not seen, and writes each draft that nobody has edited."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from w2v_xla import storage
from w2v_xla.data.held_out.registry import HeldOutRegistry
from w2v_xla.data.table import ALIGNER, MODEL
from w2v_xla.drafts import LISTING, SUFFIXES
from w2v_xla.drafts.draft import Draft, plain_text
from w2v_xla.drafts.elan import eaf
from w2v_xla.drafts.inputs import Input, by_draft
from w2v_xla.drafts.journal import Journal, Result, digest
from w2v_xla.drafts.listen import Work, listen
from w2v_xla.drafts.listing import MANIFEST, listing, refuse_other_recordings
from w2v_xla.drafts.subtitles import list_cue_texts, srt, vtt
from w2v_xla.drafts.textgrid import textgrid
from w2v_xla.errors import W2vError, printable
from w2v_xla.inference.alignment.align import WrongText
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.transcripts import Utterance
from w2v_xla.outputs import OutputWriter, Provenance
from w2v_xla.outputs.embedded import embed_provenance

log = logging.getLogger(__name__)

WRITERS = {"txt": plain_text, "srt": srt, "vtt": vtt, "eaf": eaf, "textgrid": textgrid}


@dataclass(frozen=True)
class Job:
    command: str
    title: str
    work: Work[Result]
    settings: str  # whatever else than the model and the clip decides the work's result
    out: str
    format: str
    min_confidence: float = 0
    held_out: HeldOutRegistry | None = None  # for a manifest
    get_text_source: Callable[[Input], str] = lambda clip: MODEL
    find_exclusion_reason: Callable[[Utterance], str | None] = lambda utterance: None  # for a manifest


class Drafts:
    def __init__(self, model: PretrainedModel, job: Job):
        self.model, self.job, self.rate = model, job, model.config.data.sample_rate
        self.directory = Path(storage.absolute(job.out))
        self.journal, self.writer = Journal(self.directory), OutputWriter(job.command, always_back_up=True)
        self.faults, self.edited = list[W2vError](), list[str]()
        # Release 0.3 did not import transformers' final_dropout, so its journal has the default for such a model.
        ctc_configs = (model.config.ctc, replace(model.config.ctc, final_dropout=0.0))
        checksum, normalize = model._checksum(), model.config.data.normalize
        self._settings = [digest(job.title, job.settings, checksum, ctc, normalize) for ctc in ctc_configs]
        self._stamp = functools.cache(storage.stamp)

    def write(self, inputs: Sequence[Input]) -> None:
        """Afterwards `faults` has what was wrong with clips, and `edited` the files that stood in a draft's way."""
        job, journal, inputs = self.job, self.journal, list({self._key(each): each for each in inputs}.values())
        drafts = {MANIFEST: inputs} if job.format == LISTING else by_draft(inputs, SUFFIXES[job.format], self.rate)
        if job.format == LISTING:
            info = self.writer.find_output(str(self.directory / MANIFEST))
            refuse_other_recordings(self.directory, inputs, info is not None and not info.is_edited)
        else:
            for name, own in drafts.items():
                self._validate_recording(name, own[0].recording(self.rate)[0])
        pending = {name: own for name, own in drafts.items() if self._is_pending(name, own)}
        new = [each for own in pending.values() for each in own if self._key(each) not in journal]
        if done := sum(self._key(each) in journal for each in inputs):
            log.info(f"{done:,} of {len(inputs):,} clips were done before.")
        outcomes, written = listen(self.model, new, job.work, job.title), 0
        for name, own in pending.items():
            for each in own:
                if (key := self._key(each)) not in journal:
                    if isinstance(outcome := next(outcomes), W2vError):
                        if isinstance(outcome, WrongText) and len(inputs) == 1:
                            raise outcome
                        log.warning(f"Left out {outcome}")
                        self.faults.append(outcome)
                        continue
                    journal[key] = outcome
            whole = [each for each in own if self._key(each) in journal]
            if whole and (len(whole) == len(own) or job.format == LISTING) and self._is_pending(name, own):
                self._write(name, whole)
                written += 1
        next(outcomes, None)  # It closes the progress bar.
        if written:
            what = f"{written:,} files in {job.out}" if written > 1 else storage.join(job.out, name)
            print(printable(f"Wrote {what}"))

    def find_result(self, clip: Input) -> Result | None:
        """Return the result of `clip`, whether this command or an earlier one computed it."""
        return self.journal[key] if (key := self._key(clip)) in self.journal else None

    def _key(self, each: Input) -> str:
        row = each.table[each.clip]
        length, stamp = row.length if each.is_segment else None, self._stamp(each.table.file(each.clip))
        path = each.table.path(each.clip)
        keys = [digest(settings, path, stamp, row.offset, length, row.text) for settings in self._settings]
        return next((key for key in keys if key in self.journal), keys[0])

    def _build_provenance(self, inputs: list[Input]) -> Provenance:
        text_source = MODEL if MODEL in map(self.job.get_text_source, inputs) else ALIGNER
        cache_key = digest([(self._key(each), each.get_speaker()) for each in inputs], self.job.min_confidence)
        if self.job.format == LISTING:
            return Provenance(text_source, cache_key)
        return Provenance(text_source, cache_key, inputs[0].recording(self.rate)[0])

    def _validate_recording(self, name: str, recording: str) -> None:
        """Reject the name of another recording's draft. If that recording is gone, it may be this one, moved."""
        info = self.writer.find_output(str(self.directory / name))
        other = info.recording if info else None
        if other and not storage.is_same_place(other, recording) and storage.is_file(other):
            raise W2vError(
                f"{storage.join(self.job.out, name)} is the draft of {other}, and that of {recording} would overwrite "
                "it. Give the directory that holds both, or choose another --out."
            )

    def _is_pending(self, name: str, inputs: list[Input]) -> bool:
        path, provenance = str(self.directory / name), self._build_provenance(inputs)
        info = self.writer.find_output(path)
        is_done = info is not None and info.cache_key == provenance.cache_key
        if reason := self.writer.find_conflict(path, provenance):
            log.info(f"Kept {storage.join(self.job.out, name)}, which {reason}.")
            self.edited += [name] * (not is_done)
            return False
        return not is_done or self.job.format == LISTING  # What is held out may have changed.

    def _utterances(self, inputs: list[Input]) -> Iterator[tuple[Input, Utterance]]:
        pairs = ((each, utterance) for each in inputs for utterance in self.journal[self._key(each)].utterances)
        return (pair for pair in pairs if pair[1].confidence >= self.job.min_confidence)

    def _write(self, name: str, inputs: list[Input]) -> None:
        if self.job.format == LISTING:
            return self._write_listing(inputs)
        spoken = [
            (each.get_speaker(utterance.speaker), utterance.later_by(each.recording(self.rate)[1]))
            for each, utterance in self._utterances(inputs)
        ]
        seconds = max(each.recording(self.rate)[1] + self.journal[self._key(each)].seconds for each in inputs)
        spoken.sort(key=lambda pair: pair[1].start)
        draft = Draft(str(self.directory / name), inputs[0].recording(self.rate)[0], seconds, spoken)
        texts = [utterance.text for _, utterance in spoken]
        if self.job.format in ("srt", "vtt"):
            texts += list_cue_texts(draft)
        elif self.job.format == "txt":
            texts.append("".join(texts))  # An editor may rewrap the lines.
        else:
            texts += [word.word for _, utterance in spoken for word in utterance.words]
        provenance = self._build_provenance(inputs)._replace(texts=texts)
        content = WRITERS[self.job.format](draft)
        if self.job.format in ("eaf", "vtt"):
            content = embed_provenance(content, self.job.command, provenance)
        self.writer.write_bytes(draft.path, content.encode(errors="backslashreplace"), provenance)

    def _write_listing(self, inputs: list[Input]) -> None:
        job = self.job

        def list_rows() -> Iterator[tuple[Input, Utterance, str]]:
            for clip, utterance in self._utterances(inputs):
                if not job.find_exclusion_reason(utterance):
                    yield clip, utterance, job.get_text_source(clip)

        found = [x.confidence for each in inputs for x in self.journal[self._key(each)].utterances]
        if not found:
            raise W2vError("The model hears no words in this audio, so no manifest is written.")
        if not (sure := sum(confidence >= job.min_confidence for confidence in found)):
            raise W2vError(f"No utterance reaches --min-confidence: the surest has {max(found):.2f}. Lower it.")
        if job.min_confidence:
            log.info(f"{sure:,} of {len(found):,} utterances reach --min-confidence.")
        if not any(list_rows()):
            reason = job.find_exclusion_reason(utterance := next(self._utterances(inputs))[1])
            raise W2vError(f"Every clip is excluded, so no manifest is written. The first: {reason}: {utterance.text}")
        lines = listing(list_rows, job.held_out or HeldOutRegistry(self.rate), self.rate)
        provenance = self._build_provenance(inputs)._replace(texts=(utterance.text for _, utterance, _ in list_rows()))
        with self.writer.open_file(str(self.directory / MANIFEST), provenance) as file:
            file.writelines(line.encode(errors="backslashreplace") for line in lines)
