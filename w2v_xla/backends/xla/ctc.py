"""StaticCtc's loop, in torch_xla's builder. torch_xla would run PyTorch's CTC loss on the host."""

import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as xor

from w2v_xla.backends.static_ctc import LOG_ZERO


def _build_loop(emissions: xb.Op, skips: xb.Op, first: xb.Op) -> xb.Op:
    frames, *shape = emissions.shape().sizes

    def number(beside: xb.Op, value: float, dtype: str = xb.Type.F32) -> xb.Op:
        return xb.Op.scalar(beside.builder(), value, dtype)

    def has_frames(frame: xb.Op, *_: xb.Op) -> xb.Op:
        return frame < number(frame, frames, xb.Type.S32)

    def advance(frame: xb.Op, emissions: xb.Op, skips: xb.Op, arrivals: xb.Op, now: xb.Op, scale: xb.Op) -> list[xb.Op]:
        never, indices = number(frame, LOG_ZERO), [frame, *[number(frame, 0, xb.Type.S32)] * 3]
        stay = now + emissions.dynamic_slice(indices, [1, *shape]).reshape(shape)
        top = stay.reduce(never, xb.Op.make_computation("larger", xb.Op.max, [never, never]), [2])
        stay = (stay - top.broadcast_in_dim(shape, [0, 1])).max(never)
        step, skip = (stay.pad(never, [(0, 0, 0), (0, 0, 0), (by, -by, 0)]) for by in (1, 2))
        skip = skip + skips
        most = stay.max(step).max(skip)
        following = most + ((stay - most).exp() + (step - most).exp() + (skip - most).exp()).log()
        arrivals = arrivals.dynamic_update_slice(now.reshape([1, *shape]), indices)
        return [frame + number(frame, 1, xb.Type.S32), emissions, skips, arrivals, following, scale + top]

    start = [number(first, 0, xb.Type.S32), emissions, skips, emissions.zeros_like(), first]
    ended = xb.Op.mkwhile([*start, number(first, 0).broadcast(shape[:2])], has_frames, advance)
    return xb.Op.tuple([ended.get_tuple_element(index) for index in (3, 4, 5)])


sum_paths = xor.register("sum_paths", _build_loop)
