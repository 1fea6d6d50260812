"""w2v-train as one of two XLA hosts, of which HOST_INDEX says which.

XLA's CPU client cannot span processes. So each host has a client of its own, and what the chips would sum within a
graph is summed over gloo before the update. The rendezvous, the uploads of a host's own rows, the heartbeat, saving
and stopping are a pod's.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from w2v_xla.backends.peers import lost_contact
from w2v_xla.backends.xla import backend, private
from w2v_xla.cli.train import main
from w2v_xla.data.layout import Layout
from w2v_xla.training.step import Learner, Scorer


def summed(xla, tensors):
    sums = xla.fetch(tensors)
    try:
        for tensor in sums:
            dist.all_reduce(tensor)
    except RuntimeError as error:
        raise lost_contact(error) from None
    return [xla.put(tensor) for tensor in sums]


def graphs_that_sum(learner, frozen, make=Learner._make_graphs):
    accumulate, update = make(learner, frozen)

    @torch.no_grad()
    def sum_and_update(schedule):
        sums = [*learner.gradients.values(), learner.totals]
        for tensor, total in zip(sums, summed(learner.backend, sums)):
            private.rebind(tensor, total)
        return update(schedule)

    return accumulate, sum_and_update


def scorer_that_sums(scorer, *arguments, start=Scorer.__init__):
    start(scorer, *arguments)
    score = scorer.score
    scorer.score = lambda batch: tuple(summed(scorer.backend, score(batch)))


if __name__ == "__main__":
    xr.process_count, xr.process_index = (lambda: 2), (lambda: int(os.environ["HOST_INDEX"]))
    backend.Layout = lambda devices, *host: Layout(2 * devices, *host)
    Learner._make_graphs, Scorer.__init__ = graphs_that_sum, scorer_that_sums
    sys.exit(main(sys.argv[1:]))
