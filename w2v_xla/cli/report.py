"""Write one self-contained HTML page about a run, or one that lays several over each other."""

import json

from w2v_xla import storage
from w2v_xla.cli.common import Arguments, StrictArgumentParser, command
from w2v_xla.outputs import OutputWriter, Provenance


@command
def main(argv: Arguments) -> None:
    parser = StrictArgumentParser("w2v-report", description=__doc__)
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument("--out", metavar="FILE", help="default: report.html in the first RUN_DIR")
    args = parser.parse_intermixed_args(argv)

    from w2v_xla.report.page import render_report

    path = args.out or storage.join(args.run_dirs[0], "report.html")
    # A later report of the same runs contains the earlier one's data, so it needs no backup.
    provenance = Provenance(cache_key=json.dumps(list(map(storage.absolute, args.run_dirs))))
    content = render_report(*args.run_dirs).encode(errors="backslashreplace")
    OutputWriter("w2v-report").write_bytes(path, content, provenance)
    print(f"Wrote {path}")
