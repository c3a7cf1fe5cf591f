"""Time stage 0 and the data tools at VoxCeleb2's size, and measure training memory by clip count.

Usage: python benchmarks/corpus_size.py WORK_DIR, where WORK_DIR has completed stage 3.
The corpus consists of hard links to a few synthetic clips.
"""

import os
import sys
import tempfile
from itertools import product
from pathlib import Path

from timing import ROOT, measure_script

from bwe.audio import write_audio
from bwe.data import read_table, write_table
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.util.files import write_lines

SPEAKER_COUNT, VIDEOS_PER_SPEAKER, CLIPS_PER_VIDEO = 6040, 25, 8
TRAIN_SCRIPT = """
from pathlib import Path
from bwe.data.ark import read_array
from bwe.embed.training.chunks import ChunkSampler
from bwe.embed.settings import TdnnSettings
from bwe.embed.training.network import train_network
from bwe.features import Normaliser
settings = TdnnSettings(epochs=1e-9, min_steps=20)
width = read_array(open("feats.scp").readline().split(None, 1)[1].strip()).shape[1]
train_network("tdnn", ChunkSampler(Path(), Normaliser(), settings), width, settings)
"""


def create_corpus(root_directory: Path, speaker_count: int) -> None:
    def link_clips(directory: str, speaker: int, video_count: int) -> list[str]:
        seed_path = root_directory / f"seed{speaker % 60}.wav"
        if not seed_path.exists():
            write_audio(seed_path, synthesise_clip(speaker, 0, 0, 1))
        names = []
        for video, clip in product(range(video_count), range(CLIPS_PER_VIDEO)):
            names.append(f"id{speaker:05}/video{video:06}/{clip:05}.wav")
            if not clip:
                (root_directory / directory / names[-1]).parent.mkdir(parents=True)
            os.link(seed_path, f"{root_directory}/{directory}/{names[-1]}")
        return names

    for speaker in range(speaker_count):
        link_clips("voxceleb2/dev/aac", speaker, VIDEOS_PER_SPEAKER)
    test_clips = [
        name for speaker in range(10270, 10274) for name in link_clips("voxceleb1/wav", speaker, 2)
    ]
    trial_lines = (f"{int(a[:7] == b[:7])} {a} {b}" for a, b in product(test_clips, test_clips))
    write_lines(root_directory / "voxceleb1/veri_test2.txt", trial_lines)
    rir_directories = [f"RIRS_NOISES/simulated_rirs/{size}room" for size in ("small", "medium")]
    for directory in ("musan/music/a", "musan/noise/a", "musan/speech/a", *rir_directories):
        write_audio(root_directory / directory / "a.wav", synthesise_clip(0, 0, 0, 1))
        if directory in rir_directories:
            write_lines(root_directory / directory / "rir_list", [f"{directory}/a.wav"])
        else:
            write_lines(root_directory / directory / "ANNOTATIONS", ["a"])
    write_lines(root_directory / "conf/corpora.conf", ["--voxceleb-trials=O"])


with tempfile.TemporaryDirectory() as temp_name:
    temp_directory = Path(temp_name)
    source_dir = Path(sys.argv[1], "data/train_aug")
    for copy_count in (1, 10):
        for table in ("feats.scp", "vad.scp", "utt2spk", "utt2clean"):
            rows = read_table(source_dir / table)
            copies = {f"{utt}/{n}": rows[utt] for utt in rows for n in range(copy_count)}
            write_table(temp_directory / table, copies)
        timing = measure_script('python -c "$CODE"', temp_directory, CODE=TRAIN_SCRIPT)
        print(f"Training on {len(copies):,} clips: {timing}")

    recipe_command = (
        '"$ROOT/run.sh" --eg voxceleb --corpus root --conf-dir root/conf --work-dir w --stop-stage'
    )
    # Stage 0 validates each distinct file content once, and a small corpus contains them all.
    # reruns.py times that validation.
    create_corpus(temp_directory / "root", 60)
    measure_script(f"{recipe_command} 0 && rm -r root", temp_directory, ROOT=str(ROOT))
    create_corpus(temp_directory / "root", SPEAKER_COUNT)
    for label, script in {
        "Stage 0": f"{recipe_command} 0",
        "Validating": "bwe data validate w/data/train",
        "Splitting into 40": "bwe data split w/data/train 40",
    }.items():
        timing = measure_script(script, temp_directory, ROOT=str(ROOT))
        print(f"{label}: {timing}", timing.stdout.strip() * (label == "Validating"), flush=True)
