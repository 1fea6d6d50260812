"""A plan as lines for the terminal."""

from typing import Any

from w2v_xla.chips import CHIPS, GIB
from w2v_xla.config import Config, with_settings
from w2v_xla.objectives.base import objective_of
from w2v_xla.plan.slices import Slice
from w2v_xla.plan.tpu import USABLE_HBM
from w2v_xla.training.costs import state_bytes
from w2v_xla.training.summary import bucket_lines, corpus_lines, data_lines, layout_line

_SMALLEST_CHIP = "v5e"
# Beyond this share of a chip, the state leaves too little for a useful micro-batch.
_ROOM_FOR_STATE = 0.75


def plan_lines(plan: dict[str, Any], config: Config, target: Slice | None = None) -> list[str]:
    graphs, memory = plan["graphs"], plan["memory_bytes"]
    lines = [f"Model       {plan['parameters']:,} parameters, {plan['precision']}"]
    if plan["data"]:
        lines += [*data_lines(plan["data"], config), *corpus_lines(plan["corpora"])]
    else:
        lines.append(f"Data        none given: this is the longest of up to {config.data.num_buckets} buckets")
    lines += objective_of(config).warnings(plan["data"] or {})
    lines += bucket_lines(plan["buckets"])
    if others := plan["other_bucket_counts"]:
        lines += [
            "Other bucket counts  " + "".join(f"{other['num_buckets']:>10}" for other in others),
            "            padding  " + "".join(f"{other['padding_fraction']:>10.1%}" for other in others),
            "       hours a pass  " + "".join(f"{other['hours_per_pass']:>10,.2f}" for other in others),
        ]
    return [
        *lines,
        f"Graphs      {sum(graphs.values())}: " + ", ".join(f"{count} {kind}" for kind, count in graphs.items()),
        layout_line(config, plan["devices"], plan["accumulation_steps"]),
        f"Arithmetic  {plan['flops_per_update'] / 1e12:,.3f} TFLOP an update, in matrix products",
        f"Memory      roughly {_size(sum(memory.values()))} on each device: "
        + ", ".join(f"{part} {_size(size)}" for part, size in memory.items() if size),
        *_sharding_lines(plan, config, target.generation if target else _SMALLEST_CHIP),
    ]


def _sharding_lines(plan: dict[str, Any], config: Config, chip: str) -> list[str]:
    state, room = sum(state_bytes(config, plan["devices"]).values()), USABLE_HBM * CHIPS[chip].hbm_bytes
    if state <= _ROOM_FOR_STATE * room:
        return []
    too_big = f"            The state takes {_size(state)}, and a {chip} chip has {_size(room)} for it and the step."
    if plan["devices"] == 1:
        return [too_big, "            On several devices (--devices N), train.shard_weights=true splits it."]
    if config.train.shard_weights:
        return [too_big, "            More devices would each hold less of it."]
    split = sum(state_bytes(with_settings(config, {"train.shard_weights": True}), plan["devices"]).values())
    return [too_big, f"            With train.shard_weights=true it takes {_size(split)}."]


def tpu_lines(tpu: dict[str, Any], plan: dict[str, Any], config: Config) -> list[str]:
    lines = [f"TPU         {tpu['slice']}: the program for all {tpu['chips']} chip(s). Figures are for one chip."]
    lines.append("            A step here has one micro-batch and no Pallas kernel. A run may take larger steps.")
    for graph in tpu["graphs"]:
        lines += _graph_lines(graph)
    if tpu["fits"]:
        step, optimizer = (tpu["graphs"][index]["estimated_seconds"] for index in (0, -1))
        seconds = step * plan["accumulation_steps"] + optimizer
        lines.append(
            f"Estimate    {seconds:.3g} s an update and {seconds * config.train.max_updates / 3600:,.1f} hours for "
            "the run, from the compiler's figures for the largest bucket, without communication. Not a measurement."
        )
    needed = _size(tpu["hbm_bytes"]) if tpu["hbm_bytes"] else "more than all"
    verdict = "fits" if tpu["fits"] else "does not fit"
    lines.append(f"HBM         {needed} of {_size(tpu['hbm_capacity_bytes'])} on each chip: {verdict}")
    return lines if tpu["fits"] else lines + [f"            {advice}" for advice in _advice(tpu, plan, config)]


def _graph_lines(graph: dict[str, Any]) -> list[str]:
    title = f"Graph       {graph['name']}: "
    if graph["out_of_memory"]:
        return [title + "the compiler ran out of HBM"]
    cycles = graph["estimated_cycles"]
    return [
        title + f"HBM {_size(graph['hbm_bytes'])} ({_size(graph['temporary_bytes'])} temporary), "
        f"{graph['bytes_accessed'] / 1e9:.2f} GB accessed",
        f"            estimated {cycles / 1e6:,.2f} M cycles (the matrix units' floor is "
        f"{graph['matrix_floor_cycles'] / 1e6:,.2f} M), an estimated {graph['estimated_seconds'] * 1e3:.3g} ms",
        *(
            f"          {op['estimated_cycles'] / max(cycles, 1):>7.1%} {op['count']:>4} x {op['kind']} {op['result']}"
            for op in graph["largest_operations"][: 3 if graph["name"] == "optimizer" else None]
        ),
    ]


def _advice(tpu: dict[str, Any], plan: dict[str, Any], config: Config) -> list[str]:
    memory, train = plan["memory_bytes"], config.train
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    room = USABLE_HBM * tpu["hbm_capacity_bytes"] - state
    advice = []
    if room > 0:
        excess = (tpu["hbm_bytes"] - state if tpu["hbm_bytes"] else 2 * memory["activations"]) / room
        seconds = (train.device_batch_seconds or 0) / max(2, int(excess) + 1)
        longest = int(seconds * config.data.sample_rate)
        crop = f" and data.max_samples={longest}" if longest < config.data.max_samples else ""
        advice.append(f"Try train.device_batch_seconds={seconds:.10g}{crop}. The update keeps its size.")
    if room > 0 and not config.model.checkpoint_activations:
        advice.append("model.checkpoint_activations=true trades a second forward pass for memory.")
    if not config.shards_optimizer and tpu["chips"] > 1:
        advice.append(f"optimizer.shard_state=true splits {_size(memory['optimizer'])} among the chips.")
    if not train.shard_weights and tpu["chips"] > 1:
        advice.append(
            f"train.shard_weights=true splits all {_size(state)} of the state, for more traffic between them."
        )
    return advice or ["The weights and the optimizer alone are too large. Choose a smaller model or a larger slice."]


def _size(size: float) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"
