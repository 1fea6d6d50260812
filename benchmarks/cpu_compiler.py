"""w2v_xla.plan.compiler, with XLA's CPU compiler in the place of libtpu and a CPU device for each chip.

Operations, collectives and the bytes of arguments are what a TPU would get. Fusion and temporary memory are the CPU's,
and there are no cycles.
"""

import runpy
import sys
import types

import jax
from jax.experimental import topologies

from w2v_xla.plan.slices import find_slice

jax.config.update("jax_num_cpu_devices", find_slice(sys.argv[2]).chips)
topologies.get_topology_desc = lambda *_: types.SimpleNamespace(devices=jax.devices())
client = type(jax.devices()[0].client)
client.compile = client.compile_and_load  # The CPU's client has no compiler that stands apart from its devices.
runpy.run_module("w2v_xla.plan.compiler", run_name="__main__")
