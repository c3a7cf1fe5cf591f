"""Static analysis of a wav.scp command, to find the files that it reads."""

# Path is too slow for every argument of a million commands.
# ruff: noqa: PTH111, PTH113, PTH118, PTH207

import glob
import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(r"""(?:[^\s|&;<>()`'"\\]|'[^']*'|"(?:[^"\\]|\\.)*"|\\.)+|[|&;<>()`]+""")
_LEADING_CD = re.compile(r"""cd ((?:[^\s'"]|'[^']*'|"[^"]*")+) *&& *""")
_STDERR_REDIRECT = re.compile(r"(?<= )2>>? *[^\s|]+")
_OPERATORS = "|&;<>()`"
_PIPELINE_OPERATORS = ("|", "<")
_PATH_ARGUMENT = re.compile(r"([\w-]+=|[\w,]+:)?(.*?)(:\d+)?", re.DOTALL)  # if=a.wav or a.ark:17
_SCRIPT_SUFFIXES = (".sh", ".py", ".pl")
_INDIRECT_SUFFIXES = (*_SCRIPT_SUFFIXES, ".txt", ".scp", ".lst", ".list", ".json", ".conf")
"""Suffixes of scripts and lists, which may refer to audio that the command does not name."""


class EntryComponent(NamedTuple):
    """A component of a wav.scp entry's checksum: literal text, or the path of a file to hash."""

    text: str
    is_file: bool = False


class ShellCommand:
    """A command split into `components`, so that its checksum can ignore program and file paths."""

    def __init__(self, entry: str) -> None:
        self.text, directory = entry.removesuffix("|"), ""
        remainder = _STDERR_REDIRECT.sub("", self.text)
        while match := _LEADING_CD.match(remainder):
            directory = os.path.join(directory, _unquote_token(match[1]))
            remainder = remainder[match.end() :]
        self._is_pipeline = True
        self.components = list(self._iterate_components(remainder, directory))
        self.file_paths = [component.text for component in self.components if component.is_file]

    @property
    def has_explicit_audio(self) -> bool:
        """Whether the command is one pipeline that writes no file and names existing audio."""
        return self._is_pipeline and any(
            not file.endswith(_INDIRECT_SUFFIXES) for file in self.file_paths
        )

    def _iterate_components(self, text: str, directory: str) -> Iterator[EntryComponent]:
        is_program = True
        for token in _TOKEN.findall(text):
            if token[0] in _OPERATORS:
                self._is_pipeline &= token in _PIPELINE_OPERATORS
                is_program = token != "<"
                yield EntryComponent(token)
                continue
            arg = _unquote_token(token)
            if is_program:
                yield EntryComponent(arg.rpartition("/")[2])
                if arg.endswith(_SCRIPT_SUFFIXES):
                    yield from _find_files(arg, directory)
            elif components := find_argument_files(arg, directory):
                yield from components
            elif " " in arg or "|" in arg:  # A nested command.
                yield from self._iterate_components(arg, directory)
            else:
                yield EntryComponent(arg)
            is_program = False


@lru_cache(maxsize=1024)
def _unquote_token(token: str) -> str:
    return "".join(shlex.split(token)) if re.search(r"""['"\\]""", token) else token


def find_argument_files(arg: str, directory: str) -> list[EntryComponent]:
    """Return the files that `arg` names, with any option prefix and ark offset as literal text."""
    if files := _find_files(arg, directory):
        return files
    match = _PATH_ARGUMENT.fullmatch(arg)
    prefix, path, offset = match.groups("") if match else ("", arg, "")
    if path != arg and (files := _find_files(path, directory)):
        return [EntryComponent(prefix), *files, EntryComponent(offset)]
    return []


def _find_files(name: str, directory: str) -> list[EntryComponent]:
    expanded = os.path.expanduser(os.path.expandvars(name))
    for path in dict.fromkeys((name, expanded)):
        if os.path.isfile(path := os.path.join(directory, path)) and not _is_stream(path):
            return [EntryComponent(path, is_file=True)]
    if not glob.has_magic(expanded):
        return []
    matches = (
        os.path.join(directory, path) for path in glob.glob(expanded, root_dir=directory or None)
    )
    return [EntryComponent(path, is_file=True) for path in sorted(matches) if os.path.isfile(path)]


def _is_stream(path: str) -> bool:
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
