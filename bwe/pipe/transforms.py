"""The steps of a pipe, and their syntax in wav.scp."""

import shlex
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from bwe.audio import Audio, Transform
from bwe.augment import Mix, Narrow, Resample, Reverb, Speed
from bwe.enhance import Enhance
from bwe.errors import BweError
from bwe.extend import METHODS, get_extender_class
from bwe.extend.external import External
from bwe.pipe.reading import SOURCE_VERSION
from bwe.util.options import from_args, require_choice, to_args

_MAX_OVERSHOOT_SECONDS = 0.5  # As in Kaldi's extract-segments.


@dataclass(frozen=True)
class Cut:
    """Select the audio from `start` to `end` seconds. An `end` of -1 is the recording's end."""

    start: float = 0
    end: float = -1

    version = 1

    def __call__(self, audio: Audio) -> Audio:
        duration_seconds = audio.duration_seconds
        if self.start >= duration_seconds or self.end > duration_seconds + _MAX_OVERSHOOT_SECONDS:
            raise BweError(
                f"the segment {self.start}–{self.end} s exceeds the recording's end at "
                f"{duration_seconds:.2f} s; correct its line in segments"
            )
        end_index = None if self.end < 0 else round(self.end * audio.rate)
        return Audio(audio.samples[round(self.start * audio.rate) : end_index], audio.rate)


TRANSFORMS: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (Cut, Enhance, Mix, Narrow, Resample, Reverb, Speed)
}
"""Pipe steps other than extenders. Increment a class's `version` when its output changes."""


def apply_steps(audio: Audio, *steps: Transform) -> Audio:
    """Apply `steps` in order, and quantise to 16 bits after each, as a WAV between them would."""
    for step in steps:
        audio = step(audio).quantise()
    return audio


def get_pipe_versions() -> dict[str, int]:
    """Return the versions that fingerprints include, to detect changes to a pipe's output."""
    return {"source": SOURCE_VERSION} | {name: cls.version for name, cls in TRANSFORMS.items()}


@cache
def _get_step_classes() -> dict[str, Any]:
    extenders = {method: get_extender_class(method) for method in METHODS}
    return TRANSFORMS | extenders | {"external": External}


def get_step_name(step: Transform) -> str:
    return next(name for name, cls in _get_step_classes().items() if cls is type(step))


@lru_cache(maxsize=4096)
def format_step(step: Transform) -> str:
    return shlex.join([get_step_name(step), *to_args(step)])


def parse_steps(args: list[str]) -> tuple[Transform, ...]:
    groups: list[list[str]] = []
    for arg in args:
        if arg.startswith("--") and groups:
            groups[-1].append(arg)
        else:
            groups.append([arg])
    return tuple(_parse_step(*group) for group in groups)


@lru_cache(maxsize=4096)
def _parse_step(name: str, *args: str) -> Transform:
    require_choice("step", name, _get_step_classes())
    return from_args(_get_step_classes()[name], args, name)
