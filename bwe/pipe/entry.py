"""Parsing, formatting and execution of wav.scp entries.

A `python -m bwe.pipe` command is recognised and run in process. Samples are quantised to 16 bits
after the source and after each step, so the output is identical to that of the shell command.
"""

import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bwe.audio import Audio, Transform
from bwe.audio.audio_channels import mix_audio_channels, select_audio_channel
from bwe.audio.level import normalise_level
from bwe.errors import BweError, add_error_context
from bwe.pipe.reading import read_source
from bwe.pipe.transforms import apply_steps, format_step, parse_steps

MIXED_AUDIO_CHANNELS = -1

_MODULE_ARGS = ["-P", "-m", "bwe.pipe"]
# Matches the output of shlex.quote, which needs no shell expansion.
_ARG_PATTERN = r"""(?:[\w@%+=:,./-]|'[^']*'|"'")+"""
_PIPE_COMMAND_PATTERN = re.compile(
    rf"(?:(.+\|) )?{_ARG_PATTERN} {re.escape(' '.join(_MODULE_ARGS))} ((?:{_ARG_PATTERN} )+)\|"
)
_COMMAND_PREFIX = shlex.join([sys.executable, *_MODULE_ARGS])
_AUDIO_CHANNEL_PREFIX = "--audio-channel="


@dataclass(frozen=True)
class Pipe:
    """A `source`, which is a path or an external command ending in `|`, and its transforms."""

    source: str
    steps: tuple[Transform, ...] = ()
    audio_channel: int = 0
    """The 1-based audio channel of `source`. With 0, only one distinct signal is allowed.
    `MIXED_AUDIO_CHANNELS` selects the mean of all audio channels."""

    @classmethod
    def parse(cls, entry: str) -> Pipe:
        """Parse a wav.scp entry."""
        if entry.endswith("|") and (match := _PIPE_COMMAND_PATTERN.fullmatch(entry)):
            args = shlex.split(match[2]) if "'" in match[2] else match[2].split()
            if (args[0] == "-") == bool(match[1]):
                return cls.from_args(match[1] or args[0], args[1:])
        return cls(entry)

    @classmethod
    def from_args(cls, source: str, args: list[str]) -> Pipe:
        """Parse `args`, the command-line arguments that follow `source`."""
        if args and (match := re.fullmatch(rf"{_AUDIO_CHANNEL_PREFIX}(\d{{1,4}}|mix)", args[0])):
            audio_channel = MIXED_AUDIO_CHANNELS if match[1] == "mix" else int(match[1])
            return cls(source, parse_steps(args[1:]), audio_channel)
        return cls(source, parse_steps(args))

    @property
    def is_rereadable(self) -> bool:
        """Whether `source` is a regular file or an ark entry, rather than a command or a stream."""
        path = Path(self.source)
        return self.source != "-" and not self.source.endswith("|") and not path.is_fifo()

    def set_default_audio_channel(self, audio_channel: int) -> Pipe:
        """Return a copy with `audio_channel`, unless this pipe already specifies one."""
        return self if self.audio_channel else replace(self, audio_channel=audio_channel)

    def append_steps(self, *steps: Transform) -> Pipe:
        return Pipe(self.source, self.steps + steps, self.audio_channel)

    def __str__(self) -> str:
        """Format as a wav.scp entry."""
        if not (self.steps or self.audio_channel):
            return self.source
        upstream_command, source = (
            (f"{self.source} ", "-") if self.source.endswith("|") else ("", self.source)
        )
        args = list(map(format_step, self.steps))
        if self.audio_channel:
            is_mixed = self.audio_channel == MIXED_AUDIO_CHANNELS
            args.insert(0, f"{_AUDIO_CHANNEL_PREFIX}{'mix' if is_mixed else self.audio_channel}")
        return f"{upstream_command}{_COMMAND_PREFIX} {shlex.quote(source)} {' '.join(args)} |"

    def load_audio(self) -> Audio:
        """Return the audio that the entry outputs when run in a shell."""
        return next(run_pipes([(self.source, self)]))[1]

    def load_audio_channels(self) -> list[Audio]:
        """Return all audio channels after `steps`, or only `audio_channel` if it is positive."""
        if self.audio_channel > 0:
            return [self.load_audio()]
        return [apply_steps(audio, *self.steps) for audio in read_source(self.source)[0]]


def run_pipes[K](
    pipes: Iterable[tuple[K, Pipe]],
    *,
    normalise_source: bool = True,
    on_error: Callable[[K, BweError], object] | None = None,
) -> Iterator[tuple[K, Audio]]:
    """Run (label, pipe) pairs. Consecutive pipes reuse their common source and leading steps.

    If `normalise_source` is False, a pipe without steps is neither amplified nor quantised. If
    `on_error` is set, a pipe that fails is passed to it and skipped.
    """
    # results[n] is the audio after n steps of `previous`.
    previous, results = Pipe(""), list[Audio]()
    for label, pipe in pipes:
        try:
            with add_error_context(label):
                if (pipe.source, pipe.audio_channel) != (previous.source, previous.audio_channel):
                    source_audio = _read_audio_channel(pipe)
                    results = [normalise_level(source_audio)]
                shared_count = 0
                for step, previous_step in zip(pipe.steps, previous.steps, strict=False):
                    if step != previous_step:
                        break
                    shared_count += 1
                del results[shared_count + 1 :]
                for step in pipe.steps[len(results) - 1 :]:
                    results.append(apply_steps(results[-1], step))
        except BweError as error:
            if not on_error:
                raise
            on_error(label, error)
            previous = Pipe("")
            continue
        previous = pipe
        yield label, results[-1] if normalise_source or pipe.steps else source_audio


def _read_audio_channel(pipe: Pipe) -> Audio:
    audio_channels, name = read_source(pipe.source)
    if pipe.audio_channel == MIXED_AUDIO_CHANNELS:
        audio_channels = [mix_audio_channels(audio_channels)]
    return select_audio_channel(audio_channels, name, pipe.audio_channel)
