"""What the checks found, on its way from the processes that made them."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
DROPPED = "dropped"  # A compiler or a kernel that a run would go on without.
BEGUN = "begun"


@dataclass
class Finding:
    name: str
    status: str
    detail: str = ""
    figures: dict[str, float | str] = field(default_factory=dict)


def append(path: Path, finding: Finding) -> None:
    with open(path, "a") as file:
        file.write(json.dumps(dataclasses.asdict(finding)) + "\n")


def collect(folder: Path) -> list[Finding]:
    """Merges the local processes' findings. A failure in any counts, and so does a check that one never ended."""
    found: dict[str, Finding] = {}
    for path in sorted(folder.glob("*.jsonl")):
        lines = (Finding(**json.loads(line)) for line in path.read_text().splitlines())
        for name, finding in {finding.name: finding for finding in lines}.items():
            if name not in found or _severity(finding) > _severity(found[name]):
                found[name] = finding
    unended = "The process ended in this check. Its own output, above, may say why."
    return [Finding(f.name, FAILED, unended) if f.status == BEGUN else f for f in found.values()]


def _severity(finding: Finding) -> int:
    return {BEGUN: 1, FAILED: 2}.get(finding.status, 0)
