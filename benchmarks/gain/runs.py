"""Pretrains the small model with each objective, and fine-tunes it from several checkpoints and from scratch.

Every run resumes, and a finished one is not trained again. So a second start in the same folder goes on.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gain.corpus import write_corpora
from benchmarks.recognisers import error_rates, train
from w2v_xla import load_config
from w2v_xla.checkpoint.series import checkpoint_path
from w2v_xla.training.run_folder import read_metrics

PRESETS = ("small", "data2vec_small")
SHARES = (0.25, 0.5, 1)  # of a preset's updates, at which it is fine-tuned
SEEDS = (1, 2, 3)
_ONE_CORE = {"OMP_NUM_THREADS": "1"}  # Two runs at a time, so that both objectives are timed on as busy a machine.


def pretraining_gain(folder: Path, speech: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the corpora's sizes, and each start's pretraining time and error rates. `overrides` go to every run."""
    corpora, pool = write_corpora(speech, folder / "data"), ThreadPoolExecutor(2)

    def train_on(corpus: str, preset: str, run: Path, *settings: Any) -> None:
        data = (f"data.train={folder}/data/{corpus}.jsonl", f"data.valid={folder}/data/tuning.jsonl")
        train(preset, run, *data, "data.num_workers=0", *settings, *overrides, environment=_ONE_CORE)

    def fine_tune(preset: str | None, update: int, seed: int) -> dict[str, float]:
        run, start = folder / f"{preset or 'scratch'}-{update}-{seed}", []
        if preset:
            pretraining[preset].result()
            start = ["--init-from", checkpoint_path(str(folder / preset), update)]
        train_on("labelled", "ctc_small", run, *start, f"train.seed={seed}")
        return {
            "seconds": _seconds(run),
            **error_rates(run, folder / "data/test.jsonl", "--best", environment=_ONE_CORE),
        }

    updates = {x: [round(share * load_config(x, overrides).train.max_updates) for share in SHARES] for x in PRESETS}
    starts = [(None, 0), *((preset, update) for preset in reversed(PRESETS) for update in reversed(updates[preset]))]
    try:
        pretraining: dict[str, Future] = {
            x: pool.submit(train_on, "unlabelled", x, folder / x, f"checkpoint.keep_updates={updates[x]}")
            for x in PRESETS
        }
        jobs = {start: [pool.submit(fine_tune, *start, seed) for seed in SEEDS] for start in starts}
        seeds = {start: [job.result() for job in each] for start, each in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    curves = {
        preset: [{"update": x, "seconds": _seconds(folder / preset, x), "seeds": seeds[preset, x]} for x in each]
        for preset, each in updates.items()
    }
    return {"corpora": corpora, "scratch": seeds[None, 0], "pretrained": curves}


def _seconds(run: Path, until: float = float("inf")) -> float:
    """Returns the wall time that the run has logged up to an update, over all of its starts."""
    return sum(x["seconds"] for x in read_metrics(str(run)) if x["split"] == "train" and x["update"] <= until)
