"""All tools compile at once, beside the hardware tests. Then each has the GPU to itself."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.gpu import ours
from benchmarks.gpu.timing import Size
from benchmarks.gpu.whole_run import whole_run
from benchmarks.processes import ROOT, start_logged
from benchmarks.transcribing import on_mixed_lengths
from w2v_xla.errors import in_one_line

_TASKS = ("pretraining", "fine_tuning")
_side: Any  # in a worker


def parts(folder: Path, size: Size) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives each part's name and results as they come. A part may come in several pieces."""
    pytest = [sys.executable, "-m", "pytest", *sorted(ROOT.glob("tests/test_hardware*.py"))]
    pytest += ["-mhardware", "-kcuda", "-n8", "--dist=worksteal", "-rA", "--durations=0"]
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "tests/cache"), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    tests = start_logged([*pytest, f"--junitxml={folder}/tests/report.xml"], folder / "tests", caches)
    compiling = {name: _worker(folder / name) for name in ("w2v_xla", "static_step")}
    sides = {(task, tool): _worker(folder / task / tool) for task in _TASKS for tool in ("ours", "peer")}
    try:
        compiled = [
            worker.apply_async(ours.compile_buckets, (size, name == "static_step", folder / f"{name}.json"))
            for name, worker in compiling.items()
        ]
        prepared = [worker.apply_async(_prepare, (*key, size)) for key, worker in sides.items()]
        tests.wait()
        yield "hardware_tests", _outcomes(folder / "tests/report.xml")
        for each in (compiled[0], *prepared):
            each.wait()
        while not compiled[1].ready() and not (folder / "static_step.json").exists():
            compiled[1].wait(1)
        for worker in compiling.values():  # All 8 buckets of the whole step would take longer than the rest together.
            worker.terminate()
        errors = [_or_error(each.get) for each in compiled if each.ready() and not each.successful()]
        yield (
            "compiling",
            errors[0] if errors else {x: json.loads((folder / f"{x}.json").read_text()) for x in compiling},
        )
        for ((task, _), worker), preparation in zip(sides.items(), prepared):
            yield task, _or_error(worker.apply_async(_measure).get if preparation.successful() else preparation.get)
            worker.terminate()
    finally:
        tests.kill()
        for worker in (*compiling.values(), *sides.values()):
            worker.terminate()
    yield "whole_run", _or_error(lambda: whole_run(folder / "whole_run", size))
    yield "transcribing", _or_error(lambda: on_mixed_lengths(folder / "transcribing", size.device, size.transcribing))


def _or_error(measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A rented machine's minutes should not all be lost to one part."""
    try:
        return measure()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": in_one_line(error)}


def _worker(cache: Path) -> Pool:
    return multiprocessing.get_context("spawn").Pool(1, _start, (cache,))


def _start(cache: Path) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    torch.set_num_threads(1)


def _prepare(task: str, tool: str, size: Size) -> None:
    global _side
    _side = importlib.import_module(f"benchmarks.gpu.{tool}").Updates(task, size)
    gc.collect()
    torch.cuda.empty_cache()


def _measure() -> dict[str, Any]:
    return dict(_side.measure())


def _outcomes(report: Path) -> dict[str, int]:
    suite = ElementTree.parse(report).getroot()[0]
    tests, failures, errors, skipped = (int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped"))
    return {"passed": tests - failures - errors - skipped, "failed": failures + errors, "skipped": skipped}
