"""Measure wall times while another process saturates a core, with default threads and with one.

Usage: python benchmarks/busy_core.py WORK_DIR MODEL.onnx CORPUS
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import inputs
from timing import measure_script

from bwe.audio import list_audio_paths, read_audio, write_audio
from bwe.augment import Narrow
from bwe.util.sampling import subsample_evenly

work_dir, model, corpus = (Path(argument).absolute() for argument in sys.argv[1:])
work_dir_option, onnx_option = (f"--system {shlex.quote(str(path))}" for path in (work_dir, model))
COMPARE_COMMAND = f"bwe compare {work_dir_option} calls/0.wav calls/1*.wav calls/[2-9]*"
COMMANDS = {
    "compare, 120 files of 8 kHz": COMPARE_COMMAND,
    "embed, TDNN": f"bwe embed {work_dir_option} wide out",
    "embed, ONNX": f"bwe embed {onnx_option} wide out",
    "extend": "bwe extend calls extended",
    "enhance": "bwe enhance wide enhanced",
    "train-backend": "bwe train-backend vectors vectors/utt2spk backend",
    "train-extender": f"bwe train-extender {work_dir_option} --steps 20 wide extender.safetensors",
    "adapt": f"bwe adapt {work_dir_option} --steps 10 wide adapted",
}
_CLEANUP_COMMAND = "rm -rf out extended enhanced backend adapted extender.safetensors"

os.environ.pop("OMP_NUM_THREADS", None)
with tempfile.TemporaryDirectory() as temp_name:
    temp_directory = Path(temp_name)
    for index, path in enumerate(subsample_evenly(list_audio_paths(corpus / "eval"), 120)):
        write_audio(temp_directory / f"wide/{path.parts[-3]}/{index}.wav", clip := read_audio(path))
        write_audio(temp_directory / f"calls/{index}.wav", Narrow()(clip))
    inputs.write_embeddings(temp_directory / "vectors", 1000, 20, 1)
    measure_script(COMPARE_COMMAND, temp_directory)  # Warm the embedding cache.
    print("| Command | Default, s | One thread, s | Ratio |")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            for title, command in COMMANDS.items():
                script = f"{_CLEANUP_COMMAND}; {command}"
                default_s = measure_script(script, temp_directory, None).wall_seconds
                single_s = measure_script(script, temp_directory, 1).wall_seconds
                ratio = default_s / single_s
                print(f"| {title} | {default_s:.1f} | {single_s:.1f} | {ratio:.2f} |", flush=True)
        finally:
            busy_process.kill()
