"""Path-independent checksums of a corpus's audio, cached so that unchanged files are read once."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

from bwe.models.work_dir import read_json
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_step_name
from bwe.recipe.corpora.command_files import EntryComponent, ShellCommand, find_argument_files
from bwe.util.files import compute_digest, compute_file_digest, write_lines
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress, ignore_progress

_VERSION = 1
_BATCH_SIZE, _THREAD_COUNT = 2000, 8
_MIN_FILE_AGE_NS = 2 * 10**9
"""A file can change again within one timestamp tick, so newer files' checksums are not cached."""
_MISSING = "missing"


class ChecksumCache:
    """Stores each file's checksum in `cache_path`, with its size, inode, mtime and ctime.

    A file that is replaced by a rename, or whose mtime is reset, still differs in one of these.
    """

    def __init__(self, cache_path: Path) -> None:
        stored = read_json(cache_path)
        self._cache_path, self._is_dirty = cache_path, False
        self._records: dict[str, str] = stored["known"] if stored.get("version") == _VERSION else {}
        self._current_checksums: dict[str, str] = {}
        """The checksums of this run, by path or command."""
        self._nondeterministic_commands: list[str] = []

    def save(self) -> None:
        if self._is_dirty:
            write_lines(
                self._cache_path, [json.dumps({"version": _VERSION, "known": self._records})]
            )

    def prune_unused(self) -> None:
        """Drop the records that this run has not used, such as those of a moved corpus."""
        self._records = {
            source: record
            for source, record in self._records.items()
            if source in self._current_checksums
        }

    def compute_checksums(
        self, entries: Sequence[str], progress: Progress = ignore_progress
    ) -> dict[str, str]:
        """Return a checksum for each wav.scp entry."""
        checksums = {}
        for batch in batched(entries, _BATCH_SIZE, strict=False):
            components_by_entry = {entry: self._list_components(entry) for entry in batch}
            self._load_checksums(
                component.text
                for components in components_by_entry.values()
                for component in components
                if component.is_file
            )
            for entry, components in components_by_entry.items():
                values = [
                    self._current_checksums[component.text] if component.is_file else component.text
                    for component in components
                ]
                checksums[entry] = values[0] if len(values) == 1 else compute_digest(values)
            progress(len(checksums), len(entries), "")
        if commands := self._nondeterministic_commands:
            print(
                f"  note: {len(commands)} command(s) such as `{commands[0]}` do not name "
                "their audio file and are non-deterministic, so changes to that audio cannot be "
                "detected; name the file in the command, or disable its dither",
                file=sys.stderr,
            )
        return checksums

    def _list_components(self, entry: str) -> list[EntryComponent]:
        """Return the components that determine the samples of `entry`.

        A command that does not name its audio counts as one file, whose content is its output.
        """
        pipe = Pipe.parse(entry)
        if not pipe.source.endswith("|"):
            components = find_argument_files(pipe.source, "") if ":" in pipe.source else []
            components = components or [EntryComponent(pipe.source, is_file=True)]
        elif (command := ShellCommand(pipe.source)).has_explicit_audio:
            components = command.components
        else:
            components = [EntryComponent(pipe.source, is_file=True)]
        for step in pipe.steps:
            components.append(EntryComponent(get_step_name(step)))
            for arg in to_fingerprint_args(step):
                components += ("/" in arg and find_argument_files(arg, "")) or [EntryComponent(arg)]
        if pipe.audio_channel:
            return [*components, EntryComponent(str(pipe.audio_channel))]
        return components

    def _load_checksums(self, sources: Iterable[str]) -> None:
        """Add `sources` to `_current_checksums`, from the cache or by hashing on a thread pool."""
        uncached_sources = []
        for source in dict.fromkeys(s for s in sources if s not in self._current_checksums):
            state, _, checksum = self._records.get(source, "").rpartition(" ")
            if state and state == _read_file_state(source):
                self._current_checksums[source] = checksum
            else:
                uncached_sources.append(source)
        shards = (uncached_sources[offset::_THREAD_COUNT] for offset in range(_THREAD_COUNT))
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(self._hash_sources, shards))

    def _hash_sources(self, sources: list[str]) -> None:
        for source in sources:
            hash_source = self._hash_command if source.endswith("|") else self._hash_file
            self._current_checksums[source] = hash_source(source)

    def _hash_file(self, path: str) -> str:
        state = _read_file_state(path)
        try:
            checksum = compute_file_digest(Path(path))
        except OSError:  # The screening in stage 0 reports the cause.
            return _MISSING
        if state:
            self._store_record(path, f"{state} {checksum}")
        return checksum

    def _hash_command(self, entry: str) -> str:
        """Hash the output of a command that does not name its audio.

        A new checksum must repeat on a second run; otherwise only the command line is hashed.
        """
        command = ShellCommand(entry)
        checksum = _hash_command_output(command.text)
        if checksum not in (self._records.get(entry), _MISSING):
            if checksum != _hash_command_output(command.text):
                self._nondeterministic_commands.append(entry)
                return compute_digest(
                    [component.text for component in command.components if not component.is_file]
                )
            self._store_record(entry, checksum)
        return checksum

    def _store_record(self, source: str, record: str) -> None:
        self._records[source], self._is_dirty = record, True


def _read_file_state(path: str) -> str:
    """Return the size, inode, mtime and ctime; or "" if the file is missing or just changed."""
    with suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116  Path is too slow for a million files.
        if abs(time.time_ns() - stat.st_ctime_ns) >= _MIN_FILE_AGE_NS:
            return f"{stat.st_size} {stat.st_ino} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return ""


def _hash_command_output(command: str) -> str:
    process = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    return _MISSING if process.returncode else hashlib.sha256(process.stdout).hexdigest()[:20]
