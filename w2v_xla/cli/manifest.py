"""Write train, valid and test manifests for folders of audio or for corpora, or check a manifest."""

import sys

from w2v_xla import storage
from w2v_xla.cli.common import Arguments, StrictArgumentParser, command
from w2v_xla.data.audio import MAX_RATE, MIN_RATE
from w2v_xla.data.manifests import SPLITS
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.base import Reading, resolve_path
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.prepare.check import check
from w2v_xla.prepare.manifests import Request, write_manifests
from w2v_xla.prepare.validation import WAYS


@command
def main(argv: Arguments) -> int:
    statuses = "Exit status: 0 done, 1 held-out clips or many others cannot be read, 2 bad input."
    parser = StrictArgumentParser("w2v-manifest", description=__doc__, epilog=statuses)
    kinds = (
        "audio, with any ELAN, TextGrid, SRT or VTT files; or a corpus: Common Voice, Kaldi, Lhotse, NeMo, "
        "LibriSpeech, fairseq, tar or parquet"
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help=kinds)
    for split in SPLITS:
        outright = f"a source of {split} clips, whatever its name says; may be given several times"
        parser.add_argument(f"--{split}", action="append", default=[], metavar="SOURCE", help=outright)
    beside = "of the transcripts or annotations to read beside the audio, such as .mb or .eaf; '' reads none"
    parser.add_argument("--text-suffix", metavar="SUFFIX", help=beside)
    tier = "the tier that holds the transcription; tx also takes tx@Anna; may have a *, and be given several times"
    parser.add_argument("--tier", action="append", default=[], metavar="NAME", help=tier)
    reviewed = "a draft or a listing, or a directory of them, whose text a person has reviewed; may be repeated"
    parser.add_argument("--reviewed", action="append", default=[], metavar="PATH", help=reviewed)
    parser.add_argument("--check", metavar="MANIFEST", help="compare each row with its file; exits with 1 on a fault")
    parser.add_argument("--out", metavar="DIR", help="where to write; with --check, a corrected copy")
    parser.add_argument("--vad", action="store_true", help="list only the speech, in segments of 2 to 15.6 s")
    parser.add_argument("--pack", action="store_true", help="write the clips as FLAC into tar shards")
    share = "of a corpus that has no validation split of its own (%(default)s)"
    parser.add_argument("--valid-fraction", type=float, default=0.01, metavar="F", help=share)
    way = "set aside whole recordings (the default), whole speakers, or the end of each recording"
    parser.add_argument("--valid-by", type=str.lower, choices=WAYS, default=WAYS[0], help=way)
    parser.add_argument("--sample-rate", type=int, default=16_000, help="of counts and of shards (%(default)s)")
    parser.add_argument("--force", action="store_true", help="replace shards, and set earlier manifests aside")
    parser.add_argument("--skip-missing", action="store_true", help="leave out what a bucket forbids, without waiting")
    args = parser.parse_intermixed_args(argv)
    retry = RetryPolicy(skip_missing=args.skip_missing)
    named = {split: getattr(args, split) for split in SPLITS}
    if bool(args.sources or any(named.values())) == bool(args.check) or (args.check and (args.vad or args.pack)):
        parser.error("give SOURCE, or else --check MANIFEST without --vad and --pack")
    if not args.check and not args.out:
        parser.error("SOURCE needs --out DIR")
    if not 0 <= args.valid_fraction < 1:
        parser.error("--valid-fraction must be at least 0 and below 1")
    if args.valid_by != "recording" and (args.check or not args.valid_fraction):
        parser.error("--valid-by sets nothing aside with --check, or with a --valid-fraction of 0")
    if not MIN_RATE <= args.sample_rate <= MAX_RATE:
        parser.error(f"--sample-rate must be from {MIN_RATE} to {MAX_RATE}")
    suffix = f".{args.text_suffix}" if args.text_suffix and "." not in args.text_suffix else args.text_suffix
    # --vad asks for all the speech, and annotations may cover little of it.
    annotations = not args.vad or bool(args.tier) or (suffix or "").lower().endswith(ANNOTATION_SUFFIXES)
    reading = Reading(
        args.sample_rate, columns=True, text_suffix=suffix, tiers=tuple(args.tier), annotations=annotations
    )
    for path in args.reviewed:
        if not storage.is_file(path) and not storage.is_folder(path):
            parser.error(f"--reviewed {path}: there is no such file or directory")
    reading = reading._replace(reviewed=frozenset(map(resolve_path, args.reviewed)))
    if args.check:
        return int(not check(args.check, args.out, reading, retry, args.force) and not args.out)
    request = Request(args.out, args.vad, args.pack, args.valid_fraction, args.valid_by, reading, retry, args.force)
    write_manifests(args.sources, named, request)
    return 0


if __name__ == "__main__":
    sys.exit(main())
