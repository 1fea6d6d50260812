"""w2v-train under TorchTPU's own torch.compile, whose programs XLA's CPU plugin compiles but cannot run.

    python -m tests.torch_tpu_lowered ARGUMENTS_OF_W2V_TRAIN...

Tracing, the split into two passes and the lowering are TorchTPU's. Each lowered program goes to a second process, which
runs it on jaxlib's CPU client: the two copies of XLA cannot share one. The last line of stdout is a JSON list with the
number of distinct programs before the first compilation, before each update, and at the end.
"""

import functools
import json
import math
import pickle
import re
import subprocess
import sys


def serve_programs():
    import jax
    import numpy as np
    from jax._src import compiler
    from jax._src.lib import xla_client

    jax.config.update("jax_enable_x64", True)
    device, programs = jax.devices("cpu")[0], {}
    while sys.stdin.buffer.peek(1):
        text, arguments = pickle.load(sys.stdin.buffer)
        if text not in programs:
            options = compiler.get_compile_options(1, 1)
            programs[text] = device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)
        results = programs[text].execute([jax.device_put(x, device) for x in arguments])
        pickle.dump([np.asarray(x) for x in results], sys.stdout.buffer)
        sys.stdout.flush()


def run_training(arguments):
    import torch
    from torch_tpu._internal.compile.torch_tpu_compiled_executable import TorchTpuCompiledExecutable

    from w2v_xla.backends.select import register_torch_tpu
    from w2v_xla.cli.train import main
    from w2v_xla.training.loop import Trainer

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-m", "tests.torch_tpu_lowered"], **pipes)
    executables, program_counts = {}, []

    def read_buffer(x, shape):
        """A program takes the buffer under a view, and not the view, unless that repeats its elements."""
        if 0 in x.stride() and list(x.shape) == shape:
            return x.detach().cpu().numpy()
        return x.detach().as_strided([math.prod(shape)], [1], x.storage_offset()).cpu().numpy().reshape(shape)

    def execute_on_server(executable, *inputs):
        inputs = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], (list, tuple)) else inputs
        executables[id(executable)] = executable
        signature = re.search(r"@main\((.*?)\) ->", executable.mlir_text)[1]
        shapes = [list(map(int, re.findall(r"(\d+)x", kind))) for kind in re.findall(r"tensor<(\w+)>", signature)]
        arrays = [read_buffer(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
        pickle.dump((executable.mlir_text, arrays), server.stdin)
        server.stdin.flush()
        results = [torch.tensor(x).to("tpu") for x in pickle.load(server.stdout)]
        return executable._reconstruct_fx_outputs_fn(inputs, results)

    def record_count_before(method):
        @functools.wraps(method)
        def call(*arguments):
            program_counts.append(len(executables))
            return method(*arguments)

        return call

    register_torch_tpu(on_tpu=False)  # It replaces torch.compile.
    compile_for_tpu, debug_options = torch.compile, {"serializable": False, "debug_callback": lambda _: None}
    torch.compile = lambda function, **keywords: compile_for_tpu(function, **keywords | {"options": debug_options})
    TorchTpuCompiledExecutable.__call__ = execute_on_server
    Trainer.run, Trainer._train_one_update = map(record_count_before, (Trainer.run, Trainer._train_one_update))
    with server:
        status = main(arguments)
    print(json.dumps([*program_counts, len(executables)]))
    return status


if __name__ == "__main__":
    sys.exit(run_training(sys.argv[1:]) if sys.argv[1:] else serve_programs())
