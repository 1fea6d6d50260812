"""What a run is about to do, for run.json and for the start of the log."""

from typing import Any

from w2v_xla.config import Config
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.data.buckets import padding_fraction
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.data.silence import silent_fraction
from w2v_xla.errors import printable

_PAPER_PASSES = 650  # 400,000 updates of 5,600 s over 960 hours


def describe_buckets(schedule: TrainingSchedule, config: Config) -> list[dict[str, Any]]:
    audio = sum(bucket.audio_samples for bucket in schedule.buckets)
    return [
        {
            "rows": bucket.rows,
            "samples": bucket.samples,
            "seconds": bucket.samples / config.data.sample_rate,
            "frames": config.model.frames(bucket.samples),
            "clips": len(bucket.clips),
            "audio_share": bucket.audio_samples / audio,
            "padding_fraction": bucket.padding_fraction,
        }
        for bucket in schedule.buckets
    ]


def describe_data(mixture: Mixture, schedule: TrainingSchedule, config: Config) -> dict[str, Any]:
    buckets, samples_per_hour = schedule.buckets, 3600 * config.data.sample_rate
    clips = sum(len(bucket.clips) for bucket in buckets)
    sources = ", ".join(table.source for table in mixture.tables)
    return {
        "source": "the built-in synthetic corpus" if config.data.train == SYNTHETIC else sources,
        "clips": clips,
        "clips_left_out": len(mixture) - clips,
        "hours": sum(int(mixture.lengths[bucket.clips].sum()) for bucket in buckets) / samples_per_hour,
        "hours_per_pass": sum(bucket.audio_samples for bucket in buckets) / samples_per_hour,
        "passes": config.train.max_updates / schedule.updates_per_pass,
        "padding_fraction": padding_fraction(buckets),
        "silent_fraction": silent_fraction(mixture, buckets, config),
    }


def describe_corpora(mixture: Mixture, schedule: TrainingSchedule, config: Config) -> list[dict[str, Any]]:
    hours = mixture.usable_samples(config.shortest_clip) / (3600 * config.data.sample_rate)
    shares = mixture.shares(config.data, config.shortest_clip)
    passes = schedule.buckets[0].repeats * config.train.max_updates / schedule.updates_per_pass
    rows = zip(mixture.names, hours.tolist(), shares.tolist(), passes.tolist())
    return [dict(zip(("name", "hours", "share", "passes"), row)) for row in rows]


def corpus_lines(corpora: list[dict[str, Any]]) -> list[str]:
    """Returns a table of the corpora, or no lines for a single one, whose figures are those of the data."""
    lines = [
        f"          {c['hours']:>10,.2f}{c['share']:>9.2%}{c['passes']:>12,.1f}  {printable(c['name'])}"
        + (" (no clip of it is usable)" if not c["hours"] else "")
        for c in corpora
    ]
    return ["Corpora        hours    share      passes", *lines] if len(corpora) > 1 else []


def data_lines(data: dict[str, Any], config: Config) -> list[str]:
    lines = [
        f"Data        {data['source']}: {data['clips']:,} clips, {data['hours']:,.2f} hours "
        f"({data['clips_left_out']:,} more are left out)",
        f"            a pass takes {data['hours_per_pass']:,.2f} hours from them; the run makes {data['passes']:,.1f} "
        f"passes, with {data['padding_fraction']:.1%} padding",
    ]
    if data["passes"] > 10 * _PAPER_PASSES and not config.needs_transcripts:
        lines.append(
            f"            the paper's Base makes about {_PAPER_PASSES}: for a corpus this small, lower "
            "train.max_updates and train.batch_seconds"
        )
    return lines


def bucket_lines(buckets: list[dict[str, Any]]) -> list[str]:
    return ["Buckets     rows x samples   seconds  frames  of audio  padding"] + [
        f"          {b['rows']:>6} x {b['samples']:<9,}{b['seconds']:>8.2f}{b['frames']:>8}"
        f"{b['audio_share']:>10.1%}{b['padding_fraction']:>9.1%}"
        for b in buckets
    ]


def layout_line(config: Config, devices: int, steps: int) -> str:
    train = config.train
    return (
        f"Update      {train.batch_seconds:g} s of audio = {devices} device(s) x {steps} accumulation step(s) "
        f"x {train.device_batch_seconds:g} s"
    )


def summary_lines(summary: dict[str, Any], config: Config) -> list[str]:
    valid = f"{summary['valid_clips']:,} clips" if summary["valid_clips"] else "none (set data.valid)"
    return [
        f"Device      {summary['devices']} x {summary['device']} in {summary['processes']} process(es), "
        f"{summary['precision']}",
        f"Model       {summary['parameters']:,} parameters",
        *data_lines(summary["data"], config),
        *corpus_lines(summary["corpora"]),
        f"Validation  {valid}",
        *bucket_lines(summary["buckets"]),
        layout_line(config, summary["devices"], summary["accumulation_steps"]),
        f"Run folder  {config.run_dir}",
    ]
