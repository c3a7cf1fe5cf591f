"""Time each method on one core, through Python, the command and a wav.scp pipe.

Usage: python benchmarks/extenders.py WIDEBAND_SPEECH_DIRECTORY

Speeds are based on CPU time, which for the command and the pipe includes process start-up.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from bwe.audio import Audio, list_audio_paths, read_audio, write_audio
from bwe.augment import Narrow
from bwe.extend import METHODS, get_extender_class
from bwe.pipe.entry import Pipe


def measure_cpu_seconds(*command: object) -> float:
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


clips = [Narrow()(read_audio(path)) for path in list_audio_paths(Path(sys.argv[1]))]
audio_seconds = sum(clip.duration_seconds for clip in clips)
print(f"{len(clips)} clips, {audio_seconds:.0f} s; speeds are multiples of real time")
print("method", "Python", "command, directory", "command, one long file", "one pipe, s", sep="\t")
with tempfile.TemporaryDirectory() as temp_name:
    temp_directory = Path(temp_name)
    for index, clip in enumerate(clips):
        write_audio(temp_directory / f"in/{index}.wav", clip)
    all_samples = np.concatenate([clip.samples for clip in clips])
    write_audio(temp_directory / "long.wav", Audio(all_samples, 8000))
    for method in METHODS:
        extender = get_extender_class(method)()
        extender(clips[0])
        start_seconds = time.process_time()
        for clip in clips:
            extender(clip)
        cpu_seconds = [time.process_time() - start_seconds]
        for names in (("in", "out"), ("long.wav", "out.wav")):
            paths = (temp_directory / name for name in names)
            cpu_seconds.append(measure_cpu_seconds("bwe", "extend", "--method", method, *paths))
        pipe_command = str(Pipe(f"{temp_directory}/in/0.wav", (extender,))).removesuffix("|")
        pipe_seconds = measure_cpu_seconds("sh", "-c", pipe_command)
        speeds = (f"{audio_seconds / seconds:.0f}" for seconds in cpu_seconds)
        print(method, *speeds, f"{pipe_seconds:.2f}", sep="\t")
