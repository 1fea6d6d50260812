"""A few of the random sequences that `scripts/benchmark long_runs` runs by the hundred."""

import pytest

from benchmarks.long_runs import Trial


@pytest.mark.release
@pytest.mark.parametrize(("kind", "sequences"), [("local", 4), ("s3", 4)])
def test_any_sequence_of_stops_kills_and_outages_ends_as_an_unbroken_run(kind, sequences, tmp_path, request):
    if kind == "s3":
        trial = Trial(tmp_path, "s3://speech/long", request.getfixturevalue("s3"))
    else:
        trial = Trial(tmp_path, str(tmp_path / "root"))
    for seed in range(sequences):
        trial.run_sequence(seed)
    assert trial.landed["stop"] + trial.landed["kill"] and trial.landed["blip"] + trial.landed["outage"]
