"""Format 2 cache records stay valid for each corpus type, unless the audio has changed."""

import os

import pytest

from bwe.recipe.engine.task_cache import TaskCache
from bwe.recipe.migration import migrate_cache_records, read_start_directory
from bwe.recipe.plan.configure import plan_study
from bwe.recipe.stages.prepare import Prepare
from bwe.util.files import write_lines

FORMAT_2_KEYS = {
    "directory": ("5bacaeca148c7f8116de", "502bdb644f20cdbec702"),
    "data_dirs": ("37569c5088a94139fe1e", "8f779373cf75bb4fcd86"),
    "librispeech": ("8d32e6c4187da2a3cf94", "ad1db173bde4fec878f7"),
}
"""The keys of data/train and sounds/all in a format 2 work dir of each corpus below."""
TASK_NAMES = ("data/train", "sounds/all")
SPEAKERS = {"train": (9001, 9002), "dev": (9003, 9004), "eval": (9005, 9006)}


def write_audio_stub(path):
    """Stage 0 lists and checksums a file without decoding it."""
    write_lines(path, [path.name])
    os.utime(path, (1700000000, 1700000000))


def write_directory_corpus(root, directory_names=SPEAKERS):
    for name, speakers in zip(directory_names, SPEAKERS.values(), strict=True):
        for speaker in speakers:
            for index in (0, 1):
                write_audio_stub(root / f"{name}/{speaker}/{index}/{speaker}-{index}.wav")


def write_data_dirs(root):
    write_directory_corpus(root / "data/audio")
    for split in SPEAKERS:
        paths = sorted(path.relative_to(root) for path in root.glob(f"data/audio/{split}/*/*/*"))
        write_lines(root / f"data/{split}/wav.scp", (f"{p.stem} {p}" for p in paths))
        write_lines(root / f"data/{split}/utt2spk", (f"{p.stem} {p.parts[3]}" for p in paths))


def write_librispeech(root):
    write_directory_corpus(root / "LibriSpeech", ("train-clean-100", "dev-clean", "test-clean"))
    for name in ("noise", "music", "speech"):
        write_audio_stub(root / f"musan/{name}/source/{name}.wav")
    write_lines(root / "musan/music/source/ANNOTATIONS", ["music pop N artist"])
    for size in ("small", "medium"):
        directory = f"RIRS_NOISES/simulated_rirs/{size}room"
        write_audio_stub(root / directory / "Room1/rir.wav")
        write_lines(root / directory / "rir_list", [f"--rir-id 1 {directory}/Room1/rir.wav"])


WRITERS = {
    "directory": write_directory_corpus,
    "data_dirs": write_data_dirs,
    "librispeech": write_librispeech,
}


def create_study(directory, corpus_type):
    corpus = directory / "corpus"
    WRITERS[corpus_type](corpus)
    subsets = ["--librispeech-train=train-clean-100", "--librispeech-eval=test-clean"]
    write_lines(directory / "conf/corpora.conf", subsets)
    return plan_study(
        directory,
        eg="librispeech" if corpus_type == "librispeech" else "folder",
        corpus=corpus / "data" if corpus_type == "data_dirs" else corpus,
        work_dir=directory / "work",
        engine="native",
        extractor=None,
        conf_dirs=[directory / "conf"],
        bwe_config=None,
    )


def migrate_and_list_valid_tasks(study, corpus_type):
    task_cache = TaskCache(study)
    for name, key in zip(TASK_NAMES, FORMAT_2_KEYS[corpus_type], strict=True):
        task_cache.write_record(name, {"key": key, "id": name, "engine": "native", "files": {}})
    migrate_cache_records(study)
    assert all(task_cache.read_record(name)["id"] == name for name in TASK_NAMES)
    tasks = Prepare(study, "prepare").list_tasks()
    return tuple(task.name for task in tasks if task_cache.has_valid_outputs(task, Prepare.version))


@pytest.mark.parametrize("corpus_type", WRITERS)
def test_records_of_unchanged_audio_stay_valid(tmp_path, corpus_type):
    study = create_study(tmp_path, corpus_type)
    assert migrate_and_list_valid_tasks(study, corpus_type) == TASK_NAMES


def test_records_of_modified_audio_become_stale(tmp_path):
    study = create_study(tmp_path, "directory")
    (study.corpus / "train/9001/0/9001-0.wav").write_text("other audio")
    assert migrate_and_list_valid_tasks(study, "directory") == ()


def test_the_start_directory_is_read_from_the_first_command(tmp_path):
    assert read_start_directory(tmp_path) == ""
    write_lines(tmp_path / "data/eval/wav.scp", ["utt cd '/egs/my recipe' && cat a.wav |"])
    assert read_start_directory(tmp_path) == "/egs/my recipe"
