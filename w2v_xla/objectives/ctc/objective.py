"""Fine-tuning's parts, as the trainer asks for them."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from w2v_xla.config import Config
from w2v_xla.data.buckets import Windows
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError, printable
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.ops import index_put
from w2v_xla.objectives.base import (
    Alarm,
    ClipScore,
    Figure,
    Metrics,
    Objective,
    Prediction,
    Settings,
    Weights,
    encoder_of,
)
from w2v_xla.objectives.ctc import scoring, transcripts
from w2v_xla.objectives.ctc.collater import CtcCollater
from w2v_xla.objectives.ctc.head import choose_alphabet, with_trained_rows
from w2v_xla.objectives.ctc.model import BLANK, CtcBatch, Outputs, Recogniser, Totals, ctc_loss
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet

log = logging.getLogger(__name__)

_SILENT = 0.99
_HIGHEST_LR = 3e-4
_MOST_UNKNOWN = 0.5


class Ctc(Objective):
    totals, count = Totals._fields, "clips"
    compiles_loss = False  # PyTorch's reads the lengths on the host.

    def __init__(self, config: Config):
        super().__init__(config)
        self.alphabet, self.frozen_updates = Alphabet(config.ctc), config.ctc.frozen_updates(config.train.max_updates)

    def model(self, kernels: Kernels) -> Recogniser:
        return Recogniser(self.config, kernels)

    def collater(self, training: bool = True) -> CtcCollater:
        return CtcCollater(self.config, training)

    def loss(self, outputs: Outputs, batch: CtcBatch, kernels: Kernels) -> Totals:  # type: ignore[override]
        return ctc_loss(outputs, batch, kernels)

    def is_frozen(self, updates_done: int) -> bool:
        return updates_done < self.frozen_updates

    def can_freeze(self, name: str) -> bool:
        return name.startswith("encoder.")

    def unusable_clips(self, mixture: Mixture) -> dict[int, str]:
        return transcripts.untrainable_clips(mixture, self.config)

    def unscorable_clips(self, mixture: Mixture) -> dict[int, str]:
        return transcripts.unscorable_clips(mixture, self.config.ctc)

    def settings_from_data(self, mixture: Mixture, source: Config | None) -> Settings:
        ctc, updates = self.config.ctc, self.config.train.max_updates
        if self.frozen_updates >= updates > 0 and ctc.freeze_fraction < 1 and ctc.text_rules > 2:
            raise W2vError(
                f"ctc.freeze_updates={self.frozen_updates} covers all of train.max_updates={updates}, so the encoder "
                "would never train. Lower it, or set ctc.freeze_fraction=1 to train the head alone."
            )
        ctc = dataclasses.replace(ctc, language=transcripts.language_for_case(mixture, ctc))
        transcripts.report_dropped(mixture, ctc, "training")
        alphabet = choose_alphabet(mixture, ctc, self._head_of(source), self.config.init_from)
        return {"ctc.freeze_updates": self.frozen_updates, "ctc.language": ctc.language, "ctc.alphabet": alphabet}

    def settings_from_run(self, stored: Config, updates_done: int) -> Settings:
        ours, theirs = self.config.ctc, stored.ctc
        settings: Settings = {"ctc.text_rules": theirs.text_rules, "ctc.freeze_updates": self.frozen_updates}
        # The frozen share follows a new length of the run, but an encoder that has thawed does not freeze again.
        if ours.freeze_updates is None and updates_done > (thawed := theirs.frozen_updates(stored.train.max_updates)):
            settings |= {"ctc.freeze_updates": thawed, "ctc.freeze_fraction": theirs.freeze_fraction}
        return settings | {
            "ctc.alphabet": ours.alphabet or theirs.alphabet,
            "ctc.language": ours.language or theirs.language,
        }

    def _head_of(self, source: Config | None) -> CtcConfig | None:
        """Returns the settings of the source's head, if it has one that this run keeps."""
        return source.ctc if source and source.objective == "ctc" and not self.config.ctc.new_head else None

    def taken_over(self, trained: Weights, source: Config, new: Callable[[], Weights]) -> Weights:
        theirs = self._head_of(source)
        return (
            {**trained, **with_trained_rows(new(), trained, self.config.ctc, theirs)} if theirs else encoder_of(trained)
        )

    def validation_buckets(self, mixture: Mixture) -> tuple[Settings, Windows]:
        """An error rate covers every clip, also those that are too short or too long to train on."""
        data, train, hop = self.config.data, self.config.train, self.config.head_hop
        window = scoring.WINDOW_SECONDS * data.sample_rate
        stride = (window - 2 * scoring.CONTEXT_SECONDS * data.sample_rate) // hop * hop
        is_whole = mixture.lengths <= max(data.max_samples, scoring.LONGEST_WHOLE_SECONDS * data.sample_rate)
        longest = int(mixture.lengths[is_whole].max(initial=0 if is_whole.all() else window))
        seconds = max(train.device_batch_seconds or train.batch_seconds, longest / data.sample_rate)
        settings = {"data.min_samples": 0, "data.max_samples": longest, "train.device_batch_seconds": seconds}
        return settings, Windows(window, stride)

    def check_validation(self, mixture: Mixture) -> None:
        ctc = self.config.ctc
        transcripts.language_for_case(mixture, ctc)
        transcripts.report_dropped(mixture, ctc, "scored")
        share, unknown = transcripts.unknown_symbols(mixture, self.alphabet)
        advice = " ctc.plain_text=true ignores case and punctuation." * (self.alphabet.is_of_letters and not ctc.lowers)
        if share > _MOST_UNKNOWN:
            raise W2vError(
                f"The model cannot write most of the transcripts that it is to be scored on: {unknown}.{advice}"
            )
        if unknown:
            log.warning(
                f"The model cannot write these {ctc.labels} of the validation transcripts, so they count as errors: "
                f"{unknown}.{advice}"
            )

    def predictions(self, outputs: Outputs) -> tuple[Tensor, ...]:
        return (index_put(outputs.logits.argmax(2).int(), ~outputs.valid, BLANK),)

    def score_clip(self, clip: Clip, predictions: Sequence[Prediction]) -> ClipScore:
        outputs = scoring.joined_outputs(predictions, self.config)
        return scoring.score_clip(clip, predictions, outputs, self.alphabet, self.config)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        def ratio(part: str, whole: str) -> float | None:
            return sums[part] / sums[whole] if sums.get(whole) and math.isfinite(sums[part]) else None

        metrics = {"loss": ratio("loss", "clips"), "letter_loss": ratio("loss", "letters")}
        metrics |= {"blank_fraction": ratio("blank_frames", "frames"), "clips": round(sums["clips"])}
        if "words" in sums:
            metrics |= {"wer": ratio("word_errors", "words"), "cer": ratio("character_errors", "characters")}
            metrics |= {"loss": ratio("loss", "clips_with_loss"), "letter_loss": ratio("loss", "letters_with_loss")}
            metrics |= {key: round(sums[key]) for key in ("words", "clips_without_loss")}
        return metrics

    def score(self, validation: Metrics) -> float | None:
        """Return the metric `ctc.best_by`. The CER breaks ties of the WER, and decides among WERs of 100% or more."""
        best_by = self.config.ctc.best_by
        has_diverged = validation["loss"] is None and validation["clips_without_loss"] < validation["clips"]
        if has_diverged or validation[best_by] is None:
            return None
        # Above 100%, the WER counts insertions, and so favours the model that writes the fewest spaces.
        return min(validation["wer"], 1) + 1e-7 * validation["cer"] if best_by == "wer" else validation[best_by]

    def figures(self) -> list[Figure]:
        return [
            Figure("wer", "Word error rate", "WER", ".2%", from_zero=True),
            Figure("cer", "Character error rate", "CER", ".2%", from_zero=True),
            Figure("loss", "CTC loss of a clip, nats", "loss", ".2f"),
            Figure("letter_loss", "CTC loss of a letter, nats", "per letter"),
            Figure("blank_fraction", "Frames that are blank"),
        ]

    def alarms(self) -> list[Alarm]:
        def is_silent(metrics: Metrics) -> bool:
            return metrics["update"] > self.frozen_updates and metrics["blank_fraction"] > _SILENT

        def warning(metrics: Metrics, updates: int) -> str:
            return (
                f"Not learning: the model has written almost nothing but blanks for {updates:,} updates. Try another "
                "optimizer.lr or a lower masking.mask_prob, and check that each transcript belongs to its clip."
            )

        return [Alarm("only_blanks", self.config.health.chance_updates, is_silent, warning)]

    def warnings(self, data: Mapping[str, Any]) -> list[str]:
        cold = "The encoder starts from random weights. To fine-tune a pretrained one, add --init-from MODEL."
        return [] if self.config.init_from else [cold]

    def start_notes(self) -> list[str]:
        symbols, frozen = self.alphabet.symbols, self.frozen_updates
        shown = SPACE.join(
            symbol if symbol.isprintable() else repr(symbol) for symbol in symbols[:200] if symbol != SPACE
        )
        lines = [f"Alphabet    the blank and {len(symbols):,} symbols: {shown}{' ...' * (len(symbols) > 200)}"]
        return lines + [f"Frozen      the encoder, up to update {frozen:,}"] * (frozen > 0)

    def warm_start_warnings(self, trained_with: Config | None) -> list[str]:
        config, lr = self.config, self.config.optimizer.lr
        is_kept = config.ctc.adapters_only or self.is_frozen(config.train.max_updates - 1)
        if config.model.encoder_embed_dim < 512 or lr <= _HIGHEST_LR or is_kept:
            return []
        return [
            f"optimizer.lr={lr:g} may undo what {config.init_from} has learned: fairseq fine-tunes a model of this "
            f"size at {_HIGHEST_LR:g} or less. See --config ctc_1h."
        ]

    def check_start(self, missing: list[str], head_fault: str | None) -> None:
        if head_fault and not self.config.ctc.new_head:
            raise W2vError(f"{head_fault} To fine-tune its encoder under a new head, set ctc.new_head=true.")
        log.info("The head is new." if "head" in missing else "Its head is kept; ctc.new_head=true starts a new one.")
        if "mask_embedding" in missing and self.config.masking.mask_prob:
            log.warning(f"{self.config.init_from} has no mask_embedding, so masked frames get a random one at first.")

    def why_not_scored(self, mixture: Mixture) -> str | None:
        lacking = next((each.source for each in mixture.tables if not each.has_text.any()), None)
        return lacking and f"Without transcripts for {lacking} there are no error rates."

    def lacking_for_loss(self, missing: list[str]) -> list[str]:
        return [part for part in missing if part != "mask_embedding"]  # Validation masks nothing.

    def result_lines(self, results: Metrics) -> list[str]:
        def rates(of: Metrics) -> str:
            shown = [f"{key.upper()} {of[key]:.2%}" for key in ("wer", "cer") if of[key] is not None]
            return ", ".join([*shown, f"{of['clips']:,} clips", f"{of['words']:,} words"])

        corpora = results["corpora"] if len(results["corpora"]) > 1 else {}
        lines = [rates(results), *(f"  {printable(name)}: {rates(figures)}" for name, figures in corpora.items())]
        return [*lines, f"loss {results['loss']:.4f} a clip"] if results["loss"] is not None else lines

    def export(self, weights: Weights) -> tuple[str, Weights]:
        return "ctc", weights
