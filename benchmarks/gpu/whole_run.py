"""w2v-train itself, from an empty compile cache, on FLAC files of mixed lengths."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.gpu import timing
from benchmarks.processes import our_command, run_logged
from w2v_xla.training.run_folder import read_metrics

_CLIPS, _UPDATES, _LOG_EVERY = 200, 25, 5


def whole_run(folder: Path, size: timing.Size) -> dict[str, Any]:
    """The rate counts audio and not padding, and leaves out the first lines' updates, in which workers start."""
    (folder / "audio").mkdir(parents=True)
    lengths = np.linspace(size.samples / 5, size.samples, _CLIPS, dtype=int)
    for number, (clip, length) in enumerate(zip(timing.clips(size.samples, _CLIPS), lengths)):
        soundfile.write(folder / f"audio/{number}.flac", clip[:length], 16_000)
    settings = [f"data.train={folder}/audio", f"run_dir={folder}/run", f"train.compile_cache={folder}/cache"]
    settings += [f"train.max_updates={_UPDATES}", f"train.log_every={_LOG_EVERY}", "train.on_recompile=error"]
    command = our_command("train", "--config", "tpu_base", "--device", size.device, *settings, *size.overrides)
    seconds = run_logged(command, folder)
    first, *lines = read_metrics(f"{folder}/run")
    keys = lines[0].keys() & {"audio_seconds_per_second", "peak_share", "padding_fraction"}
    result = {key: statistics.median(line[key] for line in lines) for key in keys}
    waiting = sum(line["data_wait_seconds"] for line in lines) / sum(line["seconds"] for line in lines)
    result |= {"data_wait_share": waiting, "compile_seconds": first["compile_seconds"], "seconds": seconds}
    return result | {"compilations": lines[-1]["compilations"]}
