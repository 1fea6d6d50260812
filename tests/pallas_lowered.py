"""Traces the trainer's step for 8 chips with the Pallas kernels, and describes their calls in a file."""

import base64
import json
import re
import sys
from pathlib import Path

import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tests.helpers import micro
from w2v_xla.backends.xla.pallas import attention_if_installed
from w2v_xla.backends.xla.sharding import device_mesh
from w2v_xla.backends.xla.tracing import TracingBackend
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import meta_weights
from w2v_xla.training.step import Learner


def target(value):
    """Of the custom call that made it, past the annotations that only mark it."""
    name = value.owner.attributes["call_target_name"].value
    return target(value.owner.operands[0]) if name == "Sharding" else name


def described(call):
    body = base64.b64decode(json.loads(call.attributes["backend_config"].value)["custom_call_config"]["body"])
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        version = ir.Module.parse(body).operation.attributes["stable_mosaic.version"].value
    results = re.findall(r"tensor<(\w+)>", str(call.result.type))
    return {"version": version, "results": results, "operands_from": list(map(target, call.operands))}


def calls(backend, width):
    config = micro(f"model.encoder_embed_dim={2 * width}")
    with torch.device("meta"):
        learner = Learner(config, backend, State(meta_weights(config)))
    batch = backend.put_batch(learner.objective.collater().empty(3, 4000))
    bytecode, _ = backend.program(learner.accumulate, batch, learner.schedule(0))
    with ir.Context() as context:
        stablehlo.register_dialect(context)
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        operations = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0].operations
        return [described(op) for op in operations if str(op).count("@tpu_custom_call")]


if __name__ == "__main__":
    backend = TracingBackend(8, "bf16")
    backend.kernels.faster_attention = attention_if_installed(device_mesh())
    Path(sys.argv[1]).write_text(json.dumps({width: calls(backend, width) for width in (64, 80, 120)}))
