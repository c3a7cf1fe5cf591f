"""Building a system for telephone audio from an extractor and unlabelled wideband speech."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.adapt.evaluation import HeldOutEvaluator, HeldOutMetrics, embed_all_frames
from bwe.adapt.settings import AdaptSettings
from bwe.adapt.speech import (
    TrainingSpeech,
    iterate_readable_clips,
    load_speech,
    select_excerpts,
    split_held_out,
)
from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio
from bwe.augment.sampling import sample_channel
from bwe.backend.compensation import SCORING_FILE, ChannelCompensation, EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.embed.extractor import Extractor, NoSpeechError
from bwe.embed.formats.onnx_model import GraphExtractor
from bwe.embed.frame_extractor import FrameExtractor
from bwe.embed.kinds import read_extractor
from bwe.embed.pipeline import EmbeddingInput, embed_clips
from bwe.errors import BweError
from bwe.models.load import load_extractor, load_plda_backend, load_scorer
from bwe.models.locate import STUDENT_FILE
from bwe.models.space import ADAPT_RECORD_FILE
from bwe.pipe.entry import run_pipes
from bwe.pipe.sources import ClipSource, list_sources
from bwe.training.lock import lock_output
from bwe.util.files import compute_digest, write_lines
from bwe.util.options import to_args
from bwe.util.progress import Progress, ignore_progress, track_progress
from bwe.util.sampling import subsample_evenly

_TEMP_DIRECTORY_NAME = ".unfinished"
_MAX_PAIRS, _MIN_PAIRS = 2000, 50
_MAX_CALLS, _MIN_CALLS = 2000, 20
_MAX_CALL_SECONDS = 120
_MIN_TRAINING_FRACTION, _FINALISE_SECONDS = 0.3, 15
_METRIC_TOLERANCE = 0.1  # The few held-out trials cannot resolve a smaller relative EER change.


@dataclass(frozen=True)
class AdaptResult:
    """`metrics` has the held-out metrics by system name. The last system is the one written."""

    metrics: dict[str, HeldOutMetrics]
    chunk_count: int
    """The number of chunks that the student trained on; 0 if there is no student."""


class _Candidate(NamedTuple):
    """An extractor, its held-out embeddings, and the embedding pairs from its training."""

    name: str
    extractor: Extractor
    held_out_embeddings: EmbeddingPairs
    training_pairs: EmbeddingPairs | None = None
    chunk_count: int = 0


@dataclass(frozen=True)
class _AdaptJob:
    """`temp_directory` holds the checkpoint, and the output until it is complete."""

    original: Extractor
    scorer: Scorer
    training_speech: TrainingSpeech
    settings: AdaptSettings
    temp_directory: Path
    deadline: float
    note: Callable[[str], None]
    progress: Progress

    @property
    def result_directory(self) -> Path:
        return self.temp_directory / "result"

    def get_remaining_seconds(self) -> float:
        min_seconds = _MIN_TRAINING_FRACTION * 60 * self.settings.minutes
        return max(self.deadline - time.monotonic(), min_seconds)


def adapt(
    system: Path | str,
    speech: Path | str,
    out: Path | str,
    settings: AdaptSettings | None = None,
    *,
    calls: Path | str | None = None,
    audio_channel: int = 0,
    skip_bad_clips: bool = False,
    note: Callable[[str], None] = print,
    progress: Progress = ignore_progress,
) -> AdaptResult:
    """Adapt `system` on the wideband `speech`, and write the new system to the directory `out`.

    The same call resumes an interrupted run. An unreadable clip of `speech` or `calls` raises
    before training starts, unless `skip_bad_clips` is set.
    """
    out, settings = Path(out), settings or AdaptSettings()
    original = load_extractor(system)
    if (scorer := load_scorer(system, original.dim)).scorer_type != "plda":
        scorer = Scorer.create_cosine(original.dim)
    if original.rate <= NARROWBAND_RATE:
        raise BweError(f"{system}: is a model for {original.rate} Hz audio, and needs no student")
    if calls and scorer.scorer_type == "plda":
        raise BweError("--calls fits cosine scoring, and this system has a PLDA; omit --calls")
    with _reserve_output_directory(out, original) as temp_directory:
        call_sources = []
        if calls:
            call_sources = _select_calls(
                Path(calls), original, audio_channel, skip_bad_clips, note, progress
            )
        end_time = time.monotonic() + 60 * settings.minutes
        if original.assumptions:
            note(original.assumptions)
        training_speech, held_out_speech = split_held_out(
            load_speech(
                Path(speech),
                settings.minutes,
                all_frames=original.all_frames,
                audio_channel=audio_channel,
                skip_bad_clips=skip_bad_clips,
                note=note,
                progress=progress,
            )
        )
        start_time = time.monotonic()
        evaluator = HeldOutEvaluator(original, held_out_speech)
        # Reserve the time that this evaluation took, since it is repeated for the student.
        deadline = end_time - (time.monotonic() - start_time) - _FINALISE_SECONDS
        job = _AdaptJob(
            original, scorer, training_speech, settings, temp_directory, deadline, note, progress
        )
        adapt_result = _build_system(job, system, evaluator, call_sources)
        _write_output(job, adapt_result, out)
    return adapt_result


@contextmanager
def _reserve_output_directory(output_directory: Path, original: Extractor) -> Iterator[Path]:
    """Lock `output_directory`, and yield its temporary directory, which outlives an interruption.

    Raise if it holds output, or a checkpoint of an extractor other than `original`.
    """
    temp_directory, is_new = output_directory / _TEMP_DIRECTORY_NAME, not output_directory.exists()
    identity_path = temp_directory / "original.txt"
    with lock_output(output_directory, temp_directory / "lock"):
        try:
            if any(path != temp_directory for path in output_directory.iterdir()):
                raise BweError(
                    f"{output_directory}: is not empty; delete it, or name a new directory"
                )
            if identity_path.exists() and identity_path.read_text().strip() != original.identity:
                raise BweError(
                    f"{output_directory}: holds an interrupted run of another model; resume that "
                    "run, delete the directory, or name a new one"
                )
            write_lines(identity_path, [original.identity])
            yield temp_directory
        finally:
            if not any(temp_directory.glob("*.checkpoint")):
                shutil.rmtree(temp_directory, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # It is not empty.
                    output_directory.rmdir()


def _build_system(
    job: _AdaptJob, system: Path | str, evaluator: HeldOutEvaluator, call_sources: list[ClipSource]
) -> AdaptResult:
    """Write the extractor and the back end to `job.result_directory`."""
    shutil.rmtree(job.result_directory, ignore_errors=True)
    job.result_directory.mkdir()
    baseline = _Candidate("original", job.original, evaluator.original_embeddings)
    metrics = {baseline.name: evaluator.compute_metrics(baseline.held_out_embeddings, job.scorer)}
    selected = _train_and_validate_student(job, evaluator, metrics) or baseline
    if selected is baseline:
        job.original.save(job.result_directory)
    if job.scorer.scorer_type == "plda":
        load_plda_backend(system).write(job.result_directory)
    else:
        _fit_and_validate_scoring(job, evaluator, metrics, selected, call_sources)
    if len(metrics) == 1:
        _delete_checkpoints(job)
        raise BweError(
            f"{system}: adaptation did not improve the metrics on held-out speakers, so nothing "
            f"was written; provide more speech, or raise --minutes from {job.settings.minutes:g}"
        )
    return AdaptResult(metrics, selected.chunk_count)


def _delete_checkpoints(job: _AdaptJob) -> None:
    for path in job.temp_directory.glob("*.checkpoint"):
        path.unlink()


def _train_and_validate_student(
    job: _AdaptJob, evaluator: HeldOutEvaluator, metrics: dict[str, HeldOutMetrics]
) -> _Candidate | None:
    if not (training_result := _train_student(job)):
        return None
    student = read_extractor(job.result_directory / STUDENT_FILE)
    embeddings = evaluator.extract_embedding_pairs(student)
    candidate = _Candidate("student", student, embeddings, *training_result)
    candidate_metrics = evaluator.compute_metrics(embeddings, job.scorer)
    if _is_worse(candidate.name, candidate_metrics, metrics["original"], job.note):
        for path in job.result_directory.iterdir():
            path.unlink()
        return None
    metrics[candidate.name] = candidate_metrics
    return candidate


def _fit_and_validate_scoring(
    job: _AdaptJob,
    evaluator: HeldOutEvaluator,
    metrics: dict[str, HeldOutMetrics],
    selected: _Candidate,
    call_sources: list[ClipSource],
) -> None:
    """Fit the compensation, and save it unless it degrades the held-out metrics.

    Those metrics cannot measure the gain from `call_sources`, so with calls the compensation only
    has to match the original system. Its non-target scores on narrowband audio are mapped to the
    original's cosines on wideband audio, so that a threshold for those still holds.
    """
    pairs = selected.training_pairs
    if not pairs or len(pairs.wideband) < _MIN_PAIRS:
        pairs = _extract_embedding_pairs(job, selected.extractor)
    compensation = ChannelCompensation.fit(pairs)
    scorer = compensation.build_scorer()
    candidate_metrics = evaluator.compute_metrics(selected.held_out_embeddings, scorer)
    if _is_worse("scoring", candidate_metrics, metrics["original"], job.note):
        return
    if not call_sources and _is_worse(
        "scoring", candidate_metrics, metrics[selected.name], job.note, _METRIC_TOLERANCE
    ):
        return
    metrics[f"{selected.name} and scoring"] = candidate_metrics
    if call_sources:
        call_embeddings = _extract_call_embeddings(job, selected.extractor, call_sources)
        compensation = compensation.adapt_to_calls(call_embeddings)
    scores = evaluator.score_nontargets(
        selected.held_out_embeddings.narrowband, compensation.build_scorer()
    )
    cosines = evaluator.score_nontargets(evaluator.original_embeddings.wideband, job.scorer)
    compensation.match_scores(scores, cosines).save(job.result_directory / SCORING_FILE)


def _select_calls(
    calls_path: Path,
    extractor: Extractor,
    audio_channel: int,
    skip_bad_clips: bool,
    note: Callable[[str], None],
    progress: Progress,
) -> list[ClipSource]:
    """Return the readable calls to fit the scoring to. Raise if too few contain speech."""
    if len(all_sources := list_sources(calls_path, audio_channel)) < _MIN_CALLS:
        raise BweError(
            f"{calls_path}: contains fewer than {_MIN_CALLS} calls ({len(all_sources)}); "
            "add calls, or omit --calls"
        )
    sources, speech_count = [], 0
    for source, audio in iterate_readable_clips(
        calls_path,
        subsample_evenly(all_sources, _MAX_CALLS),
        skip_bad_clips=skip_bad_clips,
        note=note,
        progress=progress,
    ):
        sources.append(source)
        if speech_count < _MIN_CALLS:
            with suppress(NoSpeechError):
                extractor.prepare(select_excerpts(audio, _MAX_CALL_SECONDS))
                speech_count += 1
    if speech_count < _MIN_CALLS:
        raise BweError(
            f"{calls_path}: fewer than {_MIN_CALLS} of the calls contain speech ({speech_count}); "
            "add calls, or omit --calls"
        )
    if len(all_sources) > _MAX_CALLS:
        note(f"{calls_path}: {_MAX_CALLS} of its {len(all_sources)} calls are sampled evenly")
    return sources


def _is_worse(
    name: str,
    metrics: HeldOutMetrics,
    baseline: HeldOutMetrics,
    note: Callable[[str], None],
    tolerance: float = 0,
) -> bool:
    if is_worse := metrics.is_worse_than(baseline, tolerance):
        note(
            f"the {name} is worse on held-out speakers, and is discarded: "
            f"its three EERs sum to {sum(metrics.eers):.2f}% and its cosine is "
            f"{metrics.cosine:.2f}, against {sum(baseline.eers):.2f}% and {baseline.cosine:.2f}"
        )
    return is_worse


def _train_student(job: _AdaptJob) -> tuple[EmbeddingPairs, int] | None:
    """Train and write the student. Return its last embedding pairs and its chunk count.

    Return None if `settings.steps` is 0, or, with a note, if the extractor cannot be trained.
    """
    if not job.settings.steps:
        return None
    from bwe.adapt.distillation import Distillation
    from bwe.graphs.torch_module import TorchConversionError

    original, onnx_path = job.original, job.temp_directory / "original.onnx"
    if isinstance(original, FrameExtractor) and original.write_onnx(onnx_path):
        original = read_extractor(onnx_path)
    try:
        if not isinstance(original, GraphExtractor):
            raise TorchConversionError(f"{original.path}: is not a network that bwe can train")
        distillation = Distillation(original, job.scorer)
    except TorchConversionError as error:
        job.note(f"{error}, so no student is trained; only its scoring is adapted")
        return None
    segment_lengths = [len(segment) for segment in job.training_speech.segments]
    run_id = compute_digest([job.original.identity, to_args(job.settings), segment_lengths])
    checkpoint_path = job.temp_directory / f"{run_id}.checkpoint"
    if not checkpoint_path.exists() and any(job.temp_directory.glob("*.checkpoint")):
        job.note("the interrupted run had other settings or speech, so training starts at step 0")
    max_seconds = job.get_remaining_seconds()
    pairs = distillation.train_student(
        job.training_speech, job.settings, max_seconds, checkpoint_path, job.progress
    )
    distillation.write_student(job.result_directory / STUDENT_FILE)
    return pairs, distillation.chunk_count


def _extract_embedding_pairs(job: _AdaptJob, extractor: Extractor) -> EmbeddingPairs:
    """Embed chunks as wideband audio and through a sampled channel, until the deadline."""
    rng = np.random.default_rng(job.settings.seed)
    end_time = time.monotonic() + job.get_remaining_seconds()
    speech, chunk_length = job.training_speech, round(job.settings.seconds * WIDEBAND_RATE)
    pair_count = min(max(4 * len(speech.segments), _MIN_PAIRS), _MAX_PAIRS)
    segment_indices = rng.integers(len(speech.segments), size=pair_count).tolist()

    def generate_clips() -> Iterator[Audio]:
        for pair_index, segment_index in enumerate(track_progress(segment_indices, job.progress)):
            if pair_index >= _MIN_PAIRS and time.monotonic() > end_time:
                return
            wideband = speech.sample_chunk(segment_index, rng, chunk_length)
            yield wideband
            yield sample_channel(rng)(wideband)

    embeddings = embed_all_frames(extractor, generate_clips())
    return EmbeddingPairs(embeddings[::2], embeddings[1::2])


def _extract_call_embeddings(
    job: _AdaptJob, extractor: Extractor, sources: list[ClipSource]
) -> np.ndarray:
    job.note(
        f"the scoring is fitted to {len(sources)} calls, "
        f"using up to {_MAX_CALL_SECONDS} s of evenly spaced excerpts from each"
    )
    recordings = run_pipes((call.key, call.pipe) for call in track_progress(sources, job.progress))
    clips = (
        EmbeddingInput(key, extractor, select_excerpts(audio, _MAX_CALL_SECONDS))
        for key, audio in recordings
    )
    results = embed_clips(clips, is_optional=lambda _: True)
    embeddings = {key: result.embedding for key, result in results}
    if skipped_keys := [call.key for call in sources if call.key not in embeddings]:
        job.note(
            f"{len(skipped_keys)} call(s) contain no speech, and are skipped: "
            f"{' '.join(skipped_keys[:5])}"
        )
    return np.array(list(embeddings.values()))


def _write_output(job: _AdaptJob, adapt_result: AdaptResult, output_directory: Path) -> None:
    record = {
        "version": 1,
        "original": job.original.identity,
        "settings": to_args(job.settings),
        "chunks": adapt_result.chunk_count,
        "held_back": {name: metrics._asdict() for name, metrics in adapt_result.metrics.items()},
    }
    write_lines(job.result_directory / ADAPT_RECORD_FILE, [json.dumps(record, indent=1)])
    for path in job.result_directory.iterdir():
        path.replace(output_directory / path.name)
    _delete_checkpoints(job)
