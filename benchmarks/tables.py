"""Results as text."""

import statistics
from typing import Any

# For each key: its label and its unit.
_MEASURES = {
    "estimated_cycles": ("estimated cycles, millions", 1e6),
    "matrix_floor_cycles": ("matrix units' floor, millions", 1e6),
    "bytes_accessed": ("bytes accessed, GB", 1e9),
    "temporary_bytes": ("temporary HBM, MiB", 2**20),
    "estimated_seconds": ("estimated step, ms", 1e-3),
    "audio_seconds_per_second": ("audio seconds per second", 1),
    "peak_memory_bytes": ("peak memory, MiB", 2**20),
    "state_bytes": ("the state that a process trains, MiB", 2**20),
    "save_bytes": ("peak beyond it: start and save, MiB", 2**20),
    "resume_bytes": ("peak beyond it: resume, MiB", 2**20),
    "init_from_bytes": ("peak beyond it: start from a .pt, MiB", 2**20),
    "to_fairseq_bytes": ("peak of converting to a .pt, MiB", 2**20),
    "to_hf_bytes": ("peak of converting for transformers, MiB", 2**20),
    "loss_error": ("error of the loss, millionths", 1e-6),
    "gradient_error": ("largest error of a gradient, millionths", 1e-6),
    "feature_error": ("largest error of a layer, millionths", 1e-6),
    "trace_seconds": ("host: tracing a step, ms", 1e-3),
    "replay_seconds": ("host: replaying a step, ms", 1e-3),
    "compilations": ("compilations", 1),
    "steps": ("steps in an update", 1),
    "numbers_all_reduced": ("numbers all-reduced, millions", 1e6),
    "numbers_exchanged": ("numbers in all collectives, millions", 1e6),
    "flops": ("an update's arithmetic, TFLOP", 1e12),
    "buckets": ("buckets compiled", 1),
    "compile_seconds": ("seconds spent compiling", 1),
    "help_seconds": ("seconds to answer --help", 1),
    "mistyped_flag_seconds": ("seconds to answer a mistyped flag", 1),
    "ready_seconds": ("seconds to the first batch", 1),
    "worker_private_bytes": ("a worker's own memory, MiB", 2**20),
    "worker_audio_seconds_per_second": ("a worker's audio seconds per second", 1),
    "packed_audio_seconds_per_second": ("audio seconds packed per second", 1),
    "speech_kept": ("speech kept, %", 0.01),
    "rest_kept": ("silence, noise and music kept, %", 0.01),
    "worst_share_error": ("largest error of a share, % of that share", 0.01),
    "shapes": ("shapes of a training step", 1),
    "contrastive_loss": ("validation contrastive loss", 1),
    "accuracy": ("validation accuracy", 1),
    "code_perplexity": ("validation code perplexity", 1),
    "step_seconds": ("Base's step, ms", 1e-3),
    "loss_seconds": ("the CTC loss and its gradient, ms", 1e-3),
    "loss_share": ("the loss, % of the step", 0.01),
    "fallbacks": ("CPU fallbacks", 1),
    "wer": ("word error rate, %", 0.01),
    "cer": ("character error rate, %", 0.01),
    "letter_loss": ("validation loss of a letter", 1),
    "same_words": ("transcripts that are transformers', %", 0.01),
    "sequences": ("sequences that ended as the unbroken run", 1),
    "stop": ("stop signals that cut a run short", 1),
    "kill": ("kills that did", 1),
    "outage": ("lasting outages that did", 1),
    "blip": ("short outages that a run met", 1),
    "seconds": ("wall seconds", 1),
}


def values(result: dict[str, Any] | list[dict[str, Any]], key: str) -> list[float]:
    """A result is one run, or one for each seed."""
    return [run[key] for run in (result if isinstance(result, list) else [result]) if run.get(key) is not None]


def ratios(results: dict[str, Any]) -> dict[str, float]:
    """Ours over fairseq's, for the measures that both have."""
    pairs = {key: [values(results.get(tool, []), key) for tool in ("w2v_xla", "fairseq")] for key in _MEASURES}
    return {key: statistics.mean(a) / statistics.mean(b) for key, (a, b) in pairs.items() if a and b}


def table(title: str, results: dict[str, Any]) -> str:
    to_fairseq, width = ratios(results), max(18, *(2 + len(name) for name in results))
    lines = [
        f"{title:<46}" + "".join(f"{name:>{width}}" for name in results) + ("   ours / fairseq" if to_fairseq else "")
    ]
    for key, (label, unit) in _MEASURES.items():
        cells = [_cell([value / unit for value in values(result, key)]) for result in results.values()]
        if any(cells):
            ratio = f"{to_fairseq[key]:>17.2f}" if key in to_fairseq else ""
            lines.append(f"  {label:<44}" + "".join(f"{cell:>{width}}" for cell in cells) + ratio)
    return "\n".join(lines)


def _cell(numbers: list[float]) -> str:
    if not numbers:
        return ""
    mean = statistics.mean(numbers)
    text = f"{mean:,.0f}" if mean >= 1000 else f"{mean:.4g}"
    return f"{text} ± {statistics.stdev(numbers):.2g}" if len(numbers) > 1 else text
