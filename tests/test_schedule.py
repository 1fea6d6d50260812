"""Buckets, and which clips each update, device and host gets."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from tests.helpers import micro, reader_of
from w2v_xla import W2vError, load_config
from w2v_xla.data.buckets import best_ceilings, cover_whole_clips, make_buckets, padding_fraction
from w2v_xla.data.layout import Layout
from w2v_xla.data.loader import load_steps
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import NO_CLIP, TrainingSchedule, shuffled, validation_steps
from w2v_xla.data.sources import open_corpus
from w2v_xla.data.table import TableBuilder


def made_up_corpus(clips, longest=4000):
    builder = TableBuilder("made up", "/")
    for clip, length in enumerate(np.random.default_rng(0).integers(1000, longest, clips)):
        builder.add(f"{clip}.wav", length)
    return Mixture([builder.build()])


def buckets_of(clips, *overrides):
    return make_buckets(made_up_corpus(clips), micro(*overrides), 3)


@pytest.mark.parametrize("seed", range(10))
def test_buckets_pad_the_least_possible(seed):
    rng = np.random.default_rng(seed)
    values, weights = np.sort(rng.choice(100, 9, replace=False)), rng.integers(1, 20, 9)

    def cost(ceilings):
        return np.asarray(ceilings)[np.searchsorted(ceilings, values)] @ weights

    least = min(cost([*others, values[-1]]) for others in itertools.combinations(values[:-1], 3))
    assert cost(best_ceilings(values, weights, 4)) == least


def test_padding_on_real_speech(speech):
    config = load_config("tpu_base")
    buckets = make_buckets(Mixture([open_corpus(str(speech / "train"), "train", config.data)]), config, 8)
    assert padding_fraction(buckets) < 0.033  # Percentiles give 0.058.


def test_cropping_pads_nothing():
    assert padding_fraction(buckets_of(200, "data.fit=crop")) == 0 < padding_fraction(buckets_of(200))


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_the_shuffle_is_a_permutation(size):
    first, second = (shuffled(np.arange(size), size, np.full(size, key)).tolist() for key in (1, 2))
    assert sorted(first) == list(range(size)) and (first != second or size < 5)


def test_every_clip_is_drawn_about_equally_often():
    schedule = TrainingSchedule(buckets_of(200), 1, 2)
    steps = schedule.steps(0, round(10 * schedule.updates_per_pass), Layout())
    draws = Counter(clip for step in steps for clip in step.micro_batches[0].clips)
    assert len(draws) == 200 and set(draws.values()) <= {9, 10, 11}


def test_an_update_depends_on_the_seed_and_its_number_alone():
    buckets = buckets_of(50)
    whole = list(TrainingSchedule(buckets, 1, 2).steps(0, 60, Layout()))
    assert list(TrainingSchedule(buckets, 1, 2).steps(37, 60, Layout())) == whole[74:]
    assert list(TrainingSchedule(buckets, 2, 2).steps(0, 60, Layout())) != whole


def test_the_number_of_workers_changes_nothing(corpus):
    results = []
    for workers in (0, 2):
        config = micro(f"data.num_workers={workers}")
        clips = open_corpus(str(corpus), "train", config.data)
        schedule = TrainingSchedule(make_buckets(Mixture([clips]), config, 2), 1, 2)
        with load_steps(reader_of(clips, config), schedule.steps(0, 5, Layout())) as loaded:
            results.append([step.batch.tensors() for step in loaded])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("hosts", [2, 4, 16])
def test_hosts_shares_are_disjoint_complete_and_of_one_shape(hosts):
    schedule = TrainingSchedule(buckets_of(5000), 1, 128)
    for update in range(12):
        alone = [step.micro_batches[0] for step in schedule.steps(update, update + 1, Layout())]
        shares = [list(schedule.steps(update, update + 1, Layout(4 * hosts, hosts, host))) for host in range(hosts)]
        assert [batch for steps in zip(*shares) for step in steps for batch in step.micro_batches] == alone
        shapes = {(s.samples, len(s.micro_batches), len(s.micro_batches[0].clips)) for each in shares for s in each}
        assert len(shapes) == 1
        rows = [seed for batch in alone for seed in batch.row_seeds]
        assert len(set(rows)) == len(rows)


@pytest.mark.parametrize(("clips", "devices", "hosts"), [(1, 8, 1), (1, 8, 2), (37, 1, 1), (37, 8, 4)])
def test_validation_holds_each_clip_once_and_gives_all_hosts_the_same_steps(clips, devices, hosts):
    covered = cover_whole_clips(made_up_corpus(clips), micro(), 3)
    shares = [[step for _, step in validation_steps(*covered, Layout(devices, hosts, host))] for host in range(hosts)]
    seen = [clip for steps in shares for step in steps for batch in step.micro_batches for clip in batch.clips]
    assert sorted(clip for clip in seen if clip != NO_CLIP) == list(range(clips))
    assert len({tuple(step.samples for step in steps) for steps in shares}) == 1


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_validation_holds_every_sample_of_long_clips_once(fit):
    corpus = made_up_corpus(20, longest=50_000)
    times_seen = [np.zeros(length, int) for length in corpus.lengths]
    for _, step in validation_steps(*cover_whole_clips(corpus, micro(f"data.fit={fit}"), 3), Layout(2)):
        for batch in step.micro_batches:
            for clip, span in zip(batch.clips, batch.spans):
                start, count = span or (0, step.samples)
                assert count <= step.samples <= 4000
                if clip != NO_CLIP:
                    times_seen[clip][start : start + count] += 1
    assert set(np.concatenate(times_seen)) == {1}


def test_a_batch_that_cannot_be_shared_out_gets_values_that_can():
    with pytest.raises(W2vError, match=r"among 3 device.*batch_seconds=5512\.5 or train\.batch_seconds=5775") as error:
        Layout(3).accumulation_steps(load_config("tpu_base").train)
    suggestion = str(error.value).rpartition(" ")[2].rstrip(".")
    assert Layout(3).accumulation_steps(load_config("tpu_base", [suggestion]).train) == 22
