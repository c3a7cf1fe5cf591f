"""Time `bwe compare`, on a first run and with its calibration embeddings cached.

Usage: python benchmarks/compare.py WORK_DIR CORPUS
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import measure_script

from bwe.audio import Audio, list_audio_paths, read_audio, write_audio
from bwe.augment import Narrow

work_dir, corpus = (Path(name).absolute() for name in sys.argv[1:])
wideband_clips = [read_audio(clip) for clip in list_audio_paths(corpus / "eval")]

with tempfile.TemporaryDirectory() as name:
    temp_directory = Path(name)
    for channel in ("wide", "g711"):
        clips = wideband_clips if channel == "wide" else list(map(Narrow(channel), wideband_clips))
        for stem, segment_clips in (("a", clips[:10]), ("b", clips[-10:])):
            rate = segment_clips[0].rate
            samples = np.concatenate([clip.samples for clip in segment_clips])
            write_audio(temp_directory / f"{stem}.wav", Audio(samples[: 30 * rate], rate))
        for index in range(1000):
            write_audio(temp_directory / f"many/{index}.wav", clips[index % len(clips)])
        for label, files in (("two 30 s files", "b.wav"), ("one against 1,000", "many/*")):
            command = f'bwe compare --system "$WORK" a.wav {files}'
            first_timing, cached_timing = (
                measure_script(command, temp_directory, WORK=str(work_dir)) for _ in range(2)
            )
            print(f"{channel}, {label}: {cached_timing}; first run: {first_timing}")
