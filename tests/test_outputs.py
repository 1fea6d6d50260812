"""The record of output files, the rule for replacing them, and the records of release 0.3."""

import hashlib
import json
import shutil
import unicodedata

import pytest

from w2v_xla import W2vError, storage
from w2v_xla.outputs import OutputInfo, OutputWriter, Overwrite, Provenance, find_output
from w2v_xla.outputs.embedded import PLACEHOLDER, embed_provenance
from w2v_xla.report.sections import document


@pytest.fixture(params=["local", "object storage"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"


def write_draft(path, text, overwrite=Overwrite.OWN_OUTPUT, recording=None):
    provenance = Provenance("model", f"key of {text}", recording, [text])
    OutputWriter("w2v-transcribe", overwrite).write_bytes(str(path), text.encode(), provenance)


def test_find_output_tells_unedited_edited_and_foreign_files_apart(directory):
    path = f"{directory}/deep/a.txt"
    assert find_output(path) is None
    write_draft(path, "ça va")
    assert find_output(path) == OutputInfo("w2v-transcribe", False, "model", "key of ça va")
    storage.write_bytes(path, b"corrected")
    assert (info := find_output(path)).is_edited and not info.has_original_text("corrected")
    assert info.has_original_text(unicodedata.normalize("NFD", " ça\nva "))
    storage.write_bytes(other_path := f"{directory}/deep/b.txt", "ça va".encode())
    assert find_output(other_path) is None


@pytest.mark.parametrize(
    ("existing", "allowed"),
    [
        ("same result", set(Overwrite)),
        ("other result", {Overwrite.OWN_OUTPUT, Overwrite.ANY_FILE}),
        ("edited", {Overwrite.ANY_FILE}),
        ("other command", {Overwrite.ANY_FILE}),
        ("foreign", {Overwrite.ANY_FILE}),
    ],
)
def test_replacement_rule_loses_no_file(existing, allowed, directory):
    for overwrite in Overwrite:
        path = f"{directory}/{overwrite.name}.txt"
        if existing == "other command":
            OutputWriter("w2v-eval").write_bytes(path, b"scores")
        elif existing != "foreign":
            write_draft(path, "old" if existing == "other result" else "new")
        if existing in ("edited", "foreign"):
            storage.write_bytes(path, b"a person's text")
        previous_content = storage.read_bytes(path)
        if overwrite in allowed:
            write_draft(path, "new", overwrite)
            assert storage.read_bytes(path) == b"new"
            assert storage.read_if_present(f"{path}.old") == (b"" if existing == "same result" else previous_content)
        else:
            with pytest.raises(W2vError, match=overwrite.name):
                write_draft(path, "new", overwrite)
            assert storage.read_bytes(path) == previous_content


def test_kill_before_the_rename_leaves_the_previous_version_unedited(tmp_path, monkeypatch):
    write_draft(path := tmp_path / "a.txt", "first")
    append_bytes = storage.append_bytes

    def append_and_exit(record_path, content):
        append_bytes(record_path, content + content[:20])  # The second line is truncated.
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(storage, "append_bytes", append_and_exit)
        write_draft(path, "second")
    assert find_output(str(path)) == OutputInfo("w2v-transcribe", False, "model", "key of first")
    write_draft(path, "third")
    assert find_output(str(path)) == OutputInfo("w2v-transcribe", False, "model", "key of third")


def test_provenance_follows_moved_renamed_and_linked_files(tmp_path):
    write_draft(tmp_path / "out/speaker/a.txt", "words")
    moved_directory = (tmp_path / "out/speaker").rename(tmp_path / "moved")
    renamed_path = (moved_directory / "a.txt").rename(moved_directory / "b.txt")
    (tmp_path / "link.txt").symlink_to(renamed_path)
    assert find_output(str(renamed_path)).text_source == find_output(str(tmp_path / "link.txt")).text_source == "model"


def test_existing_transcript_that_equals_a_draft_is_not_an_output(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    write_draft(tmp_path / "out/a.txt", "words", recording=str(tmp_path / "a.wav"))
    assert find_output(str(tmp_path / "a.txt")) is None


def test_unwritable_cache_directory_does_not_stop_a_draft(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    write_draft(path := tmp_path / "out/a.txt", "words", recording=str(tmp_path / "a.wav"))
    assert find_output(str(path)).text_source == "model"


def test_embedded_provenance_needs_no_record(tmp_path):
    content = embed_provenance(f"NOTE {PLACEHOLDER}\n\nwords", "w2v-align", Provenance("aligner", texts=["words"]))
    for is_edited in (False, True):
        (tmp_path / "a.vtt").write_text(content + " and more" * is_edited)
        info = find_output(str(tmp_path / "a.vtt"))
        assert info == OutputInfo("w2v-align", is_edited, "aligner") and info.has_original_text("words")


@pytest.mark.parametrize(
    ("second_word_start", "warnings", "text_source"),
    [(1.5, [], "model"), (3.0, [], "aligner"), (1.5, ["Left out line 2"], "aligner")],
)
def test_release_3_journal(second_word_start, warnings, text_source, tmp_path):
    storage.write_bytes(path := str(tmp_path / "speaker/a.srt"), b"draft")
    words = [["good", 1.0, 1.4, 0.9], ["morning", second_word_start, 3.5, 0.9]]
    entries = [
        {"key": "k", "result": [4.0, [["good morning", 0.8, 3.7, words]], warnings]},
        {"draft": "speaker/a.srt", "checksum": storage.checksum(path), "recipe": "r"},
    ]
    (tmp_path / ".journal").write_text("".join(f"\n{json.dumps(entry)}" for entry in entries))
    assert ((info := find_output(path)).text_source, info.is_edited, info.cache_key) == (text_source, False, "r")
    storage.write_bytes(path, b"corrected")
    assert (info := find_output(path)).is_edited and info.text_source == text_source
    assert info.has_original_text("good\nmorning") and not info.has_original_text("good evening")


def test_release_3_features_language_model_and_reports(tmp_path):
    for name in ("a.npy", "lm.arpa", "clips.jsonl"):
        (tmp_path / name).write_text("content")
    checksum = storage.checksum(str(tmp_path / "a.npy"))
    (tmp_path / ".checksums").write_text(f"\n0000000a 2 0000000b {checksum}")
    (tmp_path / "lm.json").write_text(json.dumps({"format": "w2v-lm 1", "file": "lm.arpa", "checksum": checksum}))
    signature = f"<!-- clips.jsonl {hashlib.sha256(b'content').hexdigest()[:16]} -->"
    (tmp_path / "report.html").write_text(document("errors", "") + signature)
    (tmp_path / "run.html").write_text(document("run", ""))
    assert find_output(str(tmp_path / "a.npy")) == OutputInfo("w2v-features", False, cache_key="0000000a 2 0000000b")
    commands = {"lm.json": "lm", "lm.arpa": "lm", "clips.jsonl": "eval", "report.html": "eval", "run.html": "report"}
    for name, command in commands.items():
        assert find_output(str(tmp_path / name)) == OutputInfo(f"w2v-{command}", False)
    for name in ("lm.arpa", "clips.jsonl"):
        (tmp_path / name).write_text("edited")
        assert find_output(str(tmp_path / name)).is_edited


def test_copy_of_evaluation_rows_is_recognized(tmp_path):
    row = {"audio_filepath": "a.wav", "text": "a", "heard": "b", "doubt": 1, "word_errors": 1}
    OutputWriter("w2v-eval").write_bytes(str(tmp_path / "out/clips.jsonl"), json.dumps(row).encode())
    assert find_output(str(shutil.copy(tmp_path / "out/clips.jsonl", tmp_path / "rows.jsonl"))).command == "w2v-eval"
