"""What w2v-transcribe and w2v-align write: drafts to correct, subtitles, and manifests that train."""

LISTING = "listing"
SUFFIXES = {"txt": ".txt", "srt": ".srt", "vtt": ".vtt", "eaf": ".eaf", "textgrid": ".TextGrid"}
FORMATS = (*SUFFIXES, LISTING)
