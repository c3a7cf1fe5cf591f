"""The checksum of a wav.scp entry depends on its audio, and not on its path or mtime."""

import os
import shutil
from unittest import mock

import pytest

from bwe.recipe.corpora import checksums
from bwe.recipe.corpora.checksums import ChecksumCache

ENTRIES = [
    "{root}/a b.wav",
    "{root}/a b.wav:2",
    "sox '{root}/a b.wav' -t wav - |",
    'cd "{root}" && /usr/bin/ffmpeg -v 8 -i a\\ b.wav -f wav - 2>>log |',
    "cd '{root}' && cat a*.wav | sox - -t wav - |",
    "cd '{root}' && dd 'if=a b.wav' |",
    "cd '{root}' && sox -t wav - -t wav - <'a b.wav' |",
    "cd '{root}' && wav-copy 'a b.wav:2' - |",
    "cd '{root}' && wav-reverberate --impulse-response=\"cat 'a b.wav' |\" other.wav - |",
    'cat "$SPEECH/a b.wav" |',
    "python -P -m bwe.pipe '{root}/a b.wav' cut --end=1 |",
    "python -P -m bwe.pipe '{root}/other.wav' mix '--file={root}/a b.wav' |",
    # These do not name their audio file, so their output is hashed.
    "cd '{root}' && bash fetch.sh |",
    "cd '{root}' && cp 'a b.wav' temp.wav; cat temp.wav |",
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_MIN_FILE_AGE_NS", 0)
    (corpus := tmp_path / "my corpus").mkdir()
    files = {"a b.wav": "first", "other.wav": "other", "fetch.sh": "cat 'a b.wav'"}
    for name, text in files.items():
        (corpus / name).write_text(text)
        os.utime(corpus / name, (1700000000,) * 2)
    return corpus


@pytest.fixture
def compute_checksum(tmp_path, monkeypatch):
    """Each call reloads the cache, as a new run in the same work dir does."""

    def compute_checksum(entry, corpus):
        monkeypatch.setenv("SPEECH", str(corpus))
        cache = ChecksumCache(tmp_path / "cache")
        (checksum,) = cache.compute_checksums([entry.format(root=corpus)]).values()
        cache.save()
        return checksum

    return compute_checksum


@pytest.mark.parametrize("entry", ENTRIES)
def test_checksum_depends_on_content_and_not_on_path(corpus, compute_checksum, entry):
    original_checksum = compute_checksum(entry, corpus)
    (corpus / "log").write_text("a warning")
    copy = shutil.copytree(corpus, corpus.with_name("copy"), copy_function=shutil.copy)
    assert compute_checksum(entry, corpus) == compute_checksum(entry, copy) == original_checksum

    (corpus / "a b.wav").write_text("later")
    os.utime(corpus / "a b.wav", (1700000000,) * 2)
    assert compute_checksum(entry, corpus) != original_checksum


def test_checksum_depends_on_command_options(corpus, compute_checksum):
    slow, fast = (f"sox {{root}}/other.wav -t wav - speed {n} |" for n in (0.9, 1.1))
    directory = corpus.rename(corpus.with_name("plain"))
    assert compute_checksum(slow, directory) != compute_checksum(fast, directory)


def test_detects_swap_of_files_with_same_size_and_mtime(corpus, compute_checksum):
    first_entry, second_entry = "{root}/a b.wav", "{root}/other.wav"
    before = compute_checksum(first_entry, corpus), compute_checksum(second_entry, corpus)
    (corpus / "a b.wav").rename(corpus / "temp")
    (corpus / "other.wav").rename(corpus / "a b.wav")
    (corpus / "temp").rename(corpus / "other.wav")
    assert (compute_checksum(second_entry, corpus), compute_checksum(first_entry, corpus)) == before


def test_unchanged_file_is_hashed_once_unless_recently_modified(
    corpus, compute_checksum, monkeypatch
):
    digest_spy = mock.Mock(wraps=checksums.compute_file_digest)
    monkeypatch.setattr(checksums, "compute_file_digest", digest_spy)
    for entry in ENTRIES[:-2]:
        compute_checksum(entry, corpus)
    hashed_names = [call.args[0].name for call in digest_spy.call_args_list]
    assert sorted(hashed_names) == ["a b.wav", "other.wav"]
    monkeypatch.setattr(checksums, "_MIN_FILE_AGE_NS", 3600 * 10**9)
    compute_checksum(ENTRIES[0], corpus)
    assert digest_spy.call_count == 3


def test_nondeterministic_command_has_stable_checksum_and_note(corpus, compute_checksum, capsys):
    entry = "head -c 20 /dev/urandom |"
    assert compute_checksum(entry, corpus) == compute_checksum(entry, corpus)
    assert "cannot be detected" in capsys.readouterr().err
