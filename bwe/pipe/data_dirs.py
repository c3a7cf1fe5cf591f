"""The pipes of a data dir's recordings and utterances."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from bwe.audio import Audio, Transform
from bwe.audio.bandwidth import is_narrowband
from bwe.data import DataDir
from bwe.pipe.entry import Pipe, run_pipes
from bwe.pipe.transforms import Cut
from bwe.util.progress import Progress, ignore_progress, track_progress
from bwe.util.sampling import subsample_evenly

_PROBE_CLIP_COUNT = 20


def build_utterance_pipe(data: DataDir, utt: str) -> Pipe:
    """Return the pipe of `utt`, with a `Cut` step if `data` has a segments file."""
    pipe = Pipe.parse(data.wav[data.get_recording_id(utt)])
    if "segments" in data.tables:
        return pipe.append_steps(Cut(*map(float, data.tables["segments"][utt].split()[1:])))
    return pipe


def append_pipe_steps(data: DataDir, *steps: Transform) -> DataDir:
    """Return a data dir whose wav.scp applies `steps` to each recording of `data`."""
    return data.replace_audio(
        {key: str(Pipe.parse(entry).append_steps(*steps)) for key, entry in data.wav.items()}
    )


def apply_audio_channel(data: DataDir, audio_channel: int) -> DataDir:
    """Return a data dir that selects `audio_channel` of each recording. With 0, return `data`."""
    if not audio_channel:
        return data
    pipes = {key: Pipe.parse(entry) for key, entry in data.wav.items()}
    return data.replace_audio(
        {key: str(pipe.set_default_audio_channel(audio_channel)) for key, pipe in pipes.items()}
    )


def load_utterances(
    data: DataDir, progress: Progress = ignore_progress
) -> Iterator[tuple[str, Audio]]:
    """Yield (utterance id, audio) pairs, grouped by recording."""
    utts = sorted(data.utt2spk, key=lambda utt: (data.get_recording_id(utt), utt))
    return run_pipes(
        (utt, build_utterance_pipe(data, utt)) for utt in track_progress(utts, progress)
    )


def is_mostly_narrowband(
    keys: Sequence[str], get_pipe: Callable[[str], Pipe], *, ignore_errors: bool = False
) -> bool:
    """Return True if most clips in an evenly spaced sample of `keys` are narrowband."""
    pipes = ((key, get_pipe(key)) for key in subsample_evenly(keys, _PROBE_CLIP_COUNT))
    clips = run_pipes(pipes, on_error=(lambda *_: None) if ignore_errors else None)
    return sum(1 if is_narrowband(audio) else -1 for _, audio in clips) > 0


def is_narrowband_data_dir(data: DataDir) -> bool:
    return is_mostly_narrowband(sorted(data.utt2spk), partial(build_utterance_pipe, data))
