"""Makes the checks, in a process of its own for each device or host, so that a crash of the runtime is a finding too:
python -m w2v_xla.check.worker FOLDER key=value ...
"""

import contextlib
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from w2v_xla import storage
from w2v_xla.backends import Backend, open_backend, resolve_device
from w2v_xla.backends.self_check.run import self_check
from w2v_xla.check import findings, probes
from w2v_xla.check.findings import BEGUN, DROPPED, FAILED, PASSED, SKIPPED, Finding
from w2v_xla.check.runs import SmallRuns
from w2v_xla.check.settings import small_config
from w2v_xla.config import Config, with_settings
from w2v_xla.errors import EXIT_INTERRUPTED, W2vError, in_one_line
from w2v_xla.training.signals import stop_on_signals


class Checker:
    backend: Backend
    runs: SmallRuns

    def __init__(self, config: Config, note: Callable[[Finding], None]):
        self.config, self.note = config, note

    def run(self) -> bool:
        """Returns False if an error cut the checks short. Other processes may then wait for this one, and must not."""
        if not self._check("devices", self._open):
            return False
        checks = {
            "self-check": self._self_check,
            "collectives": lambda name: probes.collectives(name, self.backend),
            "pretraining": lambda name: self.runs.against_the_cpu(name, "pretrain"),
            "save and resume": self._after_a_run(lambda name: self.runs.resume(name)),
            "fine-tuning": lambda name: self.runs.against_the_cpu(name, "ctc"),
            "compilations": self._after_a_run(lambda name: self.runs.compilations(name)),
            "speed": self._after_a_run(self._speed),
        }
        with self._scratch_folder() as folder:
            self.runs = SmallRuns(self.backend, self.config, folder)
            for name, check in checks.items():
                if not self._check(name, check) and self.backend.peers.count > 1:
                    return False
        self.backend.peers.close()
        return True

    def _check(self, name: str, check: Callable[[str], Finding]) -> bool:
        self.note(Finding(name, BEGUN))
        try:
            self.note(check(name))
        except Exception as error:
            self.note(Finding(name, FAILED, str(error) if isinstance(error, W2vError) else in_one_line(error)))
            return False
        return True

    def _after_a_run(self, check: Callable[[str], Finding]) -> Callable[[str], Finding]:
        return lambda name: check(name) if "pretrain" in self.runs.lines else Finding(name, SKIPPED, "No run has ended")

    @contextlib.contextmanager
    def _scratch_folder(self) -> Iterator[str]:
        """Yields a temporary folder within run_dir, beside any run that is there."""
        run_dir, peers = storage.absolute(self.config.run_dir), self.backend.peers
        folder = storage.join(run_dir, f"w2v-check-{peers.gather(uuid.uuid4().hex[:8])[0]}")
        made = [] if storage.is_url(run_dir) else [place for place in Path(folder).parents if not os.path.exists(place)]
        try:
            yield folder
        finally:
            if peers.index == 0:
                with contextlib.suppress(OSError, W2vError):  # The runs have reported a storage that fails.
                    storage.remove(folder)
                    for place in made:
                        place.rmdir()

    def _open(self, name: str) -> Finding:
        backend = self.backend = open_backend(self.config.device, self.config.train)
        layout = backend.layout
        detail = f"{layout.devices} x {backend.description} in {layout.processes} process(es), {backend.precision}"
        figures = {"device": backend.description, "precision": backend.precision}
        return Finding(name, PASSED, detail, {**figures, "devices": layout.devices, "processes": layout.processes})

    def _self_check(self, name: str) -> Finding:
        with_every_kernel = with_settings(self.config, {"objective": "ctc", "model.checkpoint_activations": True})
        self.backend, found = self_check(self.backend, with_every_kernel)
        self.runs.backend = self.backend
        figures: dict[str, float | str] = {each: DROPPED if problem else PASSED for each, problem in found.items()}
        if problems := [f"{each} {problem}" for each, problem in found.items() if problem]:
            return Finding(name, DROPPED, "; ".join(problems), figures)
        return Finding(name, PASSED, f"As the plain forms: {', '.join(figures)}", figures)

    def _speed(self, name: str) -> Finding:
        rate = probes.teraflops(self.backend, on_cpu=resolve_device(self.config.device) in ("cpu", "xla"))
        audio = self.runs.audio_seconds_per_second()
        detail = f"{rate:.3g} TFLOP/s a device in matrix products; {audio:,.0f} audio s/s for the check's small model"
        return Finding(name, PASSED, detail, {"teraflops_per_device": rate, "audio_seconds_per_second": audio})


def main(folder: str, *overrides: str) -> int:
    place = os.environ.get("LOCAL_RANK", "0")

    def note(finding: Finding) -> None:
        findings.append(Path(folder, f"{place}.jsonl"), finding)
        if finding.status == BEGUN and place == "0":
            print(f"Checking {finding.name} ...", file=sys.stderr, flush=True)

    log = logging.getLogger("w2v_xla")
    log.propagate = False  # The small runs' own lines would bury the findings.
    log.addHandler(logging.NullHandler())
    try:
        with stop_on_signals():
            return 0 if Checker(small_config(overrides), note).run() else 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
