"""Reads ELAN, TextGrid and subtitle files as manifests. Each format has a file, and segments.py makes the table."""

SUBTITLE_SUFFIXES = (".srt", ".vtt")
ANNOTATION_SUFFIXES = (".eaf", ".textgrid", *SUBTITLE_SUFFIXES)
