"""Compiles a traced graph with libtpu, for a slice that need not exist. It runs in a process of its own, with the
environment that plan/tpu.py gives it: python -m w2v_xla.plan.compiler GRAPH.mlirbc SLICE RESULT.json
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from w2v_xla.plan.hlo import entry_operations, summarise
from w2v_xla.plan.slices import Slice, find_slice

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def compile_graph(path: Path, target: Slice) -> dict[str, Any]:
    """Compiles a graph, and returns its figures for one chip. The optimised HLO is left beside `path`."""
    details = path.with_suffix(".json")
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, path.read_bytes())
        if details.exists():
            _annotate(module, json.loads(details.read_text()), target.chips)
        program = mlir.module_to_bytecode(module)
    topology = f"{target.generation}:{target.topology if target.chips > 1 else '2x2'}"
    devices = topologies.get_topology_desc(topology, "tpu").devices[: target.chips]
    options = compiler.get_compile_options(1, target.chips, np.array([devices]))
    try:
        executable = devices[0].client.compile(program, xla_client.DeviceList(tuple(devices)), options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"out_of_memory": True, "hbm_bytes": _bytes_needed(str(error))}
    memory, costs = executable.get_compiled_memory_stats(), executable.cost_analysis()
    hlo = executable.hlo_modules()[0].to_string()
    path.with_suffix(".hlo").write_text(hlo)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "out_of_memory": False,
        "hbm_bytes": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "bytes_accessed": costs["bytes accessed"],
        "flops": costs["flops"],
        **summarise(entry_operations(hlo)),
    }


def _annotate(module: ir.Module, details: dict[str, Any], chips: int) -> None:
    """Restores what torch_xla passes to the compiler beside the graph: shardings and donated buffers."""
    main = ir.SymbolTable(module.operation)["main"]

    def attributes(tensor_type: Any, split: int | None, replaced_by: int | None = None) -> ir.DictAttr:
        found: dict[str, ir.Attribute] = {}
        if chips > 1:
            tiles = ",".join(str(chips if dim == split else 1) for dim in range(ir.ShapedType(tensor_type).rank))
            sharding = "{replicated}" if split is None else f"{{devices=[{tiles}]<=[{chips}]}}"
            found["mhlo.sharding"] = ir.StringAttr.get(sharding)
        if replaced_by is not None:
            found["tf.aliasing_output"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), replaced_by)
        return ir.DictAttr.get(found)

    arguments = zip(main.type.inputs, details["argument_splits"], details["replaced_by"], strict=True)
    main.arg_attrs = ir.ArrayAttr.get([attributes(*argument) for argument in arguments])
    results = zip(main.type.results, details["result_splits"], strict=True)
    main.result_attrs = ir.ArrayAttr.get([attributes(*result) for result in results])


def _bytes_needed(message: str) -> int | None:
    if match := re.search(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMGT] hbm", message):
        return round(float(match[1]) * _UNITS[match[2]])
    return None


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(compile_graph(Path(sys.argv[1]), find_slice(sys.argv[2]))))
