"""Reads the TPU compiler's cycle estimates out of its optimised HLO."""

import re
from collections import Counter
from typing import Any, NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<result>.+?) (?P<opcode>[a-z][\w-]*)\(")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_LISTED = 8


class Operation(NamedTuple):
    kind: str
    result: str
    cycles: int


def entry_operations(hlo: str) -> list[Operation]:
    """Returns the top-level operations. Those with no estimate, such as gathers and collectives, have 0 cycles."""
    operations = []
    for line in hlo[hlo.index("\nENTRY ") :].splitlines():
        if match := _INSTRUCTION.match(line):
            cycles = re.search(r'"estimated_cycles":"(\d+)"', line)
            kind = match["opcode"]
            if kind == "fusion":
                kind = "matrix product" if "kind=kOutput" in line else "fused elementwise"
            shapes = ", ".join(re.findall(r"\w+\[[\d,]*\]", match["result"])[:3])
            operations.append(Operation(kind, shapes, int(cycles[1]) if cycles else 0))
    return operations


def summarise(operations: list[Operation]) -> dict[str, Any]:
    """Layers repeat, so operations of one kind and shape count together."""
    cycles: Counter[tuple[str, str]] = Counter()
    counts = Counter((operation.kind, operation.result) for operation in operations)
    for kind, result, estimate in operations:
        cycles[kind, result] += estimate
    kinds = [operation.kind.removesuffix("-start") for operation in operations]
    return {
        "estimated_cycles": cycles.total(),
        "collectives": {kind: kinds.count(kind) for kind in _COLLECTIVES if kind in kinds},
        "largest_operations": [
            {"kind": kind, "result": result, "count": counts[kind, result], "estimated_cycles": total}
            for (kind, result), total in cycles.most_common(_LISTED)
        ],
    }
