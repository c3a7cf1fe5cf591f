"""Edit, copy and move a tiny corpus and its work dir, and kill runs, at random.

Usage: python tests/recipe/random_reruns.py FIRST_SEED SEED_COUNT CHANGE_COUNT
For each seed, the final tables and scores must equal those of a run in a new work dir.
An odd seed uses data dirs whose wav.scp entries are pipes.
"""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from itertools import count, product
from pathlib import Path

from bwe.audio import Audio, write_audio
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.util.files import write_lines

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
from forking import run_forked

ROOT = Path(__file__).resolve().parents[2]
SPEAKERS = {"train": range(6), "dev": range(6, 8), "eval": range(8, 11)}
MINIMAL_CONFS = {
    "bwe": ["--method=up"],
    "augment": ["--speeds="],
    "recipe": ["--down=false", "--cosine=false", "--skip-bad-clips=true"],
    "tdnn": ["--min-steps=10"],
}


class Study:
    def __init__(self, root_directory, seed):
        self.root_directory = self.cwd = root_directory
        self.rng = random.Random(seed)
        self.has_pipes = seed % 2
        self.step_count = 10
        self.unused_paths = (root_directory / f"directory {n}" for n in count())
        self.corpus, self.work_dir = next(self.unused_paths), next(self.unused_paths)
        self.audio_subdirectory = "wav" if self.has_pipes else "."
        for split, speakers in SPEAKERS.items():
            for speaker, session, clip_index in product(speakers, range(2), range(2)):
                name = f"{split}/s{speaker}/{session}/{clip_index}.wav"
                audio = synthesise_clip(speaker, session, clip_index, 1.2)
                write_audio(self.corpus / self.audio_subdirectory / name, audio)
        for name, lines in MINIMAL_CONFS.items():
            write_lines(root_directory / f"conf/{name}.conf", lines)

    def list_clips(self, split=None):
        split = split or self.rng.choice(["train", "dev", "eval", "eval"])
        return sorted((self.corpus / self.audio_subdirectory / split).glob("*/*/*.wav"))

    def synthesise_random_clip(self):
        return synthesise_clip(self.rng.randrange(100), self.rng.randrange(100), 0, 1.2)

    def replace_clip(self, audio):
        """The file keeps its size, its inode and its modification time."""
        original_stat = (clip := self.rng.choice(self.list_clips())).stat()
        write_audio(self.root_directory / "new.wav", audio)
        clip.write_bytes((self.root_directory / "new.wav").read_bytes())
        os.utime(clip, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    def overwrite_clip(self):
        self.replace_clip(self.synthesise_random_clip())

    def silence_clip(self):
        self.replace_clip(Audio(0 * self.synthesise_random_clip().samples, 16000))

    def swap_clips(self):
        first_path, second_path = self.rng.sample(self.list_clips(), 2)
        temp_path = first_path.rename(self.root_directory / "temp")
        second_path.rename(first_path)
        temp_path.rename(second_path)

    def add_clip(self):
        sibling_path = self.rng.choice(self.list_clips())
        write_audio(
            sibling_path.with_stem(str(self.rng.randrange(2, 10**6))), self.synthesise_random_clip()
        )

    def remove_clip(self):
        self.rng.choice(self.list_clips()).unlink()

    def copy_corpus(self):
        """Truncate the original clips, so that a stale path to them fails."""
        old_corpus, self.corpus = self.corpus, next(self.unused_paths)
        shutil.copytree(old_corpus, self.corpus, copy_function=shutil.copy)
        for clip in old_corpus.rglob("*.wav"):
            clip.write_bytes(b"")

    def move_corpus(self):
        self.corpus = self.corpus.rename(next(self.unused_paths))

    def move_work_dir(self):
        self.work_dir.mkdir(exist_ok=True)
        self.work_dir = self.work_dir.rename(next(self.unused_paths))

    def change_directory(self):
        (directory := next(self.unused_paths)).mkdir()
        self.cwd = directory

    def switch_settings(self):
        self.step_count = 22 - self.step_count
        write_lines(self.root_directory / "conf/tdnn.conf", [f"--min-steps={self.step_count}"])

    def prepare_command(self, work_dir):
        for split in SPEAKERS if self.has_pipes else ():
            clips = {
                "-".join(clip.with_suffix("").parts[-3:]): clip for clip in self.list_clips(split)
            }
            entries = (f"{utt} cat '{clip}' |" for utt, clip in clips.items())
            write_lines(self.corpus / split / "wav.scp", entries)
            write_lines(self.corpus / split / "utt2spk", (f"{u} {u.split('-')[0]}" for u in clips))
        command = [ROOT / "run.sh", "--corpus", self.corpus, "--work-dir", work_dir]
        command += ["--conf-dir", ROOT / "tests/tiny", "--conf-dir", self.root_directory / "conf"]
        command += ["--stop-stage=7", f"--nj={self.rng.randint(1, 2)}"]
        return list(map(str, command))

    def start_recipe(self, work_dir):
        command = self.prepare_command(work_dir)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.cwd, text=True, start_new_session=True, **pipes)

    def run_recipe(self, work_dir=None):
        work_dir = work_dir or self.work_dir
        process = run_forked(self.prepare_command(work_dir), self.cwd, dict(os.environ))
        assert process.returncode == 0, process.stderr.decode()
        result_paths = [
            *work_dir.glob("exp/results/eer*.tsv"),
            *work_dir.glob("exp/scores/*/*.scores"),
        ]
        return {path.relative_to(work_dir): path.read_bytes() for path in result_paths}

    def kill_recipe(self):
        stage = f"stage {self.rng.choice([0, 0, 3, 3, 4, 5, 6, 7])}:"
        with self.start_recipe(self.work_dir) as process:
            assert any(stage in line for line in process.stdout)
            time.sleep(self.rng.uniform(0, 1.5))
            os.killpg(process.pid, signal.SIGKILL)
        for name in (".lock", ".jobs/lock"):  # Wait until the jobs have exited.
            with (self.work_dir / name).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)


EDITS = (
    Study.overwrite_clip,
    Study.swap_clips,
    Study.add_clip,
    Study.remove_clip,
    Study.silence_clip,
    Study.switch_settings,
)
MOVES = Study.copy_corpus, Study.move_corpus, Study.move_work_dir, Study.change_directory
FINAL_ACTIONS = Study.kill_recipe, Study.kill_recipe, Study.run_recipe


def main(first_seed, seed_count, change_count):
    for seed in range(first_seed, first_seed + seed_count):
        with tempfile.TemporaryDirectory() as root_directory:
            study = Study(Path(root_directory), seed)
            print(f"seed {seed}:", end=" ")
            study.run_recipe()
            for _ in range(change_count):
                final_action = study.rng.choice(FINAL_ACTIONS)
                for action in (study.rng.choice(EDITS), study.rng.choice(MOVES), final_action):
                    print(action.__name__, end=" ", flush=True)
                    action(study)
            actual = study.run_recipe()
            expected = study.run_recipe(Path(root_directory, "reference"))
            assert Path("exp/results/eer.tsv") in expected
            assert actual == expected, [
                name for name in expected if actual.get(name) != expected[name]
            ]
            print("-> matches the reference run")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
