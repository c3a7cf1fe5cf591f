"""Time `verify` against embedding extraction alone, and `identify` with many enrolled speakers.

Usage: python benchmarks/store.py MODEL ENROLMENTS MONO_CALLS
"""

import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from timing import measure_script

import bwe
from bwe.audio import list_audio_paths
from bwe.metrics.detection import REPLICATE_COUNT, compute_interval
from bwe.store.database import Enrolment, open_transaction
from bwe.util.sampling import subsample_evenly

SPEAKER_COUNT, CALL_COUNT = 100_000, 20


def measure_seconds(function: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    function()
    return clock() - start


def add_random_speakers(store: bwe.SpeakerStore, mean_embedding: np.ndarray) -> None:
    rng, identity = np.random.default_rng(0), store.model.extractor.identity
    with open_transaction(store.path, write=True) as transaction:
        for index in range(SPEAKER_COUNT - len(transaction.list_speakers())):
            row = Enrolment(f"random{index}", None, "", 1, np.zeros((1, 2)), 10, True)
            embedding = rng.normal(mean_embedding, mean_embedding.std())
            transaction.add_enrolment(row, {identity: embedding})


def main(
    system: str, enrolment_directory: Path, calls_directory: Path, temp_directory: Path
) -> None:
    model, all_calls = bwe.load_model(system), list_audio_paths(calls_directory)
    store = bwe.SpeakerStore(temp_directory / "small.db", model)
    calls = subsample_evenly(all_calls, CALL_COUNT)
    speaker_directory = min(enrolment_directory.iterdir())
    store.enrol_speaker(speaker_directory.name, speaker_directory)
    store.calibrate_threshold(calls)
    large_store = bwe.SpeakerStore(shutil.copy(store.path, temp_directory / "large.db"), model)
    add_random_speakers(large_store, model.extract_embedding(calls[0]))
    large_store.identify_speakers(calls[0])

    verify = partial(store.verify_speaker, speaker_directory.name)
    cpu_seconds, wall_seconds = (
        np.array([[measure_seconds(partial(f, call), clock) for f in functions] for call in calls])
        for functions, clock in (
            ((model.extract_embedding, verify), time.process_time),
            ((store.identify_speakers, large_store.identify_speakers), time.perf_counter),
        )
    )
    resamples = np.random.default_rng(0).integers(len(calls), size=(REPLICATE_COUNT, len(calls)))
    embed_s, verify_s = cpu_seconds.mean(axis=0)
    resampled_embed_s, resampled_verify_s = cpu_seconds[resamples].mean(axis=1).T
    low, high = compute_interval(resampled_verify_s / resampled_embed_s)
    print(f"Python, CPU s per call: embedding {embed_s:.3f}, verify {verify_s:.3f}", end="; ")
    print(f"ratio {verify_s / embed_s:.2f} ({low:.2f}, {high:.2f})")
    added_ms = 1000 * (wall_seconds[:, 1] - wall_seconds[:, 0])
    low, high = compute_interval(np.median(added_ms[resamples], axis=1))
    print(f"identify against {SPEAKER_COUNT} speakers adds {np.median(added_ms):.0f} ms", end=" ")
    print(f"({low:.0f}, {high:.0f})")

    call, name, model_path = map(
        shlex.quote, (str(calls[0]), speaker_directory.name, str(model.location))
    )
    for command in (
        f"bwe embed --system {model_path} {call} embeddings",
        f"bwe verify small.db {name} {call}",
        f"bwe verify large.db {name} {call}",
        f"bwe identify large.db {call}",
        "bwe speakers remove large.db random0",
    ):
        print(f"{' '.join(command.split()[:3])}: {measure_script(command, temp_directory)}")
    print(f"large.db has {large_store.path.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]).absolute(), Path(temp_directory))
