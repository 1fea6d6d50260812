"""The graphs that a TPU would get."""

import hashlib
import json

import pytest

from benchmarks import collectives
from benchmarks.same_numbers_side import TPU_SHAPES, record_graph
from tests.helpers import micro, needs_xla
from w2v_xla import load_config
from w2v_xla.checkpoint.models import meta_weights
from w2v_xla.plan.tpu import trace_graphs

pytestmark = needs_xla
# Of 7d58885's step and optimizer: how many operations, and a digest of them all with their shapes and attributes.
ESTIMATED = {
    "tpu_base": [(5949, "1e1c7c6c25cad73c"), (5915, "b65433a3286613e5")],
    "tpu_large": [(7730, "eb97d16ec86fd8d7"), (11401, "fb1366947ac8541d")],
}


def described(graph):
    operations = record_graph(graph)["operations"]
    return operations.total(), hashlib.sha256(json.dumps(operations, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("preset", ["tpu_base", pytest.param("tpu_large", marks=pytest.mark.slow)])
def test_one_micro_batch_with_the_usual_attention_is_the_graph_of_the_compilers_estimates(preset, tmp_path):
    """To change it, take the estimates in docs/ again with libtpu, or say there that they are of another."""
    shapes = {"step": TPU_SHAPES[preset], "optimizer": None}
    graphs = trace_graphs(load_config(preset), shapes, collectives.SLICE, "bf16", tmp_path)
    assert list(map(described, graphs.values())) == ESTIMATED[preset]


@pytest.mark.slow
def test_a_larger_step_exchanges_each_gradient_once_and_nothing_else(tmp_path):
    config = micro("train.batches_per_step=4", "model.cross_sample_negatives=2")
    (graph,) = trace_graphs(config, {"step": [2, 4000]}, collectives.SLICE, "bf16", tmp_path).values()
    exchanged = collectives.numbers_exchanged(collectives.partitioned(graph))
    parameters = sum(weight.numel() for weight in meta_weights(config).values())
    # The first layer's weights are summed once more for its norm's statistics, and there are the totals.
    assert exchanged.keys() == {"all-reduce"} and parameters < exchanged["all-reduce"] < parameters + 1000
