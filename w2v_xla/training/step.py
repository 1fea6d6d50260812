"""The work that runs on the device: one graph per bucket to accumulate, one to update, one per bucket to validate.

While some weights are frozen, accumulating and updating have graphs of their own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from w2v_xla.backends import Backend
from w2v_xla.batch import Batch
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import model_on_device
from w2v_xla.checkpoint.pieces import piece_name
from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.lazy import LazyTensor, mapped, zeros
from w2v_xla.model.encoder import Model
from w2v_xla.objectives.base import Objective, objective_of
from w2v_xla.torch_private import foreach, version
from w2v_xla.training.optimizer import Adam, learning_rate


class Scorer:
    """Computes a model's loss. `score` is for validation, without dropout or other noise."""

    def __init__(self, model: Model, objective: Objective, backend: Backend):
        self.model, self.objective, self.backend = model, objective, backend
        whole, compiler = objective.compiles_loss, backend.compiler
        self._outputs = self._forward if whole else compiler.compile_model(model, self._forward)
        self._results = compiler.compile_model(model, self._forward_and_loss) if whole else self._forward_and_loss
        self.score = compiler.graph(self._score, reads=list(model.whole_state().values()))

    def totals(self, batch: Batch, **options: Any) -> tuple[Tensor, ...]:
        return self._results(batch, **options)[0]

    def _forward(self, batch: Batch, **options: Any) -> Any:
        with self.backend.autocast():
            return self.model(batch, **options)

    def _forward_and_loss(self, batch: Batch, **options: Any) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        outputs = self._outputs(batch, **options)
        predictions = () if self.model.training else self.objective.predictions(outputs)
        return self.objective.loss(outputs, batch, self.backend.kernels), predictions

    @torch.no_grad()
    def _score(self, batch: Batch) -> tuple[Tensor, ...]:
        """Returns the totals as one tensor, then the objective's predictions."""
        self.model.eval()
        totals, predictions = self._results(batch)
        return torch.stack(totals), *predictions


class Learner:
    """Owns the weights and the optimizer. On the CPU it trains the tensors of `state` in place."""

    def __init__(self, config: Config, backend: Backend, state: State):
        self.config, self.objective, self.backend = config, objective_of(config), backend
        self.record_fields = (*self.objective.totals, "grad_norm", "applied")  # what `update` returns
        self.model = model_on_device(config, state.model, backend, config.train.shard_weights)
        self.scorer = Scorer(self.model, self.objective, backend)
        self.state = self.model.whole_state()
        trained = {name: weight for name, weight in self.state.items() if weight.requires_grad}
        self.optimizer = Adam(trained, config, backend, state.optimizer, [*filter(self.objective.can_freeze, trained)])
        shard = config.train.shard_weights
        self.gradients = {name: backend.put_state(zeros(weight.shape), shard) for name, weight in trained.items()}
        self.totals = backend.put(torch.zeros(len(self.objective.totals)))
        self.has_hook = has_hook = type(self.objective).after_update is not Objective.after_update
        self.buffers = dict(self.model.named_buffers())
        self.hooks_state = {name: tensor for name, tensor in self.state.items() if has_hook and name not in trained}
        self.ema = {}
        if config.optimizer.ema_decay:
            start = state.ema or {name: mapped(weight, Tensor.clone) for name, weight in state.model.items()}
            unaveraged = self.buffers | self.hooks_state
            for name in self.state:
                self.ema[name] = (
                    unaveraged[name] if name in unaveraged else backend.put_state(start[name], config.shards_optimizer)
                )

        self.graphs = functools.cache(self._make_graphs)
        self.freeze(False)

    def freeze(self, frozen: bool) -> None:
        """From now on `accumulate` and `update` leave out the parameters that the objective can freeze, or none."""
        self.accumulate, self.update = self.graphs(frozen)

    def _make_graphs(self, frozen: bool) -> tuple[Callable[[Batch, Tensor], None], Callable[[Tensor], Tensor]]:
        names, graph = self.optimizer.trained(frozen), self.backend.compiler.graph
        sums = [*(self.gradients[name] for name in names), self.totals]
        averages = [self.ema[name] for name in names if self.ema]  # That of a frozen weight rests with it.
        changed = [*(self.state[name] for name in names), *self.hooks_state.values()]
        resting = [self.state[name] for name in self.state.keys() - {*names, *self.hooks_state}]
        writes = [*changed, *self.optimizer.changing_state(frozen), *averages, *sums]
        return (
            graph(functools.partial(self._accumulate, frozen), reads=list(self.state.values()), writes=sums),
            graph(functools.partial(self._update, frozen), reads=resting, writes=writes),
        )

    def scheduled_values(self, updates_done: int) -> dict[str, float]:
        return {"lr": learning_rate(self.config, updates_done), **self.objective.schedules(updates_done)}

    def schedule(self, updates_done: int) -> Tensor:
        """Returns the scheduled values as one tensor: XLA compiles anew for some Python scalars."""
        return self.backend.put(torch.tensor(list(self.scheduled_values(updates_done).values())))

    def pieces(self) -> dict[str, dict[str, LazyTensor]]:
        """Returns what this process saves of each part of the state. It must be read before the next update."""
        self.backend.wait()
        return {
            part: {
                piece_name(name, region, tensor.shape): piece
                for name, tensor in tensors.items()
                for region, piece in self.backend.pieces(tensor).items()
            }
            for part, tensors in {"model": self.state, "optimizer": self.optimizer.state, "ema": self.ema}.items()
        }

    @torch.no_grad()
    def clear(self) -> None:
        """Forgets what has accumulated."""
        foreach.zero_([*self.backend.peers.local(self.gradients.values()), self.totals])

    def _scheduled(self, schedule: Tensor) -> dict[str, Tensor]:
        return {name: schedule[place] for place, name in enumerate(self.objective.schedules(0), start=1)}

    def _accumulate(self, frozen: bool, batch: Batch, schedule: Tensor) -> None:
        self.model.train()
        self.model.zero_grad()  # It sets each to None, which keeps a frozen weight's sum out of the graph.
        for name in self.optimizer.trained(frozen):
            self.state[name].grad = self.gradients[name]
        versions = {name: version(buffer) for name, buffer in self.buffers.items()}
        totals = self.scorer.totals(batch, **self._scheduled(schedule), **({"frozen": True} if frozen else {}))
        for name, buffer in self.buffers.items():
            if self.model.get_buffer(name) is not buffer or version(buffer) != versions[name]:
                raise W2vError(
                    f"The forward pass changed the buffer {name}, which would then depend on the devices and the "
                    "steps. Change it in the objective's after_update."
                )
        self.optimizer.scaled(totals[0]).backward()
        self.totals += torch.stack(totals).detach()

    @torch.no_grad()
    def _update(self, frozen: bool, schedule: Tensor) -> Tensor:
        """Applies and clears what has accumulated. Returns the values of `record_fields`."""
        peers, names = self.backend.peers, self.optimizer.trained(frozen)
        gradients = {name: self.gradients[name] for name in names}
        peers.sum_gradients(list(gradients.values()), self.totals)
        count = self.totals[self.objective.totals.index(self.objective.count)]
        norm, applied = self.optimizer.step(gradients, count, schedule[0])
        if self.ema:
            rate = applied * (1 - self.config.optimizer.ema_decay)
            averages, weights = (peers.local(part[name] for name in names) for part in (self.ema, self.state))
            foreach.lerp_(averages, weights, [rate] * len(names))
        if self.has_hook:
            state = dict(zip(self.state, peers.local(self.state.values())))
            self.objective.after_update(state, applied, **self._scheduled(schedule))
        record = torch.cat([self.totals, torch.stack([norm, applied])])
        foreach.zero_([*peers.local(gradients.values()), self.totals])
        return record
