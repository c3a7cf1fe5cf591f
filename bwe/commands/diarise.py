"""Diarise a recording, a directory of recordings or a data dir."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path

from bwe.audio.formats import AUDIO_SUFFIXES
from bwe.data import DataDir
from bwe.diarisation.parties import Party
from bwe.errors import BweError, add_error_context
from bwe.models.load import SystemLike
from bwe.models.speaker_model import load_model
from bwe.pipe.entry import MIXED_AUDIO_CHANNELS
from bwe.pipe.sources import is_data_dir, list_sources, require_readable_files
from bwe.util.files import require_not_input, write_lines
from bwe.util.progress import Progress, ignore_progress, track_progress

RTTM_FILE = "turns.rttm"


def format_rttm(recording: str, parties: Sequence[Party]) -> Iterator[str]:
    """Yield one RTTM line per turn, in time order. Party N has the speaker id `<recording>-N`."""
    turns = sorted((turn, n) for n, party in enumerate(parties, 1) for turn in party.turns)
    for (start, end), party_number in turns:
        times = f"{start:.3f} {end - start:.3f}"
        yield f"SPEAKER {recording} 1 {times} <NA> <NA> {recording}-{party_number} <NA> <NA>"


def _get_recording_names(keys: Iterable[str]) -> list[str]:
    """Return `keys` without audio suffixes, as in RTTM files, unless that creates duplicates."""
    suffix_pattern = re.compile(f"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})$", re.IGNORECASE)
    stems = [suffix_pattern.sub("", key) or key for key in keys]
    return stems if len(set(stems)) == len(stems) else list(keys)


def write_diarisation(
    system: SystemLike,
    source: Path | str,
    output_directory: Path | str,
    note: Callable[[str], None] = print,
    progress: Progress = ignore_progress,
    *,
    num_speakers: int = 0,
    audio_channel: int = 0,
) -> dict[str, list[Party]]:
    """Write turns.rttm and a data dir with one segment per turn. Return the parties by recording.

    `num_speakers=0` estimates the speaker count of each recording.
    """
    source, output_directory = Path(source).absolute(), Path(output_directory)
    require_not_input(output_directory, [source])
    pipes = {clip.key: clip.pipe for clip in list_sources(source)}
    names = list(pipes) if is_data_dir(source) else _get_recording_names(pipes)
    diariser, parties_by_recording = load_model(system).diariser, dict[str, list[Party]]()
    if diariser.extractor.assumptions:
        note(diariser.extractor.assumptions)
    if len(pipes) > 1:
        require_readable_files(pipes)
    wav_scp, segments, utt2spk = dict[str, str](), dict[str, str](), dict[str, str]()
    for name, pipe in track_progress(list(zip(names, pipes.values(), strict=True)), progress):
        audio_channels = pipe.load_audio_channels()
        with add_error_context(pipe.source):
            parties = diariser.find_parties(audio_channels, num_speakers, audio_channel)
        parties_by_recording[name] = parties
        for party_number, party in enumerate(parties, 1):
            recording, party_pipe = name, pipe
            if len(audio_channels) > 1:
                recording = f"{name}-ch{party.audio_channel}" if party.audio_channel else name
                party_channel = party.audio_channel or MIXED_AUDIO_CHANNELS
                party_pipe = replace(pipe, audio_channel=party_channel)
            wav_scp[recording] = str(party_pipe)
            for start, end in party.turns:
                utt = f"{name}-{party_number}-{round(start * 1000):08}"
                segments[utt] = f"{recording} {start:.3f} {end:.3f}"
                utt2spk[utt] = f"{name}-{party_number}"
    if not segments:
        raise BweError(f"{source}: contains no speech; check the recordings")
    if empty_names := [name for name, parties in parties_by_recording.items() if not parties]:
        note(f"{len(empty_names)} recording(s) have no speech or turns: {' '.join(empty_names)}")
    lines = chain.from_iterable(starmap(format_rttm, parties_by_recording.items()))
    write_lines(output_directory / RTTM_FILE, lines)
    DataDir({"wav.scp": wav_scp, "segments": segments, "utt2spk": utt2spk}).write(output_directory)
    return parties_by_recording
