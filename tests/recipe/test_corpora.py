"""The public corpora, as small generated trees with their layouts, and Kaldi data dirs."""

import hashlib
import http.server
import io
import shutil
import threading
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
from sklearn.metrics import roc_curve

from bwe.audio import Audio, write_audio
from bwe.augment.synthetic import generate_noise, generate_room
from bwe.data import read_table, tools
from bwe.data.trials import read_scores, read_trials
from bwe.errors import BweError
from bwe.pipe.entry import Pipe
from bwe.recipe.corpora import download, locations
from bwe.recipe.corpora.corpus import SplitRequirements
from bwe.recipe.corpora.data_dirs import read_data_dirs
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.recipe.corpora.librispeech import read_librispeech
from bwe.recipe.corpora.sitw import read_sitw
from bwe.recipe.corpora.voxceleb import read_vox1, read_vox2_dev, read_voxceleb

VIDEO_IDS = ("Ab-d_fGhIjK", "_y-x_wVuTs-")
SESSION_CLIP_INDICES = list(product(range(2), range(2)))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, Audio):
        return path.write_text("".join(f"{line}\n" for line in content))
    if path.suffix != ".m4a":
        return write_audio(path, content)
    frame = av.AudioFrame.from_ndarray(content.samples[None], format="fltp", layout="mono")
    frame.sample_rate = content.rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", content.rate, layout="mono")
        return container.mux(stream.encode(frame) + stream.encode(None))


def write_voxceleb_clips(directory, speakers, suffix):
    names = []
    for speaker, (video, n) in product(speakers, SESSION_CLIP_INDICES):
        names.append(f"id{speaker:05}/{VIDEO_IDS[video]}/{n + 1:05}{suffix}")
        write_file(directory / names[-1], synthesise_clip(speaker, video, n, 1.2))
    return names


@pytest.fixture(scope="module")
def corpora_root(tmp_path_factory):
    corpora_root = tmp_path_factory.mktemp("corpora") / "my corpora"
    write_voxceleb_clips(corpora_root / "VoxCeleb2/dev/aac", range(12, 20), ".m4a")
    write_voxceleb_clips(corpora_root / "VoxCeleb2/test/aac", [30], ".m4a")
    dev = write_voxceleb_clips(corpora_root / "voxceleb1/dev/wav", range(10001, 10004), ".wav")
    test = write_voxceleb_clips(corpora_root / "voxceleb1/test/wav", range(10270, 10272), ".wav")
    for name, clips in zip(locations.VOXCELEB_LISTS.values(), (test, dev + test, dev), strict=True):
        pairs = [(a, b) for a, b in product(clips, clips) if a < b]
        write_file(
            corpora_root / "voxceleb1" / name, [f"{int(a[:7] == b[:7])} {a} {b}" for a, b in pairs]
        )
    rows = [f"id{n}\tAnn_{n}\tf\tNew Zealand\tdev" for n in (10001, 10002, 10003, 10270, 10271)]
    write_file(
        corpora_root / "voxceleb1/vox1_meta.csv",
        ["VoxCeleb1 ID\tVGGFace1 ID\tGender\tNationality\tSet", *rows],
    )
    write_file(corpora_root / "voxceleb1/voxceleb1_sitw_overlap.txt", ["Ann_10002"])

    for split, first_speaker in (("dev", 100), ("eval", 200)):
        directory = corpora_root / "sitw" / split
        speaker_ids = range(first_speaker, first_speaker + 3)
        files = {
            (p, n): f"audio/{'abc'[p - first_speaker]}{split[:3]}{'wxyz'[n]}.flac"
            for p in speaker_ids
            for n in range(4)
        }
        for (speaker, n), name in files.items():
            write_file(directory / name, synthesise_clip(speaker, n, 0, 1.2))
        write_file(
            directory / "lists/enroll-core.lst", [f"10{p} {files[p, 0]}" for p in speaker_ids]
        )
        write_file(
            directory / "lists/enroll-assist.lst",
            [f"40{p} {files[p, 1]} 0.100 0.900" for p in speaker_ids],
        )
        write_file(
            directory / "lists/enroll-assistclean.lst",
            [f"50{p} {files[p, 0]} 0 1" for p in speaker_ids],
        )
        for (enrol_condition, prefix), (test_condition, clip_indices) in product(
            {"core": 10, "assist": 40, "assistclean": 50}.items(),
            {"core": [2], "multi": [2, 3]}.items(),
        ):
            lines = []
            for p, q, n in product(speaker_ids, speaker_ids, clip_indices):
                is_target = p == q or (n == 3 and p == first_speaker)
                lines.append(f"{prefix}{p} {files[q, n]} {'tgt' if is_target else 'imp'}")
            write_file(directory / f"keys/{enrol_condition}-{test_condition}.lst", lines)

    parts = {
        "train-clean-100": range(9001, 9005),
        "train-clean-360": [9005],
        "dev-clean": [9010, 9011],
        "test-clean": [9020, 9021],
        "test-other": [9022],
    }
    for part, speakers in parts.items():
        for s, (chapter, n) in product(speakers, SESSION_CLIP_INDICES):
            directory = corpora_root / f"LibriSpeech/{part}/{s}/{chapter}"
            write_file(
                directory / f"{s}-{chapter}-{n:04}.flac", synthesise_clip(s, chapter, n, 1.2)
            )
            write_file(directory / f"{s}-{chapter}.trans.txt", ["WORDS"])

    for seed, name in enumerate(
        [
            "music/fma/music-fma-0000",
            "music/fma/music-fma-0001",
            "noise/free-sound/noise-free-sound-0000",
            "speech/us-gov/speech-us-gov-0000",
        ]
    ):
        write_file(corpora_root / f"musan/{name}.wav", generate_noise(seed))
    write_file(
        corpora_root / "musan/music/fma/ANNOTATIONS", ["music-fma-0001 pop,rock Y Some_Band"]
    )
    for seed, size in enumerate(("small", "medium", "large")):
        directory = f"RIRS_NOISES/simulated_rirs/{size}room"
        write_file(corpora_root / directory / "Room001/Room001-00001.wav", generate_room(seed))
        ids = f"--rir-id {size}-Room001-00001 --room-id {size}-Room001"
        write_file(
            corpora_root / directory / "rir_list", [f"{ids} {directory}/Room001/Room001-00001.wav"]
        )
    return corpora_root


def build_locations(corpora_root, **settings):
    return locations.CorpusLocations(
        locations.CorporaSettings(**{"openslr": "file:///nowhere"} | settings),
        corpora_root,
        corpora_root / "lists",
    )


def get_speakers(split):
    return set(split.utt2spk.values())


@pytest.fixture
def project_directory(corpora_root, tmp_path, write_tiny_confs):
    (tmp_path / "corpora").symlink_to(corpora_root)
    return write_tiny_confs(
        tmp_path,
        bwe="--method=up",
        recipe="--down=false --cosine=false",
        augment="--speeds= --max-copies=15",
        tdnn="--min-frames=0 --min-clips=1 --min-steps=30",
        corpora="--sitw-trials=core-core,assist-multi",
    )


def compute_reference_metrics(scores, is_target):
    false_alarm, hit, _ = roc_curve(is_target, scores, drop_intermediate=False)
    indices = np.arange(len(hit))
    crossing_index = np.interp(1, false_alarm + hit, indices)
    eer = 100 * np.interp(crossing_index, indices, false_alarm)
    return {"eer": eer, "min_dcf": (1 - hit + 99 * false_alarm).min()}


def assert_tables_match_scores(work_dir, read_eer_table, list_labels):
    for name in ("eer.tsv", "eer_dev.tsv", *(f"eer.{label}.tsv" for label in list_labels)):
        split = "dev" if name == "eer_dev.tsv" else "eval"
        label = "".join(Path(name).suffixes[:-1])
        trials = read_trials(work_dir / f"data/{split}/trials{label}")
        for row in "AEJ":
            scores = read_scores(work_dir / f"exp/scores/{row}/{split}{label}.scores", trials)
            assert len(set(scores)) > 0.9 * len(scores)  # Ties would give 50 by any method.
            actual = {
                metric: read_eer_table(work_dir, name)[row][metric] for metric in ("eer", "min_dcf")
            }
            assert actual == pytest.approx(
                compute_reference_metrics(scores, trials.is_target), abs=1e-3
            )
    utterance_counts = {
        n: len(tools.validate(work_dir / "data" / n).utt2spk)
        for n in ("train", "train_aug", "dev", "eval")
    }
    assert utterance_counts["train_aug"] == utterance_counts["train"] + 15


def test_voxceleb_and_sitw_how_to_section(project_directory, how_to, start_cluster, read_eer_table):
    """Only training uses Slurm, if it is installed, since each submission takes 1 s."""
    with start_cluster("slurm") as slurm:
        cuda_cmd = "slurm.py" if slurm else "run.py"
        (project_directory / "cmd.sh").write_text(f"train_cmd=run.py cuda_cmd={cuda_cmd}\n")
        how_to.follow("Run VoxCeleb and SITW on Slurm", project_directory, {"JOBS": "1"})
    assert_tables_match_scores(project_directory / "work/voxceleb", read_eer_table, "EH")
    assert_tables_match_scores(project_directory / "work/sitw", read_eer_table, ["assist-multi"])
    assert (
        project_directory / "work/sitw/data/eval/diarised_lists"
    ).read_text() == "trials.assist-multi\n"
    assert (project_directory / "work/sitw/exp/wide/parties_eval/xvector.scp").stat().st_size
    assert (project_directory / "work/sitw/exp/log/q").is_dir() == bool(slurm)
    assert (project_directory / "work/sitw/exp/results/report.html").is_file()


def test_librispeech_recipe_writes_eer_tables(project_directory, run_command, read_eer_table):
    run_command(
        "bwe",
        "run",
        "--eg",
        "librispeech",
        "--corpus",
        "corpora",
        "--stop-stage",
        7,
        cwd=project_directory,
    )
    assert_tables_match_scores(project_directory / "work/librispeech", read_eer_table, [])


def test_sitw_trains_on_both_voxcelebs_without_overlap(corpora_root):
    corpus = read_sitw(build_locations(corpora_root), SplitRequirements())
    assert get_speakers(corpus.splits["train"]) == {
        f"id{n:05}" for n in (*range(12, 20), 10001, 10003, 10270, 10271)
    }
    assert corpus.splits["eval"].models["10200"] == ["aevaw"]
    assert len(corpus.splits["eval"].clips) == 6  # Only the clips of core-core.
    assert {
        noise_type: [Path(f).parent.name for f in files]
        for noise_type, files in corpus.noises.items()
    } == {
        "reverb": ["Room001"] * 2,
        "noise": ["free-sound"],
        "music": ["fma"],
        "babble": ["us-gov"],
    }
    assert (
        len(
            read_sitw(build_locations(corpora_root, train_utterances=9), SplitRequirements())
            .splits["train"]
            .clips
        )
        == 9
    )


def test_sitw_multi_speaker_files_do_not_merge_speaker_labels(corpora_root):
    split = read_sitw(
        build_locations(corpora_root, sitw_trials=locations.SITW_LISTS), SplitRequirements("unused")
    ).splits["eval"]
    assert (
        split.speaker_labels["10200"]
        == split.speaker_labels["40200"]
        == split.speaker_labels["aevay"]
    )
    assert len({split.speaker_labels[f"1020{n}"] for n in range(3)}) == 3


def test_sitw_reads_speakers_from_meta_and_supports_assistclean(corpora_root, tmp_path):
    sitw = shutil.copytree(corpora_root / "sitw", tmp_path / "sitw")
    other_fields = "m video 605273 96 120 1 codec,reverb 3 interview laughter,overlap"
    files = sorted(path.name for path in (sitw / "eval/audio").iterdir())
    lines = [f"audio/{name} {name[0].upper() * 4} {other_fields}" for name in files]
    write_file(sitw / "eval/keys/meta.lst", lines)
    corpus_locations = build_locations(tmp_path, sitw_trials=("assistclean-multi",))
    split = read_sitw(corpus_locations, SplitRequirements("unused")).splits["eval"]
    assert split.models["50201"] == ["bevaw"]
    assert split.speaker_labels["50201"] == split.speaker_labels["bevaz"] == "BBBB"
    write_file(sitw / "eval/keys/meta.lst", lines[1:])
    with pytest.raises(BweError, match=r"meta\.lst: has no line for audio/aevaw\.flac"):
        read_sitw(corpus_locations, SplitRequirements("unused"))


def test_voxceleb_trains_only_on_voxceleb2_dev(corpora_root):
    splits = read_voxceleb(build_locations(corpora_root), SplitRequirements()).splits
    assert sorted([*get_speakers(splits["train"]), *get_speakers(splits["dev"])]) == [
        f"id000{n}" for n in range(12, 20)
    ]
    assert [len(trials.enrol) for trials in splits["eval"].trial_lists.values()] == [28, 190, 66]
    assert "id10270-_y-x_wVuTs--00002" in splits["eval"].clips
    original_list_corpus = read_voxceleb(
        build_locations(corpora_root, voxceleb_trials=("O",), voxceleb2="/nowhere"),
        SplitRequirements("unused"),
    )
    assert get_speakers(original_list_corpus.splits["dev"]) < {"id10001", "id10002", "id10003"}


def test_pretrained_model_needs_only_test_corpus(corpora_root, tmp_path):
    shutil.copytree(corpora_root / "sitw", tmp_path / "sitw")
    shutil.copytree(
        corpora_root / "voxceleb1", tmp_path / "voxceleb1", ignore=shutil.ignore_patterns("dev")
    )
    assert set(read_sitw(build_locations(tmp_path), SplitRequirements("optional")).splits) == {
        "dev",
        "eval",
    }
    (name, split), *other_splits = read_voxceleb(
        build_locations(tmp_path), SplitRequirements("optional")
    ).splits.items()
    assert (name, list(split.trial_lists), len(split.clips), other_splits) == ("eval", ["O"], 8, [])
    assert "only the list O" in split.note
    assert (
        "train"
        in read_voxceleb(build_locations(corpora_root), SplitRequirements("optional")).splits
    )


def create_empty_files(root, *names):
    for name in names:
        write_file(root / name, [])


def test_reads_alternative_voxceleb_layouts(tmp_path):
    create_empty_files(
        tmp_path, "a/wav/id10001/v/00001.wav", "b/voxceleb1_wav/Ann_Lee/Ab-d_fGhIjK_0000001.wav"
    )
    assert read_vox1(build_locations(tmp_path / "a"))[1][0][1:] == (
        "id10001/v/00001.wav",
        "id10001",
        "id10001/v",
    )
    assert read_vox1(build_locations(tmp_path / "b"))[1][0][2:] == (
        "Ann_Lee",
        "Ann_Lee/Ab-d_fGhIjK",
    )
    create_empty_files(
        tmp_path, "vox2/aac/id00012/v/1.m4a", "vox2/aac/id00012/v/1.wav", "vox2/aac/id00017/v/1.m4a"
    )
    rows = [
        "\ufeffVoxCeleb2 ID ,VGGFace2 ID ,Gender ,Set ",
        "id00012 ,n000012 ,m ,dev \r",
        "id00017 ,n000017 ,m ,test ,a note\r",
    ]
    write_file(tmp_path / "vox2/vox2_meta.csv", rows)
    assert [clip.name for clip in read_vox2_dev(build_locations(tmp_path))] == ["id00012/v/1.wav"]


@pytest.mark.parametrize(
    ("read_corpus", "setting", "message"),
    [
        (read_sitw, "sitw", "Expected: {dev,eval}/audio"),
        (read_sitw, "voxceleb2", "Expected: dev/aac"),
        (read_voxceleb, "voxceleb1", "Expected: wav/id10001"),
        (read_voxceleb, "musan", "Expected: {music,noise,speech}"),
        (read_librispeech, "rirs", "Expected: simulated_rirs"),
        (read_librispeech, "librispeech", "Expected: <part>"),
    ],
)
def test_invalid_corpus_directory_error_shows_expected_layout(
    corpora_root, read_corpus, setting, message
):
    with pytest.raises(BweError, match=f"--{setting} in conf/corpora.conf.*{message}"):
        read_corpus(
            build_locations(corpora_root, **{setting: str(corpora_root / "sitw/dev")}),
            SplitRequirements(),
        )


def test_rejects_shared_speakers_and_unknown_overlap_name(corpora_root, tmp_path):
    with pytest.raises(BweError, match="speaker 9010 is in train, and in dev too"):
        read_librispeech(
            build_locations(corpora_root, librispeech_train=("dev-clean",)), SplitRequirements()
        )
    copy = shutil.copytree(corpora_root / "voxceleb1", tmp_path / "vox1")
    write_file(copy / "voxceleb1_sitw_overlap.txt", ["Ann_10002", "Nobody"])
    with pytest.raises(BweError, match=r"overlap\.txt:2: 'Nobody'"):
        read_sitw(build_locations(corpora_root, voxceleb1=str(copy)), SplitRequirements())


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, and truncates each response to `server.max_response_bytes`."""

    def do_GET(self):
        if (content := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.supports_ranges
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", len(content) - offset)
        self.end_headers()
        self.server.sent_byte_count += self.wfile.write(
            content[offset:][: self.server.max_response_bytes]
        )
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        vars(server).update(
            files={},
            max_response_bytes=None,
            supports_ranges=True,
            sent_byte_count=0,
            url=f"http://127.0.0.1:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_librispeech_and_noise_downloads_resume_after_truncation(
    corpora_root, tmp_path, mirror, monkeypatch
):
    for name in locations.ARCHIVES:
        stem, _, suffix = name[3:].partition(".")
        subdirectory = {"musan": "musan", "rirs_noises": "RIRS_NOISES"}.get(
            stem, f"LibriSpeech/{stem}"
        )
        if (corpora_root / subdirectory).exists():
            archive_path = shutil.make_archive(
                tmp_path / stem, "zip" if suffix == "zip" else "gztar", corpora_root, subdirectory
            )
            mirror.files[f"/{name}"] = Path(archive_path).read_bytes()
            monkeypatch.setitem(
                locations.ARCHIVES, name, hashlib.md5(mirror.files[f"/{name}"]).hexdigest()
            )
    mirror.max_response_bytes = 20000
    downloaded = read_librispeech(
        build_locations(tmp_path / "new", openslr=mirror.url), SplitRequirements()
    )
    assert mirror.sent_byte_count == sum(map(len, mirror.files.values()))
    for name, split in read_librispeech(
        build_locations(corpora_root), SplitRequirements()
    ).splits.items():
        assert downloaded.splits[name].utt2spk == split.utt2spk
    assert all(Path(file).is_file() for files in downloaded.noises.values() for file in files)


def test_download_verifies_md5_and_works_without_range_support(tmp_path, mirror):
    mirror.files["/a"], mirror.supports_ranges = b"0123456789", False
    with pytest.raises(BweError, match="has the MD5 sum"):
        download.download_file(f"{mirror.url}/a", tmp_path / "a", "0" * 32)
    with pytest.raises(BweError, match="Not Found"):
        download.download_file(f"{mirror.url}/b", tmp_path / "b")
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.part").write_bytes(b"012")
    assert download.download_file(f"{mirror.url}/a", tmp_path / "a").read_bytes() == b"0123456789"


def test_rejects_archive_member_outside_output_directory(tmp_path):
    with download.tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.addfile(download.tarfile.TarInfo("../../escaped"), io.BytesIO())
    with pytest.raises(BweError, match="cannot be unpacked"):
        download.extract_archive(tmp_path / "a.tar.gz", "a", tmp_path / "in/a")
    assert not (tmp_path / "escaped").exists()


def test_kaldi_data_dirs_with_segments_pipes_and_enrolment(
    tmp_path, run_tiny_recipe, read_eer_table, write_conf_dir
):
    recipe, data = tmp_path / "recipe", tmp_path / "recipe/data"
    for speaker, session in product(range(10), range(2)):
        write_file(
            recipe / f"wav/{speaker}_{session}.wav", synthesise_clip(speaker, session, 0, 2.4)
        )
    calls = [f"{s}_{session}" for s, session in product(range(7), range(2))]
    write_file(data / "train/wav.scp", [f"{c} cat wav/{c}.wav |" for c in calls])
    write_file(
        data / "train/segments",
        [f"{c}-{n} {c} {1.2 * n} {1.2 * n + 1.2}" for c in calls for n in (0, 1)],
    )
    write_file(data / "train/utt2spk", [f"{c}-{n} {c[0]}" for c in calls for n in (0, 1)])
    for session, side in enumerate(("enroll", "test")):
        write_file(
            data / f"eval_{side}/wav.scp", [f"{side}{s} wav/{s}_{session}.wav" for s in (7, 8, 9)]
        )
        write_file(
            data / f"eval_{side}/utt2spk",
            [f"{side}{s} {'test' if session else 'm'}{s}" for s in (7, 8, 9)],
        )
    pairs = product((7, 8, 9), repeat=2)
    write_file(
        data / "eval_test/trials",
        [f"m{a} test{b} {'target' if a == b else 'nontarget'}" for a, b in pairs],
    )
    conf_dir = write_conf_dir(
        bwe="--method=up",
        recipe="--down=false",
        augment="--copies=3",
        tdnn="--min-steps=10 --processes=2",
    )
    work_dir = tmp_path / "work"
    run_tiny_recipe(work_dir, "--corpus", data, "--conf-dir", conf_dir, "--stop-stage", 7)
    assert "J" in read_eer_table(work_dir)
    assert "--nproc-per-node 2" in (work_dir / "exp/log/train.1.log").read_text()
    assert read_table(work_dir / "data/eval/model2utt") == {
        f"m{s}": f"enroll{s}" for s in (7, 8, 9)
    }
    assert len(set(read_table(work_dir / "data/eval/utt2person").values())) == 3
    entries = read_table(work_dir / "data/train/wav.scp") | read_table(
        work_dir / "data/dev/wav.scp"
    )
    np.testing.assert_array_equal(
        Pipe.parse(entries["3_1-1"]).load_audio().samples,
        synthesise_clip(3, 1, 0, 2.4).quantise().samples[19200:],
    )
    write_file(data / "eval_enroll/utt2spk", ["enroll7 m7", "enroll8 m8", "enroll9 3"])
    with pytest.raises(BweError, match="speaker 3 is in eval, and in train too"):
        read_data_dirs(data, SplitRequirements())
