"""The checks that need no run."""

import time

import torch
from torch import Tensor

from w2v_xla.backends import Backend
from w2v_xla.backends.base import DTYPES
from w2v_xla.batch import Batch
from w2v_xla.check.findings import FAILED, PASSED, SKIPPED, Finding

_PRODUCTS = 4  # in a graph
_SECONDS = 1.0


def collectives(name: str, backend: Backend) -> Finding:
    """Each device is given its own number, and all must come to the sum."""
    layout = backend.layout
    if layout.devices == 1:
        return Finding(name, SKIPPED, "There is one device")
    numbers = torch.tensor(layout.share(0), dtype=torch.int32) + 1
    rows = numbers[:, None]
    batch = Batch(waveforms=rows.float(), lengths=numbers, noise_keys=numbers, masked_frames=rows, kept_layers=rows > 0)
    total = backend.compiler.graph(lambda batch: batch.waveforms.sum(0))(backend.put_batch(batch))
    backend.peers.sum([total])
    sums, expected = backend.peers.gather(backend.fetch([total])[0].item()), sum(range(layout.devices + 1))
    detail = f"The sum over {layout.devices} devices is {', '.join(f'{each:g}' for each in set(sums))}"
    if set(sums) == {expected}:
        return Finding(name, PASSED, detail)
    return Finding(name, FAILED, f"{detail}, and should be {expected}")


def teraflops(backend: Backend, on_cpu: bool) -> float:
    """Measures one device's TFLOP/s, in large matrix products in the run's precision."""
    size = 512 if on_cpu else 8192
    matrix = backend.put((torch.randn(size, size) / size**0.5).to(DTYPES[backend.precision]))

    @backend.compiler.graph
    def multiply(x: Tensor) -> Tensor:
        product = x
        for _ in range(_PRODUCTS):
            product = product @ x
        return product

    def seconds_for(count: int) -> float:
        start = time.monotonic()
        for _ in range(count):
            result = multiply(matrix)
        backend.wait()
        del result  # Only now: a lazy device skips what nobody holds.
        return time.monotonic() - start

    seconds_for(3)  # These compile.
    count = backend.peers.gather(max(1, min(200, round(_SECONDS / seconds_for(1)))))[0]
    return count * _PRODUCTS * 2 * size**3 / seconds_for(count) / 1e12
