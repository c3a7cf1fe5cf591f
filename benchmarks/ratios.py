"""Evaluate the likelihood ratios of `bwe compare`: Cllr across codecs and shared distortions.

Usage: python benchmarks/ratios.py SYSTEM CORPUS [--calibration DIR] [--split eval] [ROW ...]

Requires SoX and FFmpeg. Each row pairs the same few clips of each speaker, across sessions.
"""

import argparse
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from llrs import HEADER, analyse_file, compute_pair_llrs, format_row

from bwe.audio import (
    Audio,
    Transform,
    list_audio_paths,
    read_audio,
    read_audio_channels,
    write_audio,
)
from bwe.augment import Mix, Narrow, Reverb
from bwe.forensic.comparer import Comparer
from bwe.forensic.recording import Recording

parser = argparse.ArgumentParser()
parser.add_argument("system", help="work dir or speaker model")
parser.add_argument(
    "corpus", type=Path, help="directory with the split, train/, noise/, music/ and rirs/"
)
parser.add_argument(
    "rows", nargs="*", help="distortions, such as mp3, or clean:gsm for one per side (default: all)"
)
parser.add_argument("--calibration", type=Path, help="calibration set (default: the system's)")
parser.add_argument("--split", default="eval", help="subdirectory of the corpus (default: eval)")
parser.add_argument("--sessions", type=int, default=2, help="sessions per speaker (default: 2)")
parser.add_argument("--clips", type=int, default=1, help="clips per session (default: 1)")
parser.add_argument("--stated", action="store_true", help="specify each codec, as --channel does")
args = parser.parse_intermixed_args()
rng = np.random.default_rng(0)
MUSIC = read_audio_channels(list_audio_paths(args.corpus / "music")[-2])[0].resample(16000).samples
RINGBACK = np.sin(2 * np.pi * np.outer([440, 480], np.arange(32000)) / 16000).sum(axis=0) / 10


def concatenate_wideband(*segments: np.ndarray) -> Audio:
    return Audio(np.concatenate(segments).astype(np.float32), 16000)


def remove_high_band(audio: Audio) -> np.ndarray:
    return Narrow()(audio).resample(16000).samples


def clip_peaks(audio: Audio) -> Audio:
    samples = remove_high_band(audio)
    return concatenate_wideband(samples.clip(-abs(samples).max() / 2, abs(samples).max() / 2))


def upsample_linearly(audio: Audio) -> Audio:
    samples = Narrow()(audio).samples
    return concatenate_wideband(
        np.interp(np.arange(2 * len(samples)) / 2, np.arange(len(samples)), samples)
    )


def add_white_noise(audio: Audio, snr_db: float) -> Audio:
    return concatenate_wideband(
        audio.samples + rng.normal(0, audio.samples.std(), len(audio.samples)) / 10 ** (snr_db / 20)
    )


def select_loudest_segment(audio: Audio) -> Audio:
    loudest_index = np.convolve(audio.samples[::8] ** 2, np.ones(600), "valid").argmax()
    return concatenate_wideband(audio.samples[8 * loudest_index :][:4800])


PADDINGS = {
    "silence": lambda audio: concatenate_wideband(np.pad(audio.samples, 80000)),
    "ringing": lambda audio: concatenate_wideband(
        RINGBACK, np.zeros(64000), RINGBACK, np.zeros(64000), audio.samples
    ),
    "music": lambda audio: concatenate_wideband(MUSIC[160000:224000], audio.samples),
}
CODECS = {"plain": Narrow(), **{name: Narrow(name) for name in ("g711", "gsm", "amr")}}
FFMPEG = "ffmpeg -nostdin -v error -i {0}"
DISTORTIONS: dict[str, Transform | str] = {
    "clean": lambda audio: audio,
    **CODECS,
    **PADDINGS,
    "mp3": f"{FFMPEG} -b:a 16k -f mp3 {{1}}",
    "clipped": clip_peaks,
    "burst": lambda audio: concatenate_wideband(
        rng.normal(0, audio.samples.std(), 2400), remove_high_band(audio)
    ),
    "interpolated": upsample_linearly,
    "11025": lambda audio: audio.resample(11025),
    "white10": lambda audio: add_white_noise(audio, 10),
    "short": select_loudest_segment,
    "decoded-mp3": f"{FFMPEG} -b:a 16k -f mp3 - | {FFMPEG.format('-')} {{1}}",
    "decoded-opus": f"{FFMPEG} -c:a libopus -b:a 6k -f ogg - | {FFMPEG.format('-')} {{1}}",
    "sox-g711": "sox -D {0} -r 8000 -e u-law {1} sinc 300-3400",
    "white20": lambda audio: add_white_noise(audio, 20),
    "rain": Mix(str(list_audio_paths(args.corpus / "noise/rain")[-1]), 10),
    "babble": Mix(str(list_audio_paths(args.corpus / "train")[-1]), 8),
    "room": Reverb(str(list_audio_paths(args.corpus / "rirs")[-1])),
    "high-pass": "sox -D {0} {1} sinc 500",
    "overdrive": "sox -V1 -D {0} {1} norm overdrive 25",
    "pitch": "sox -V1 -D {0} {1} pitch 400",
    "slow": "sox -V1 -D {0} {1} speed 0.85",
    "tremolo": "sox -V1 -D {0} {1} tremolo 12 80",
}
"""Audio transforms, or shell commands from file {0} to file {1}. Row `a+b` applies a, then b."""

clips = [
    clip
    for speaker in sorted((args.corpus / args.split).iterdir())
    for session in sorted(speaker.iterdir())[: args.sessions]
    for clip in list_audio_paths(session)[-args.clips :]
]
comparer = Comparer.load(args.system, calibration=args.calibration)


@cache
def analyse_clips(distortion_name: str) -> list[Recording]:
    last_step, recordings = distortion_name.split("+")[-1], []
    channel = last_step if args.stated and last_step in CODECS else ""
    for path in clips:
        with tempfile.TemporaryDirectory() as temp_directory:
            for step in distortion_name.split("+"):
                source_path, path = path, Path(temp_directory, f"{step}.wav")
                if isinstance(distortion := DISTORTIONS[step], str):
                    subprocess.run(distortion.format(source_path, path), shell=True, check=True)
                else:
                    write_audio(path, distortion(read_audio(source_path)))
            recordings.append(analyse_file(comparer, path, channel))
    return recordings


speakers = [clip.parent.parent.name for clip in clips]
sessions = np.array([str(clip.parent) for clip in clips])
print(HEADER)
for row in args.rows or [*DISTORTIONS, *(f"clean:{name}" for name in CODECS)]:
    first, second = (row.split(":") * 2)[:2]
    is_trial = sessions[:, None] != sessions
    is_trial = np.triu(is_trial) if first == second else is_trial
    llrs = compute_pair_llrs(comparer, analyse_clips(first), analyse_clips(second), is_trial)
    print(format_row(row, llrs, is_trial, speakers), flush=True)
