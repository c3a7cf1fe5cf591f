"""Start of stage 7: diarise each call in each view, and embed its parties."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from bwe.audio.audio_channels import mix_audio_channels
from bwe.commands.diarise import RTTM_FILE, format_rttm
from bwe.data import DataDir
from bwe.diarisation import parties
from bwe.embed.pipeline import SpeechSelection, extract_embeddings
from bwe.errors import add_error_context
from bwe.features import speech
from bwe.models.speaker_model import load_model
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import ConditionSide, get_wideband_system, list_systems
from bwe.recipe.plan.systems import get_data_name
from bwe.recipe.plan.trial_sets import list_diarised_splits, list_trial_sets
from bwe.util.files import read_numbered_lines, write_lines
from bwe.util.progress import Progress, track_progress

type DiarisePayload = tuple[ConditionSide, str]
"""The test side of a condition, and a split name."""


class Diarise(ShardedStep[DiarisePayload]):
    """Party N of an utterance has the key `<utterance>-N`."""

    table_name = "xvector.scp"

    def list_tasks(self) -> list[Task[DiarisePayload]]:
        extractor_version = self.study.get_extractor_class(get_wideband_system(self.study)).version
        versions = [
            parties.VERSION,
            extractor_version,
            get_pipe_versions(),
            speech.get_detector_identity(),
        ]
        tasks = {}
        for split in list_diarised_splits(self.study):
            for side in (condition.both_sides[1] for condition in self.conditions):
                directory = side.get_parties_directory(split)
                data_dir_name = get_data_name(split, side.view)
                dependencies = [
                    f"train/{side.embedder.name}",
                    f"data/{data_dir_name}",
                    f"trials/{split}",
                ]
                if side.embedder in list_systems(self.study):  # A student has no back-end task.
                    dependencies.append(f"backend/{side.embedder.name}")
                tasks[directory] = Task(
                    directory, directory, (side, split), versions, tuple(dependencies)
                )
        return list(tasks.values())

    def iterate_units(self, tasks: list[Task[DiarisePayload]]) -> Iterable[tuple[str, list[Any]]]:
        diarised_sets = [
            trial_set for trial_set in list_trial_sets(self.study) if trial_set.is_diarised
        ]
        for index, task in enumerate(tasks):
            side, split = task.payload
            data = DataDir.read(self.work_dir / "data" / split)
            utts = {u for t in diarised_sets if t.split == split for u in t.trials.test}
            for utt in sorted(utts):
                pipe = build_utterance_pipe(data, utt).append_steps(*side.view.steps)
                yield pipe.source, [str(pipe), index, utt]

    def process_units(
        self,
        tasks: list[Task[DiarisePayload]],
        units: list[Any],
        job_index: int,
        progress: Progress,
    ) -> None:
        load_cached_model, rttm_lines = cache(load_model), [list[str]() for _ in tasks]

        def generate_rows() -> Iterator[tuple[int, str, np.ndarray]]:
            for entry, index, utt in track_progress(units, progress):
                side, _ = tasks[index].payload
                model = load_cached_model(self.work_dir / side.embedder.directory)
                with add_error_context(utt):
                    audio_channels = Pipe.parse(entry).load_audio_channels()
                    call_parties = model.diariser.find_call_parties(audio_channels)
                    if not (embeddings := [party.embedding for party in call_parties]):
                        self.add_note(
                            f"no party was detected in {utt}, so the whole clip is embedded"
                        )
                        mix = mix_audio_channels(audio_channels)
                        selection = SpeechSelection.DETECT_OR_ALL
                        embeddings = list(extract_embeddings(model.extractor, [mix], selection))
                rttm_lines[index] += format_rttm(utt, call_parties)
                for party_number, embedding in enumerate(embeddings, 1):
                    yield index, f"{utt}-{party_number}", embedding

        self.write_arks(tasks, "xvector", job_index, generate_rows())
        for task, lines in zip(tasks, rttm_lines, strict=True):
            write_lines(self.get_temp_directory(task) / f".{RTTM_FILE}.{job_index}", lines)

    def merge_outputs(self, task: Task[DiarisePayload], job_count: int) -> None:
        super().merge_outputs(task, job_count)
        shard_paths = (
            self.get_temp_directory(task) / f".{RTTM_FILE}.{job_index}"
            for job_index in range(1, job_count + 1)
        )
        lines = [line for path in shard_paths for _, line in read_numbered_lines(path)]
        write_lines(
            self.get_temp_directory(task) / RTTM_FILE,
            sorted(lines, key=lambda rttm_line: rttm_line.split()[1]),
        )
