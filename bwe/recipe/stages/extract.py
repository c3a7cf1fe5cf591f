"""Stage 5: embeddings for each view of dev and eval, and for the back ends' training subset."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwe.data import DataDir, read_table, write_table
from bwe.data.ark import read_array
from bwe.embed.batching import embed_in_batches
from bwe.embed.extractor import Extractor, PreparedClip, has_gpu
from bwe.embed.formats.trained import IVectorExtractor
from bwe.embed.frame_extractor import FrameExtractor
from bwe.embed.pipeline import EmbeddingInput, SpeechSelection, embed_clips
from bwe.embed.settings import CONTEXT_FRAMES
from bwe.features import speech
from bwe.jobs import get_cpu_count
from bwe.models.load import load_extractor
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import get_wideband_system, list_systems
from bwe.recipe.plan.systems import System, get_embeddings_directory
from bwe.util.progress import Progress, track_progress

SPEECH_TABLE = "utt2speech"
"""The duration of detected speech in each clip, in seconds."""


class EmbeddingSet(NamedTuple):
    """The embeddings of one data dir by one system."""

    system: System
    data_dir_name: str
    is_training: bool

    @property
    def directory(self) -> str:
        return get_embeddings_directory(self.system, self.data_dir_name)


def _load_extractors(work_dir: Path, tasks: list[Task[EmbeddingSet]]) -> list[Extractor]:
    """Return the extractor of each task, loading each system once."""
    load_cached_extractor = cache(load_extractor)
    return [load_cached_extractor(work_dir / task.payload.system.directory) for task in tasks]


def _get_unit_source(unit: list[Any]) -> str:
    return Pipe.parse(unit[0]).source


class _Extract(ShardedStep[EmbeddingSet]):
    table_name = "xvector.scp"

    @property
    def prefers_gpu(self) -> bool:
        extractor_class = self.study.get_extractor_class(get_wideband_system(self.study))
        is_network = extractor_class is not IVectorExtractor
        return is_network and self.study.engine == "native" and has_gpu()

    def get_job_count(self, tasks: list[Task[EmbeddingSet]], nj: int) -> int:
        return 1 if self.on_gpu else nj

    def get_thread_count(self) -> int:
        """On a GPU there is one job, whose threads preprocess the clips."""
        return min(get_cpu_count(), 8) if self.on_gpu else 1

    def iterate_embedding_sets(self) -> Iterator[EmbeddingSet]:
        for system in list_systems(self.study):
            for name in self.list_training_data(system):
                yield EmbeddingSet(system, name, is_training=True)
            for name in self.list_test_data(system):
                yield EmbeddingSet(system, name, is_training=False)


class Extract(_Extract):
    """Extracts embeddings from stored features."""

    def list_tasks(self) -> list[Task[EmbeddingSet]]:
        max_utterances = self.conf.backend.max_utterances
        return [
            Task(
                embedding_set.directory,
                embedding_set.directory,
                embedding_set,
                max_utterances
                if embedding_set.is_training
                else [self.study.get_extractor_class(embedding_set.system).version],
                (f"train/{embedding_set.system.name}", f"features/{embedding_set.data_dir_name}"),
                self.study.engine,
            )
            for embedding_set in self.iterate_embedding_sets()
        ]

    def _select_backend_utts(self, system: System, data: DataDir) -> list[str]:
        """Return the longest clips of the unperturbed speakers, whether clean or corrupted."""
        original_speakers = set(read_table(self.work_dir / "data/train/utt2spk").values())
        candidate_utts = (
            data.utt2spk if system.uses_augmentation else set(data.tables["utt2clean"].values())
        )
        frame_counts = data.subset(
            [u for u in candidate_utts if data.utt2spk[u] in original_speakers]
        ).count_voiced_frames()
        utts = sorted(frame_counts, key=lambda utt: (-frame_counts[utt], utt))
        return [
            u for u in utts[: self.conf.backend.max_utterances] if frame_counts[u] >= CONTEXT_FRAMES
        ]

    def iterate_units(self, tasks: list[Task[EmbeddingSet]]) -> Iterable[tuple[str, list[Any]]]:
        for index, task in enumerate(tasks):
            embedding_set = task.payload
            data = DataDir.read(self.work_dir / "data" / embedding_set.data_dir_name)
            for utt in (
                self._select_backend_utts(embedding_set.system, data)
                if embedding_set.is_training
                else data.utt2spk
            ):
                ark_locations = [data.tables[table][utt] for table in ("feats.scp", "vad.scp")]
                source = Pipe.parse(data.wav[data.get_recording_id(utt)]).source
                yield f"{index:06} {utt}", [index, utt, source, *ark_locations]

    def process_units(
        self, tasks: list[Task[EmbeddingSet]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        extractors = _load_extractors(self.work_dir, tasks)

        def prepare_unit(unit: list[Any]) -> PreparedClip:
            index, _, _, feats, vad = unit
            extractor = extractors[index]
            assert isinstance(extractor, FrameExtractor)
            return extractor.prepare_features(read_array(feats), read_array(vad) > 0)

        clips = ((unit, unit) for unit in track_progress(units, progress))
        results = embed_in_batches(prepare_unit, clips, get_name=lambda unit: unit[2])
        rows = ((index, utt, result.embedding) for (index, utt, *_), result in results)
        self.write_arks(tasks, "xvector", job_index, rows)


class ExtractFromAudio(_Extract):
    """Runs each view's pipe and the extractor together, and decodes each file once."""

    def list_tasks(self) -> list[Task[EmbeddingSet]]:
        versions = get_pipe_versions(), speech.get_detector_identity()
        return [
            Task(
                embedding_set.directory,
                embedding_set.directory,
                embedding_set,
                [
                    self.study.get_extractor_class(get_wideband_system(self.study)).version,
                    *versions,
                ],
                (f"train/{embedding_set.system.name}", f"data/{embedding_set.data_dir_name}"),
            )
            for embedding_set in self.iterate_embedding_sets()
        ]

    def iterate_units(self, tasks: list[Task[EmbeddingSet]]) -> Iterable[tuple[str, list[Any]]]:
        return self.iterate_pipe_units(f"data/{task.payload.data_dir_name}" for task in tasks)

    def process_units(
        self, tasks: list[Task[EmbeddingSet]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        extractors, duration_rows = _load_extractors(self.work_dir, tasks), []

        def generate_rows() -> Iterator[tuple[int, str, np.ndarray]]:
            unit_clips = zip(units, self.load_clips(units, progress), strict=True)
            for (_, index, utt), embedding in embed_clips(
                (
                    EmbeddingInput(unit, extractors[index], audio)
                    for unit, (index, _, audio) in unit_clips
                ),
                SpeechSelection.DETECT_OR_ALL,
                _get_unit_source,
                is_optional=lambda unit: tasks[unit[1]].payload.is_training,
            ):
                duration_rows.append((index, utt, f"{embedding.speech_seconds:.3f}"))
                yield index, utt, embedding.embedding

        self.write_arks(tasks, "xvector", job_index, generate_rows())
        embedded_keys = {(index, utt) for index, utt, _ in duration_rows}
        for _, utt in {(index, utt) for _, index, utt in units} - embedded_keys:
            self.add_note(f"{utt} has no speech, so it is excluded from back-end training")
        self.write_shards(tasks, SPEECH_TABLE, job_index, duration_rows)

    def merge_outputs(self, task: Task[EmbeddingSet], job_count: int) -> None:
        super().merge_outputs(task, job_count)
        utt2speech = self.read_shards(task, SPEECH_TABLE, job_count)
        write_table(self.get_temp_directory(task) / SPEECH_TABLE, utt2speech)
        if no_speech_utts := [utt for utt, text in utt2speech.items() if not float(text)]:
            self.add_note(
                f"no speech was detected in {len(no_speech_utts)} clip(s) "
                f"of {task.payload.data_dir_name}, "
                f"such as {min(no_speech_utts)}, so all of their audio was embedded; "
                f"see {task.directory}/{SPEECH_TABLE}"
            )
