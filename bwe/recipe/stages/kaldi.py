"""Stages 3, 5, 6 and 7 with --engine kaldi: the same tasks and files, from Kaldi's binaries."""

from functools import cached_property
from pathlib import Path

import numpy as np

from bwe.audio import encode_audio
from bwe.data import DataDir, read_table, write_table
from bwe.data.ark import read_ark, read_array, read_embedding_dim
from bwe.data.objects import write_array
from bwe.data.trials import read_scores
from bwe.embed.formats.kaldi_model import NETWORK_FILE
from bwe.embed.frame_extractor import require_speech
from bwe.errors import add_error_context
from bwe.extend import Extender
from bwe.kaldi import Kaldi, commands
from bwe.kaldi.binaries import require_all_keys
from bwe.pipe.entry import Pipe, run_pipes
from bwe.pipe.views import View
from bwe.recipe.engine.step import ShardedStep, Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import KALDI_BACKEND, Condition, list_trainable_systems
from bwe.recipe.plan.systems import get_data_name, get_embeddings_directory
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.recipe.stages.extract import EmbeddingSet, Extract
from bwe.recipe.stages.features import Features, FeatureSet
from bwe.recipe.stages.score import BackendPayload, Score, TrainBackend
from bwe.util.files import read_numbered_lines, read_text, write_lines
from bwe.util.progress import Progress, track_progress


class _KaldiStep[S](Step[S]):
    @cached_property
    def kaldi(self) -> Kaldi:
        assert self.study.kaldi
        return Kaldi(self.study.kaldi, self.work_dir)

    def format_relative_path(self, path: Path) -> str:
        """Return `path` relative to the work dir, whose own path bash or Kaldi might misparse."""
        return str(path.relative_to(self.work_dir))


class _KaldiShardedStep[S](_KaldiStep[S], ShardedStep[S]):
    def index_ark(self, task: Task[S], ark: str) -> tuple[dict[str, str], dict[str, str]]:
        """Return the scp of an ark that Kaldi wrote, and the length of each entry."""
        scp, lengths = {}, {}
        for key, offset, array in read_ark(self.get_temp_directory(task) / ark):
            scp[key] = f"{self.work_dir / task.directory / ark}:{offset}"
            lengths[key] = str(len(array))
        return scp, lengths


class KaldiFeatures(_KaldiShardedStep[FeatureSet], Features):
    def process_units(
        self, tasks: list[Task[FeatureSet]], units: list[list], job_index: int, progress: Progress
    ) -> None:
        for index, task in track_progress(list(enumerate(tasks)), progress):
            wav = {utt: entry for entry, task_index, utt in units if task_index == index}
            warning = self._compute_features(task, wav, job_index)
            (feats, lengths), (vad, _) = (
                self.index_ark(task, f"{ark_name}.{job_index}.ark") for ark_name in ("feats", "vad")
            )
            with add_error_context(self.work_dir / task.directory / "wav.scp"):
                require_all_keys(wav, feats, "features", warning)
                require_all_keys(wav, vad, "VAD", warning)
            for name, table in (
                ("feats.scp", feats),
                ("vad.scp", vad),
                ("utt2num_frames", lengths),
            ):
                self.write_shard(task, name, job_index, table)

    def _compute_features(self, task: Task[FeatureSet], wav: dict[str, str], job_index: int) -> str:
        """Compute the features and VAD of the entries in `wav`, and return Kaldi's warning.

        Kaldi runs the pipes of dev and eval itself. Training data and the output of learned
        extenders go to its stdin as samples, since one process per clip would take hours.
        """
        temp_directory = self.format_relative_path(self.get_temp_directory(task))
        pipes = {u: Pipe.parse(e) for u, e in wav.items()}
        feats = f"{temp_directory}/feats.{job_index}.ark"
        vad = f"{temp_directory}/vad.{job_index}.ark"
        scp = f"{temp_directory}/.wav.{job_index}"
        write_table(self.work_dir / scp, wav)
        for ark in (feats, vad):
            (self.work_dir / ark).write_bytes(b"")
        if not wav:
            return ""
        steps, (front_end, is_training) = next(iter(pipes.values())).steps, task.payload
        uses_stdin = is_training or any(
            isinstance(step, Extender) and step.list_model_paths() for step in steps
        )
        clips = run_pipes(pipes.items()) if uses_stdin else ()
        mfcc_command = commands.build_mfcc_command(
            front_end.features, "ark:-" if uses_stdin else f"scp:{scp}", "ark:-"
        )
        compress_options = "--compress=true --compression-method=3" if is_training else ""
        return self.kaldi.run_script(
            f"{mfcc_command} | copy-feats {compress_options} ark:- ark:{feats}\n"
            + commands.build_vad_command(front_end.vad, f"ark:{feats}", f"ark:{vad}"),
            (f"{utt} ".encode() + encode_audio(audio) for utt, audio in clips),
        )


class KaldiExtract(_KaldiShardedStep[EmbeddingSet], Extract):
    def process_units(
        self, tasks: list[Task[EmbeddingSet]], units: list[list], job_index: int, progress: Progress
    ) -> None:
        for index, task in track_progress(list(enumerate(tasks)), progress):
            task_units, scp = [unit[1:] for unit in units if unit[0] == index], dict[str, str]()
            if task_units:
                warning = self._compute_xvectors(task, task_units, job_index)
                scp, _ = self.index_ark(task, f"xvector.{job_index}.ark")
                with add_error_context(self.work_dir / task.directory):
                    require_all_keys([utt for utt, *_ in task_units], scp, "vector", warning)
            self.write_shard(task, "xvector.scp", job_index, scp)

    def _compute_xvectors(
        self, task: Task[EmbeddingSet], units: list[list[str]], job_index: int
    ) -> str:
        system = task.payload.system
        temp_directory = self.format_relative_path(self.get_temp_directory(task))
        for _, source, _, vad in units:
            with add_error_context(source):
                require_speech(read_array(vad) > 0)
        self.write_shard(task, "feats", job_index, {utt: feats for utt, _, feats, _ in units})
        self.write_shard(task, "vad", job_index, {utt: vad for utt, _, _, vad in units})
        model_directory = self.work_dir / system.directory
        min_chunk_size, max_chunk_size = (
            int(read_text(model_directory / f"{bound}_chunk_size")) for bound in ("min", "max")
        )
        normaliser = self.study.get_front_end(system).normaliser
        return self.kaldi.run_script(
            commands.build_speech_frames_command(
                normaliser,
                f"scp:{temp_directory}/.feats.{job_index}",
                f"scp:{temp_directory}/.vad.{job_index}",
            )
            + " | "
            + commands.build_xvector_command(
                self.format_relative_path(model_directory / NETWORK_FILE),
                min_chunk_size,
                max_chunk_size,
                f"ark:{temp_directory}/xvector.{job_index}.ark",
                cache_capacity=512,
            )
        )


class KaldiTrainBackend(_KaldiStep[BackendPayload], TrainBackend):
    """Trains a back end with Kaldi, in addition to the native one."""

    def list_tasks(self) -> list[Task[BackendPayload]]:
        return super().list_tasks() + [
            Task(
                f"backend/{s.name}/{KALDI_BACKEND}",
                f"{s.directory}/{KALDI_BACKEND}",
                (s, KALDI_BACKEND),
                self.conf.backend.lda_dim,
                (get_embeddings_directory(s, s.train_data),),
            )
            for s in list_trainable_systems(self.study)
        ]

    def run_task(
        self, task: Task[BackendPayload], output_directory: Path, progress: Progress
    ) -> None:
        system, backend_subdirectory = task.payload
        if not backend_subdirectory:
            return super().run_task(task, output_directory, progress)
        scp = self.work_dir / task.dependencies[0] / "xvector.scp"
        data_dir = output_directory / ".data"
        embedding_locations = read_table(scp)
        utt2spk = read_table(self.work_dir / "data" / system.train_data / "utt2spk")
        data = DataDir({"utt2spk": {utt: utt2spk[utt] for utt in embedding_locations}})
        data.write(data_dir)
        # Kaldi applies no covariance shrinkage, so it needs more speakers than dimensions.
        lda_dim = min(
            task.settings, len(read_array(min(embedding_locations.values()))), len(data.spk2utt) - 1
        )
        self.kaldi.run_script(
            commands.build_backend_training_command(
                f"scp:{self.format_relative_path(scp)}",
                self.format_relative_path(data_dir),
                lda_dim,
                self.format_relative_path(output_directory),
            )
        )
        return None


class KaldiScore(_KaldiStep[Condition], Score):
    def compute_scores(
        self, condition: Condition, trial_set: TrialSet, output_directory: Path
    ) -> np.ndarray:
        # Kaldi has no best-party scoring.
        if trial_set.is_diarised and self.should_diarise(condition):
            return super().compute_scores(condition, trial_set, output_directory)

        def get_scp_path(split: str, view: View) -> str:
            data_name = get_data_name(split, view)
            return f"{get_embeddings_directory(condition.system, data_name)}/xvector.scp"

        def get_rspecifier(split: str, view: View) -> str:
            return f"scp:{get_scp_path(split, view)}"

        trials, temp_directory = trial_set.trials, self.format_relative_path(output_directory)
        pairs = [f"{enrol} {test}" for enrol, test in zip(trials.enrol, trials.test, strict=True)]
        write_lines(output_directory / ".pairs", pairs)
        write_table(
            output_directory / ".models",
            {m: " ".join(utts) for m, utts in trial_set.index.models.items()},
        )
        backend_directory = condition.backend_directory
        dim = read_embedding_dim(self.work_dir / get_scp_path(trial_set.split, condition.test))
        # Plain cosine scoring has no back end, so it subtracts a zero mean.
        if not (self.work_dir / backend_directory / "plda").exists():
            backend_directory = f"{temp_directory}/.zero"
            write_array(self.work_dir / backend_directory / "mean.vec", np.zeros(dim))
        mean_paths = f"{temp_directory}/.enrol.vec", f"{temp_directory}/.test.vec"
        script = [
            f"ivector-mean {get_rspecifier('dev', view)} {mean_path}"
            for view, mean_path in zip(condition.views, mean_paths, strict=True)
            if view.is_recentred
        ]
        script += [
            f"ivector-mean ark:{temp_directory}/.models "
            f"{get_rspecifier(trial_set.split, condition.enrol)} "
            f"ark:{temp_directory}/.enrol ark,t:{temp_directory}/.counts",
            commands.build_scoring_command(
                backend_directory,
                (
                    f"ark:{temp_directory}/.enrol",
                    get_rspecifier(trial_set.split, condition.test),
                ),
                f"{temp_directory}/.pairs",
                f"{temp_directory}/.scores",
                num_utts_rspecifier=f"ark:{temp_directory}/.counts",
                scorer=condition.scorer,
                mean_paths=mean_paths if condition.test.is_recentred else None,
            ),
        ]
        warning = self.kaldi.run_script("\n".join(script))
        scored_pairs = {
            line.rpartition(" ")[0] for _, line in read_numbered_lines(output_directory / ".scores")
        }
        with add_error_context(trial_set.path):
            require_all_keys(pairs, scored_pairs, "score", warning)
        scores = read_scores(output_directory / ".scores", trials)
        return scores / dim if condition.scorer == "cosine" else scores  # Kaldi's norm is √dim.
