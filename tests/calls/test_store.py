import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bwe
from bwe.errors import BweWarning

SPEAKERS = {"alice": 1, "bob": 2, "o'Neil; DROP TABLE": 3, "zoë": 4}


@pytest.fixture(scope="module")
def teacher(call_factory):
    return bwe.load_model(call_factory.teacher)


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory, call_factory, run_command):
    """A calibrated store, which tests only read."""
    store_directory = tmp_path_factory.mktemp("store")
    for name, speaker in SPEAKERS.items():
        for take in (50, 51):
            call_factory.write_call(store_directory / f"enrol/{name}/{take}.wav", [speaker], take)
    for index in range(22):
        call_factory.write_call(
            store_directory / f"calls/{index}.wav", [30 + index % 4, index], index
        )
    call_factory.write_call(store_directory / "mono.wav", [40, 1], 60)
    call_factory.write_call(store_directory / "stereo.wav", [40, 1], 60, stereo=True)
    args = "--system", call_factory.teacher, "speakers.db", "enrol"
    run_command("bwe", "enrol", *args, cwd=store_directory)
    shutil.copy(store_directory / "speakers.db", store_directory / "uncalibrated.db")
    result = run_command("bwe", "calibrate", "speakers.db", "calls", cwd=store_directory)
    (store_directory / "stdout.txt").write_bytes(result.stdout)
    return store_directory


@pytest.fixture
def store(tmp_path, teacher):
    return bwe.SpeakerStore(tmp_path / "new.db", teacher)


def count_enrolments(store):
    return {row.speaker: row.enrolment_count for row in store.list_speakers()}


def test_verify_and_identify_return_same_score(store_directory, run_command):
    assert "false-accept rate: 1% (95% interval" in (store_directory / "stdout.txt").read_text()
    calls = ["mono.wav", "./stereo.wav"]
    verified, identified = (
        json.loads(run_command("bwe", *args, *calls, "--json", cwd=store_directory).stdout)
        for args in (["verify", "speakers.db", "alice"], ["identify", "speakers.db", "--top", 0])
    )
    keys = ["call", "speaker", "score", "threshold", "accepted", "speech_seconds", "reason"]
    assert [list(row) for row in verified] == [keys] * 2
    assert [(row["call"], row["accepted"]) for row in verified] == [(call, True) for call in calls]
    assert [row["speaker"] for row in identified if row["accepted"]] == ["alice"] * 2
    assert {row["speaker"] for row in identified} == SPEAKERS.keys()
    for verify_row, identify_row in zip(verified, identified[::4], strict=True):
        assert verify_row["score"] == pytest.approx(identify_row["score"], abs=2e-4)
        assert verify_row["threshold"] < identify_row["threshold"]
    store = bwe.SpeakerStore(store_directory / "speakers.db")
    assert store.verify_speaker("bob", store_directory / "mono.wav").accepted is False
    agent_match = store.verify_speaker("alice", store_directory / "stereo.wav", audio_channel=1)
    assert agent_match.accepted is False
    assert store.verify_speaker("zoe\u0308", store_directory / "calls/4.wav").accepted


def test_no_decision_without_calibration_speech_or_matching_bandwidth(
    store_directory, call_factory, teacher
):
    match = bwe.SpeakerStore(store_directory / "uncalibrated.db").verify_speaker(
        "alice", store_directory / "stereo.wav"
    )
    assert (match.threshold, match.accepted) == (None, None)
    enrolled = np.mean(
        [teacher.diarise(p)[0].embedding for p in store_directory.glob("enrol/alice/*")], axis=0
    )
    caller = teacher.diarise(store_directory / "stereo.wav")[1].embedding
    expected = enrolled @ caller / np.linalg.norm(enrolled) / np.linalg.norm(caller)
    assert match.score == pytest.approx(expected, abs=1e-3)

    store = bwe.SpeakerStore(store_directory / "speakers.db")
    match = store.verify_speaker("alice", (call_factory.synthesise_speech(1, 0)[:6000], 8000))
    assert (match.score, match.threshold, match.accepted) == (None, None, None)
    assert len(store.identify_speakers((np.zeros(8000), 8000), top=0)) == len(SPEAKERS)
    match = store.verify_speaker("alice", (call_factory.synthesise_speech(1, 0, 4, 16000), 16000))
    assert (match.accepted, "wideband" in match.reason) == (None, True)


def test_unreadable_call_gets_result_row_and_exit_status_1(
    store_directory, run_command, expect_error
):
    command = ["bwe", "verify", "speakers.db", "alice", "stdout.txt", "mono.wav", "--json"]
    rows = json.loads(run_command(*command, status=1, cwd=store_directory).stdout)
    assert [row["accepted"] for row in rows] == [None, True]
    assert "stdout.txt" in rows[0]["reason"]
    assert "has no speaker 'eve'" in expect_error(
        "bwe", "verify", "speakers.db", "eve", "mono.wav", cwd=store_directory
    )
    assert "needs 64 calls" in expect_error(
        "bwe", "calibrate", "speakers.db", "calls", "--false-accept-rate", 0.1, cwd=store_directory
    )


def test_calibrates_single_speaker_store_and_reports_skipped_calls(store_directory, store):
    store.enrol_speaker("alice", store_directory / "enrol/alice")
    paths = [store_directory / name for name in ("calls", "calls/0.wav", "stdout.txt")]
    with pytest.warns(BweWarning, match=r"(?s)skips 2 call.*0\.wav: is a copy.*stdout\.txt"):
        store.calibrate_threshold(paths)
    assert store.verify_speaker("alice", store_directory / "mono.wav").accepted
    assert store.verify_speaker("alice", store_directory / "calls/9.wav").accepted is False


def test_enrolment_reports_rejected_files_and_continues(tmp_path, call_factory, run_command):
    layout = {
        "solo/a": [1], "solo/b": [1], "common/a": [2, 30], "common/b": [31, 2], "with_solo/a": [3],
        "with_solo/b": [30, 3], "mixed/a": [4], "mixed/b": [5], "same_agent/a": [6, 30],
        "same_agent/b": [6, 30], "two/a": [7, 30], "partial/a": [8], "partial/b": [30, 31],
    }  # fmt: skip
    for take, (name, speakers) in enumerate(layout.items()):
        call_factory.write_call(tmp_path / f"enrol/{name}.wav", speakers, take)
    command = ["bwe", "enrol", "--system", call_factory.teacher, "s.db", "enrol"]
    lines = run_command(*command, status=1, cwd=tmp_path).stderr.decode().splitlines()[1:]
    names = {line.split(":")[0].strip().removeprefix("enrol/")[:-4] for line in lines}
    assert names == {"mixed/a", "mixed/b", "same_agent/a", "same_agent/b", "two/a", "partial/b"}
    store = bwe.SpeakerStore(tmp_path / "s.db")
    assert count_enrolments(store) == {"solo": 2, "common": 2, "with_solo": 2, "partial": 1}
    for name, speaker in (("common", 2), ("with_solo", 3)):
        call = call_factory.synthesise_speech(speaker, 99), 8000
        assert store.identify_speakers(call)[0].speaker == name
    assert store.enrol_speaker("solo", tmp_path / "enrol/solo") == 0
    with pytest.raises(bwe.EnrolmentError, match="does not match the speaker's enrolment") as error:
        store.enrol_speaker("solo", tmp_path / "enrol/mixed/b.wav")
    assert pickle.loads(pickle.dumps(error.value)).problems == error.value.problems
    assert store.enrol_speaker("mixed", tmp_path / "enrol/mixed", check=False) == 2


def test_store_file_is_private_and_removal_erases_embeddings(
    tmp_path, call_factory, teacher, run_command
):
    (path := tmp_path / "s.db").touch(0o666)
    store = bwe.SpeakerStore(path, teacher)
    clips = {f"name{n}": (call_factory.synthesise_speech(n, 0), 8000) for n in range(30)}
    for name, clip in clips.items():
        store.enrol_speaker(name, clip)
    assert len(store.identify_speakers(clips["name7"], top=0)) == 30
    embedding = teacher.diarise(clips["name7"])[0].embedding.tobytes()
    assert embedding in path.read_bytes()
    with pytest.raises(bwe.BweError, match="has no speaker 'nobody'"):
        store.remove_speakers("name8", "nobody")
    run_command("bwe", "speakers", "remove", path, "name7")
    assert embedding not in path.read_bytes()
    assert b"name7" not in path.read_bytes()
    assert len(store.identify_speakers(clips["name7"], top=0)) == 29
    assert len(json.loads(run_command("bwe", "speakers", "list", path, "--json").stdout)) == 29
    assert [(p.name, p.stat().st_mode & 0o777) for p in tmp_path.iterdir()] == [("s.db", 0o600)]


def test_rejects_other_files_and_newer_formats_without_modifying_them(
    tmp_path, store_directory, teacher, expect_error
):
    newer_path = shutil.copy(store_directory / "speakers.db", tmp_path / "newer.db")
    for path, statement in (
        (newer_path, "PRAGMA user_version = 2"),
        (tmp_path / "other.db", "CREATE TABLE t (x)"),
    ):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    for path, message in (
        (newer_path, "has format version 2"),
        (tmp_path / "other.db", "is not a speaker store"),
        (store_directory / "mono.wav", "cannot be used as a speaker store"),
    ):
        before = path.read_bytes()
        with pytest.raises(bwe.BweError, match=message):
            bwe.SpeakerStore(path, teacher)
        assert path.read_bytes() == before
    command = ["bwe", "identify", "--system", teacher.location, tmp_path / "typo.db", "mono.wav"]
    assert "no such speaker store" in expect_error(*command, cwd=store_directory)
    assert not (tmp_path / "typo.db").exists()


def test_enrolment_is_atomic_with_concurrent_and_killed_writers(tmp_path, call_factory):
    """Each writer adds speakers of three enrolments, until it is killed."""
    script = """if True:
        import itertools, pathlib, sys, time
        import numpy as np
        from bwe.store.database import Enrolment, create_database, open_transaction
        create_database(path := pathlib.Path(sys.argv[1]), "space", "model", "system")
        for index in itertools.count():
            with open_transaction(path, write=True) as transaction:
                for checksum in "abc":
                    row = f"{sys.argv[2]}-{index}", None, checksum, 1, np.zeros((1, 2)), 1, True
                    transaction.add_enrolment(Enrolment(*row), {"model": np.ones(50000)})
            print(row[0], flush=True)
            time.sleep(0.01)
    """
    command = [sys.executable, "-c", script, tmp_path / "s.db"]
    writers = [
        subprocess.Popen([*command, name], stdout=subprocess.PIPE, text=True) for name in "xyz"
    ]
    committed = [writer.stdout.readline().strip() for writer in writers for _ in range(3)]
    for writer in writers:
        time.sleep(0.007)
        writer.kill()
        committed += writer.communicate()[0].split()
    counts = count_enrolments(bwe.SpeakerStore(tmp_path / "s.db"))
    assert set(committed) <= counts.keys()
    assert set(counts.values()) == {3}
    with closing(sqlite3.connect(tmp_path / "s.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT speaker_count FROM store").fetchone() == (len(counts),)


def test_student_reembeds_narrowband_enrolments_or_falls_back_to_teacher(
    tmp_path, store_directory, call_factory, teacher
):
    student, call = bwe.load_model(call_factory.student), store_directory / "mono.wav"
    audio = shutil.copytree(store_directory / "enrol/alice", tmp_path / "audio")
    wideband = call_factory.synthesise_speech(2, 0, 4, 16000), 16000
    scores = {}
    for name, model in (("teacher", teacher), ("student", student)):
        store = bwe.SpeakerStore(tmp_path / f"{name}.db", model)
        store.enrol_speaker("alice", audio)
        store.enrol_speaker("bob", wideband)
        scores[name] = store.verify_speaker("alice", call).score
    assert abs(scores["teacher"] - scores["student"]) > 1e-3
    reembedded, stale = (
        bwe.SpeakerStore(shutil.copy(tmp_path / "teacher.db", tmp_path / name), student)
        for name in "ab"
    )
    assert reembedded.verify_speaker("alice", call).score == scores["student"]

    call_factory.write_call(audio / "50.wav", [9])
    with pytest.warns(BweWarning, match="'alice', whose audio is missing or has changed"):
        assert stale.verify_speaker("alice", call).score == scores["teacher"]
    shutil.rmtree(audio)
    reopened = bwe.SpeakerStore(reembedded.path, student)
    assert reopened.verify_speaker("alice", call).score == scores["student"]
    # Enrolling the same files adds none, but records their new paths.
    assert stale.enrol_speaker("alice", store_directory / "enrol/alice") == 0
    assert stale.verify_speaker("alice", call).score == scores["student"]


def test_rejects_scoring_across_embedding_spaces(
    tmp_path, store_directory, call_factory, run_command, expect_error
):
    other_model_args = ["--system", call_factory.other_model]
    assert "not in the embedding space" in expect_error(
        "bwe", "verify", *other_model_args, "speakers.db", "alice", "mono.wav", cwd=store_directory
    )
    store = bwe.SpeakerStore(
        shutil.copy(store_directory / "speakers.db", tmp_path), bwe.load_model(call_factory.student)
    )
    assert store.verify_speaker("alice", store_directory / "mono.wav").accepted is None

    for name in ("teacher", "student", "other_model"):
        model = getattr(call_factory, name)
        run_command(
            "bwe", "embed", "--system", model, store_directory / "enrol/bob", tmp_path / name
        )
    (tmp_path / "trials").write_text("50.wav 51.wav\n")
    score_command = ["bwe", "score", "--enrol", "teacher", "trials"]
    assert "different spaces" in expect_error(*score_command, "other_model", "scores", cwd=tmp_path)
    assert "different spaces" in expect_error(
        *score_command, "teacher", "scores", "--cohort", "other_model", cwd=tmp_path
    )
    assert "narrowband embeddings from two models" in expect_error(
        *score_command, "student", "scores", cwd=tmp_path
    )
    centre_args = "--centre", "student", "--enrol-centre", "teacher"
    run_command(*score_command, "student", "scores", *centre_args, cwd=tmp_path)
    (tmp_path / "other_model/space.json").unlink()
    run_command(*score_command, "other_model", "scores", cwd=tmp_path)


def test_api_results_match_across_threads_and_processes(store_directory):
    store = bwe.SpeakerStore(store_directory / "speakers.db")
    calls = sorted(store_directory.glob("calls/?.wav"))
    expected = [store.identify_speakers(call) for call in calls]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        limits = [library["num_threads"] for library in threadpool_info()]
        assert list(pool.map(store.identify_speakers, calls)) == expected
        assert [library["num_threads"] for library in threadpool_info()] == limits
    with ProcessPoolExecutor(1) as pool:
        assert list(pool.map(store.identify_speakers, calls[:2])) == expected[:2]
        compute_similarity = partial(store.model.compute_similarity, calls[0], calls[1])
        assert pool.submit(compute_similarity).result() == pytest.approx(compute_similarity())


def test_api_imports_lazily_without_output_or_pytorch(
    store_directory, run_command, tmp_path, monkeypatch
):
    script = """if True:
        import sys, bwe
        assert "numpy" not in sys.modules
        assert bwe.SpeakerStore("speakers.db").verify_speaker("alice", "mono.wav").accepted
        assert "torch" not in sys.modules
    """
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    environment = {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = run_command(sys.executable, "-c", script, cwd=store_directory, env=environment)
    assert (result.stdout, result.stderr, list(tmp_path.iterdir())) == (b"", b"", [])


def test_documented_python_example_runs(
    tmp_path, store_directory, repo_root, run_command, call_factory
):
    code = (repo_root / "docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    files = {"a.wav": "enrol/alice/50.wav", "b.wav": "enrol/alice/51.wav", "call.wav": "mono.wav"}
    for name, target in (files | {"calls": "calls", "model.onnx": call_factory.teacher}).items():
        (tmp_path / name).symlink_to(store_directory / target)
    lines = run_command(sys.executable, "-c", code, cwd=tmp_path).stdout.decode().splitlines()
    assert (len(lines), lines[3]) == (5, "True")
