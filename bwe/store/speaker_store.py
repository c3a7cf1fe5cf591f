"""The speaker store, as the commands and the Python API use it."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.backend.scorer import Scorer
from bwe.diarisation.parties import MIN_SPEECH_SECONDS, Party
from bwe.errors import BweError, emit_warning
from bwe.models.speaker_model import (
    AudioError,
    AudioLike,
    SpeakerModel,
    add_path_to_errors,
    get_path,
    load_audio_channels,
    load_model,
)
from bwe.store.calibration import (
    MAX_CALLS,
    CalibrationSummary,
    StoreCalibration,
    fit_calibration,
    require_call_count,
)
from bwe.store.database import (
    EmbeddingTable,
    SpeakerSummary,
    Transaction,
    compact_database,
    create_database,
    open_transaction,
)
from bwe.store.enrolment import enrol_recordings, normalise_name, update_embeddings
from bwe.store.recordings import AudioSources, list_recordings
from bwe.store.scoring import CallScorer, Gallery, Speakers
from bwe.util.progress import Progress, ignore_progress, track_progress
from bwe.util.sampling import subsample_evenly


@dataclass(frozen=True)
class Match:
    """A call against one speaker. `reason` explains why `score` or `accepted` is None.

    >>> store.verify_speaker("alice", "call.wav")
    Match(call='call.wav', speaker='alice', score=5.61, threshold=3.4, accepted=True, ...)
    """

    call: str | None
    """The path as it was passed, or None for samples."""
    speaker: str | None
    score: float | None = None
    threshold: float | None = None
    accepted: bool | None = None
    speech_seconds: float = 0
    """Of the party that matches the speaker best."""
    reason: str | None = None


class _Snapshot(NamedTuple):
    """Some speakers of one revision of the store, ready to be scored."""

    revision: str
    model: SpeakerModel
    names: list[str]
    gallery: Gallery
    calibration: StoreCalibration | None


def _average_speakers(
    table: EmbeddingTable, calibrated_scorer: Scorer | None
) -> tuple[list[str], Speakers]:
    """Return the name and the mean enrolment of each speaker of `table`."""
    names = np.array(table.speakers, object)
    is_first = np.append(True, names[1:] != names[:-1])[: len(names)]
    speakers = Speakers.from_embeddings(table.embeddings, table.is_narrowband, calibrated_scorer)
    return names[is_first].tolist(), speakers.average_by_label(is_first.cumsum() - 1)


class SpeakerStore:
    """Enrolled speakers in one SQLite file, which threads and processes can share.

    A new store needs `model`. An existing one loads the model that created it, or takes another
    of the same embedding space, such as a student.

    >>> store = bwe.SpeakerStore("speakers.db", bwe.load_model("campplus.onnx"))
    >>> store.enrol_speaker("alice", ["a.wav", "b.wav"])
    2
    """

    def __init__(self, path: str | os.PathLike[str], model: SpeakerModel | None = None) -> None:
        self.path, self._specified_model = Path(path).absolute(), model
        if model:
            if not model.location:
                raise BweError(f"{path}: a store needs a model that is loaded from files")
            create_database(self.path, model.space, model.extractor.identity, model.location)
        with open_transaction(self.path) as transaction:
            self._header = transaction.read_header()
        if model:
            self._require_space(model)
        self._lock = threading.Lock()
        self._resolved: tuple[str, SpeakerModel] | None = None
        self._snapshot: _Snapshot | None = None

    def __reduce__(self) -> tuple[type[SpeakerStore], tuple[Path, SpeakerModel]]:
        return SpeakerStore, (self.path, self.model)

    @cached_property
    def model(self) -> SpeakerModel:
        """The model that was passed, or else the one that created the store."""
        if self._specified_model:
            return self._specified_model
        try:
            model = load_model(self._header.system)
        except BweError as error:
            raise BweError(
                f"{self.path}: its model cannot be loaded ({error}); pass its location as --system"
            ) from None
        self._require_space(model)
        return model

    def _require_space(self, model: SpeakerModel) -> None:
        if model.space != self._header.space:
            raise BweError(
                f"{model.location}: is not in the embedding space of {self.path}, which was "
                f"created with {self._header.system}; pass that model unmodified, or its student"
            )

    @cached_property
    def _original_model(self) -> SpeakerModel | None:
        """The model that created the store, if it still loads. It embeds every enrolment."""
        if self.model.extractor.identity == self._header.model:
            return self.model
        with suppress(BweError):
            if (model := load_model(self._header.system)).extractor.identity == self._header.model:
                return model
        return None

    def enrol_speaker(
        self, name: str, recordings: AudioSources, *, audio_channel: int = 0, check: bool = True
    ) -> int:
        """Add recordings to a speaker, and return how many of them were new.

        A recording with several speakers is used only if the others identify the one to enrol.
        Recordings that do not match each other are all rejected. The usable ones are stored, and
        then `EnrolmentError` lists the rejected ones. With `check` false, each recording is assumed
        to contain only that speaker.

        >>> store.enrol_speaker("bob", "call.wav", audio_channel=2)
        1
        """
        models = list(dict.fromkeys(filter(None, [self.model, self._original_model])))
        audios, name = list_recordings(recordings), normalise_name(name)
        return enrol_recordings(self.path, models, name, audios, audio_channel, check)

    def list_speakers(self) -> list[SpeakerSummary]:
        """Return the enrolled speakers, sorted by name.

        >>> store.list_speakers()[0]
        SpeakerSummary(speaker='alice', enrolment_count=2, narrowband_count=2, speech_seconds=31.2)
        """
        with open_transaction(self.path) as transaction:
            return transaction.list_speakers()

    def remove_speakers(self, *names: str) -> None:
        """Erase speakers and their embeddings from the file. If one is unknown, none is removed.

        >>> store.remove_speakers("alice", "bob")
        """
        with open_transaction(self.path, write=True) as transaction:
            for name in dict.fromkeys(map(normalise_name, names)):
                self._require_speaker(transaction, name)
                transaction.remove_speaker(name)
        self._snapshot = None
        compact_database(self.path)

    def _require_speaker(self, transaction: Transaction, name: str) -> None:
        if not transaction.has_speaker(name):
            raise BweError(f"{self.path}: has no speaker {name!r}; `bwe speakers list` lists them")

    def calibrate_threshold(
        self,
        calls: AudioSources,
        false_accept_rate: float = 1,
        *,
        audio_channel: int = 0,
        progress: Progress = ignore_progress,
    ) -> CalibrationSummary:
        """Fit centring, a cohort and thresholds to unlabelled calls, for this store's `model`.

        `false_accept_rate` is in percent, per call. Later enrolments need no recalibration.

        >>> store.calibrate_threshold("calls/", false_accept_rate=1)[:3]
        (1, 0.3, 2.2)
        """
        recordings = list_recordings(calls)
        require_call_count(len(recordings), false_accept_rate)
        if len(recordings) > MAX_CALLS:
            emit_warning(
                f"the calibration uses {MAX_CALLS} of the {len(recordings)} calls, evenly spaced"
            )
        model, usable_calls, skip_reasons = self._resolve_model(), dict[bytes, Speakers](), []
        recordings = subsample_evenly(recordings, MAX_CALLS)
        for index, call in enumerate(track_progress(recordings, progress)):
            try:
                parties = _find_parties(model, call, audio_channel)
            except AudioError as error:
                skip_reasons.append(str(error))
                continue
            name = get_path(call) or f"call {index}"
            if not parties:
                skip_reasons.append(f"{name}: contains under {MIN_SPEECH_SECONDS} s of speech")
                continue
            speakers = Speakers.from_parties(parties, model.scorer)
            if usable_calls.setdefault(speakers.embeddings.tobytes(), speakers) is not speakers:
                skip_reasons.append(f"{name}: is a copy of another call")
        if skip_reasons:
            heading = f"the calibration skips {len(skip_reasons)} call(s):"
            emit_warning("\n  ".join([heading, *skip_reasons]))
        with open_transaction(self.path) as transaction:
            table = transaction.read_embeddings(model.extractor.identity)
        table = table._replace(embeddings=table.embeddings.reshape(-1, model.extractor.dim))
        enrolled = _average_speakers(table, model.scorer)[1]
        call_parties = list(usable_calls.values())
        calibration = fit_calibration(model.scorer, enrolled, call_parties, false_accept_rate)
        with open_transaction(self.path, write=True) as transaction:
            transaction.write_calibration(model.scoring_identity, calibration.serialise())
            transaction.update_system(model.extractor.identity, str(model.location))
        return calibration.summary

    def verify_speaker(self, name: str, call: AudioLike, *, audio_channel: int = 0) -> Match:
        """Decide whether the enrolled speaker `name` is a party to `call`.

        >>> store.verify_speaker("alice", "call.wav").accepted
        True
        """
        snapshot = self._load_snapshot(normalise_name(name))
        return _match_call(snapshot, call, audio_channel, top=0)[0]

    def identify_speakers(
        self, call: AudioLike, top: int = 5, *, audio_channel: int = 0
    ) -> list[Match]:
        """Return the `top` enrolled speakers for `call`, best first; with 0, all of them.

        The false-accept rate applies to all enrolled speakers together. A call with too little
        speech gives one match with no speaker, unless `top` is 0.

        >>> [match.speaker for match in store.identify_speakers("call.wav") if match.accepted]
        ['alice']
        """
        if top < 0:
            raise BweError(f"top is {top}; give 1 or more, or 0 for every speaker")
        with self._lock:
            if not self._snapshot or self._snapshot.revision != self._read_revision():
                self._snapshot = self._load_snapshot()
            snapshot = self._snapshot
        return _match_call(snapshot, call, audio_channel, top)

    def _read_revision(self) -> str:
        with open_transaction(self.path) as transaction:
            return transaction.read_header().revision

    def _resolve_model(self) -> SpeakerModel:
        """Return `model`, once it has embedded every narrowband enrolment; or else the original.

        A teacher's narrowband embeddings against its student's are worse than either model's own.
        """
        revision = self._read_revision()
        if not self._resolved or self._resolved[0] != revision:
            model: SpeakerModel | None = self.model
            if speaker := update_embeddings(self.path, self.model):
                problem = (
                    f"{self.model.location} cannot use the narrowband enrolment of {speaker!r}, "
                    "whose audio is missing or has changed"
                )
                hint = "enrol the same files from their current paths, or remove that speaker"
                model = self._original_model
                if not model or update_embeddings(self.path, model):
                    raise BweError(f"{self.path}: {problem}; {hint}")
                emit_warning(f"{problem}, so {model.location} is used for scoring; {hint}")
            assert model
            self._resolved = revision, model
        return self._resolved[1]

    def _load_snapshot(self, name: str | None = None) -> _Snapshot:
        """Load the speaker `name`, or all speakers if it is None."""
        model = self._resolve_model()
        with open_transaction(self.path) as transaction:
            if name is not None:
                self._require_speaker(transaction, name)
            revision = transaction.read_header().revision
            table = transaction.read_embeddings(model.extractor.identity, name)
            content = transaction.read_calibration(model.scoring_identity)
        if not table.speakers:
            raise BweError(f"{self.path}: has no speakers; add some with `bwe enrol`")
        calibration = StoreCalibration.deserialise(content, model.scorer) if content else None
        names, speakers = _average_speakers(table, model.scorer if calibration else None)
        gallery = Gallery(calibration.scorer if calibration else CallScorer(model.scorer), speakers)
        return _Snapshot(revision, model, names, gallery, calibration)


def _find_parties(model: SpeakerModel, call: AudioLike, audio_channel: int) -> list[Party]:
    audio_channels = load_audio_channels(call)
    with add_path_to_errors(call):
        return model.diariser.find_call_parties(audio_channels, audio_channel)


def _match_call(snapshot: _Snapshot, call: AudioLike, audio_channel: int, top: int) -> list[Match]:
    """Score a call against each speaker of `snapshot`, by the party that matches best."""
    path, names, calibration = get_path(call), snapshot.names, snapshot.calibration
    if not (parties := _find_parties(snapshot.model, call, audio_channel)):
        reason = f"no party has {MIN_SPEECH_SECONDS} s of speech"
        return [Match(path, name, reason=reason) for name in ([None] if top else names)]
    tests = Speakers.from_parties(parties, snapshot.model.scorer if calibration else None)
    scores = snapshot.gallery.score(tests)
    best_scores, match_count = scores.max(axis=0), min(top or len(names), len(names))
    indices = np.sort(np.argpartition(-best_scores, match_count - 1)[:match_count])
    threshold = calibration.compute_threshold(len(names)) if calibration else None
    matches = []
    for index in indices[np.argsort(-best_scores[indices], kind="stable")]:
        party, score = parties[scores[:, index].argmax()], round(float(best_scores[index]), 4)
        decision: tuple[float | None, bool | None] = None, None
        problem = None
        if not calibration or threshold is None:
            problem = "the store has no calibration for this model; run `bwe calibrate`"
        elif not calibration.covers_bandwidth(is_narrowband=party.is_narrowband):
            band = "narrowband" if party.is_narrowband else "wideband"
            problem = f"this call is {band}, and the calibration calls were not"
        else:
            decision = threshold, score >= threshold
        matches.append(Match(path, names[index], score, *decision, party.speech_seconds, problem))
    return matches
