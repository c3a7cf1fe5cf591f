"""Time stage 0 and its no-op rerun against the clip count, for files and for pipes.

Usage: python benchmarks/reruns.py files|pipes new|known CLIP_COUNT [CLIP_COUNT ...]
The training clips are hard links to 60 one-second clips. With `new`, stage 0 decodes and validates
every clip. With `known`, a small run has already validated those 60, so it only computes checksums.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from timing import ROOT, measure_script

from bwe.audio import write_audio
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.util.files import write_lines

SEED_CLIP_COUNT, CLIPS_PER_SPEAKER = 60, 200
STAGE_0_COMMAND = '"$ROOT/run.sh" --corpus corpus --work-dir work --nj 1 --stop-stage 0'
input_type, cache_state, *sizes = sys.argv[1:]


def fill_split(root_directory: Path, split: str, clip_count: int, clips_per_speaker: int) -> None:
    directory = root_directory / ("corpus" if input_type == "files" else "wav") / split
    clip_paths = {}
    for index in range(clip_count):
        speaker = f"{split}{index // clips_per_speaker:05}"
        if not index % clips_per_speaker:
            (directory / speaker).mkdir(parents=True, exist_ok=True)
        clip_paths[f"{speaker}-{index:07}"] = path = f"{directory}/{speaker}/{index:07}.wav"
        if not os.path.exists(path):  # noqa: PTH110
            os.link(f"{root_directory}/seed{index % SEED_CLIP_COUNT}.wav", path)
    if input_type == "pipes":
        data_dir = root_directory / "corpus" / split
        wav_lines = (f"{utt} sox {path} -t wav - |" for utt, path in clip_paths.items())
        write_lines(data_dir / "wav.scp", wav_lines)
        write_lines(data_dir / "utt2spk", (f"{utt} {utt.partition('-')[0]}" for utt in clip_paths))


for clip_count in map(int, sizes):
    with tempfile.TemporaryDirectory() as temp_name:
        root_directory = Path(temp_name)
        for seed in range(SEED_CLIP_COUNT):
            write_audio(root_directory / f"seed{seed}.wav", synthesise_clip(seed, 0, 0, 1))
        fill_split(root_directory, "dev", 8, 4)
        fill_split(root_directory, "eval", 8, 4)
        if cache_state == "known":
            fill_split(root_directory, "train", 2 * CLIPS_PER_SPEAKER, CLIPS_PER_SPEAKER)
            measure_script(STAGE_0_COMMAND, root_directory, ROOT=str(ROOT))
        fill_split(root_directory, "train", clip_count, CLIPS_PER_SPEAKER)
        time.sleep(2)  # Checksums of more recently modified files are not cached.
        for label in ("first run", "unchanged rerun"):
            timing = measure_script(STAGE_0_COMMAND, root_directory, ROOT=str(ROOT))
            print(f"{clip_count:,} {input_type}, {label}: {timing}", flush=True)
