"""The GPU benchmark's results in Markdown: python -m benchmarks.gpu.report RESULTS.json"""

import json
import sys
from pathlib import Path
from typing import Any

RATE = "audio_seconds_per_second"


def markdown(part: str, results: Any) -> str:
    if not (isinstance(results, dict) and all(isinstance(each, dict) and RATE in each for each in results.values())):
        return f"{part}: {json.dumps(results)}\n"
    lines = [f"| {part} | Audio seconds a second | Clips in a step | Peak memory, GiB |", "|---" * 4 + "|"]
    for name, each in results.items():
        memory = f"{each['peak_memory_bytes'] / 2**30:.1f}" if "peak_memory_bytes" in each else ""
        lines.append(f"| {name} | {each[RATE]:,.0f} | {each.get('clips_in_a_step', '')} | {memory} |")
    for each in results.values():
        top = list(each.get("profile", {}).items())[:10]
        lines += [f"{milliseconds:8.1f} ms  {kernel[:90]}" for kernel, milliseconds in top]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for item in json.loads(Path(sys.argv[1]).read_text()).items():
        print(markdown(*item))
