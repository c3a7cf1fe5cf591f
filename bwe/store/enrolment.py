"""Enrolling a speaker's recordings, and re-embedding the enrolments with a student."""

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.audio.blocks import split_blocks
from bwe.diarisation.parties import MIN_SPEECH_SECONDS, Party, select_usable_parties
from bwe.errors import BweError
from bwe.models.speaker_model import (
    AudioLike,
    SpeakerModel,
    add_path_to_errors,
    get_path,
    load_audio_channels,
)
from bwe.store.database import Enrolment, open_transaction
from bwe.store.selection import PartySummary, Selection, select_parties

_MAX_NAME_LENGTH = 255
_MAX_RECORDINGS = 1000


class EnrolmentError(BweError):
    """`problems` has one message per rejected recording. `enrolled_count` others were stored."""

    def __init__(self, problems: Sequence[str], enrolled_count: int) -> None:
        super().__init__(problems, enrolled_count)
        self.problems, self.enrolled_count = problems, enrolled_count

    def __str__(self) -> str:
        return "\n".join(self.problems)


class _Recording(NamedTuple):
    audio: AudioLike
    checksum: str
    parties: list[Party]

    @property
    def path(self) -> Path | None:
        return Path(path).absolute() if (path := get_path(self.audio)) else None


def normalise_name(name: str) -> str:
    """Return the form in which a speaker's name is stored: macOS decomposes accents in paths."""
    has_controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if has_controls or not 0 < len(name.strip()) <= _MAX_NAME_LENGTH:
        problem = f"the speaker name {name!a} must be 1 to {_MAX_NAME_LENGTH} printable characters"
        raise EnrolmentError([problem], 0)
    return unicodedata.normalize("NFC", name.strip())


def _compute_checksum(audio_channels: Sequence[Audio]) -> str:
    """Hash the samples, so that the checksum is independent of tags and lossless format."""
    checksum = hashlib.sha256()
    for audio in audio_channels:
        checksum.update(f"{audio.rate} {len(audio.samples)}".encode())
        for block in split_blocks(audio.samples):
            checksum.update(np.ascontiguousarray(block).data)
    return checksum.hexdigest()


def enrol_recordings(
    store_path: Path,
    models: Sequence[SpeakerModel],
    speaker: str,
    audios: Sequence[AudioLike],
    audio_channel: int,
    check: bool,
) -> int:
    """Store each usable recording's embedding by all `models`, and return how many were new."""
    if not 0 < len(audios) <= _MAX_RECORDINGS:
        problem = f"{speaker}: has {len(audios)} recordings; give 1 to {_MAX_RECORDINGS}"
        raise EnrolmentError([problem], 0)
    model, problems, recordings, duplicates = models[0], [], dict[str, _Recording](), []
    with open_transaction(store_path) as transaction:
        checksums = transaction.list_checksums(speaker)
        stored = transaction.read_embeddings(model.extractor.identity, speaker)
    for index, audio in enumerate(audios):
        try:
            audio_channels = load_audio_channels(audio)
            if (checksum := _compute_checksum(audio_channels)) in checksums:
                duplicates.append(_Recording(audio, checksum, []))
                continue
            with add_path_to_errors(audio):
                parties = _find_parties(model, audio_channels, audio_channel, check)
        except BweError as error:
            problems.append(str(error))
            continue
        checksums.add(checksum)
        recordings[get_path(audio) or f"recording {index}"] = _Recording(audio, checksum, parties)

    selection = Selection(dict.fromkeys(recordings, 0), {})
    if check:
        summaries = {
            name: [
                PartySummary(p.embedding, p.speech_seconds, p.is_narrowband, p.window_noise)
                for p in r.parties
            ]
            for name, r in recordings.items()
        }
        enrolled = None
        if stored.speakers:
            is_narrowband = bool(stored.is_narrowband.mean() > 0.5)
            embedding = stored.embeddings[stored.is_narrowband == is_narrowband].mean(axis=0)
            enrolled = PartySummary(embedding, stored.speech_seconds.sum(), is_narrowband)
        selection = select_parties(summaries, enrolled, model.diariser.whiten_embeddings)
    problems += [f"{name}: {problem}" for name, problem in selection.problems.items()]

    rows = [
        _build_row(speaker, recordings[name], recordings[name].parties[index], models)
        for name, index in selection.party_indices.items()
    ]
    with open_transaction(store_path, write=True) as transaction:
        for row in rows:
            transaction.add_enrolment(*row)
        for duplicate in duplicates:
            if duplicate.path:
                transaction.update_path(speaker, duplicate.checksum, duplicate.path)
        transaction.update_system(model.extractor.identity, str(model.location))
    if problems:
        raise EnrolmentError(problems, len(rows))
    return len(rows)


def _find_parties(
    model: SpeakerModel, audio_channels: list[Audio], audio_channel: int, check: bool
) -> list[Party]:
    parties = model.diariser.find_parties(audio_channels, 0 if check else 1, audio_channel)
    if parties := select_usable_parties(parties):
        return parties
    raise BweError(f"contains under {MIN_SPEECH_SECONDS} s of speech; pass a longer recording")


def _build_row(
    speaker: str, recording: _Recording, party: Party, models: Sequence[SpeakerModel]
) -> tuple[Enrolment, dict[str, np.ndarray]]:
    enrolment = Enrolment(
        speaker,
        recording.path,
        recording.checksum,
        party.audio_channel,
        party.spans,
        party.speech_seconds,
        party.is_narrowband,
    )
    embeddings = {models[0].extractor.identity: party.embedding}
    for model in models[1:]:
        embeddings[model.extractor.identity] = model.diariser.extract_party_embedding(
            load_audio_channels(recording.audio), party.audio_channel, party.spans
        )
    return enrolment, embeddings


def update_embeddings(store_path: Path, model: SpeakerModel) -> str | None:
    """Re-embed the narrowband enrolments that have no embedding by `model`.

    Return the name of a speaker whose audio is missing or has changed, or None on success.
    """
    identity = model.extractor.identity
    with open_transaction(store_path) as transaction:
        enrolments = transaction.list_unusable_enrolments(identity)
    for enrolment in enrolments.values():
        if not (enrolment.path and enrolment.path.is_file()):
            return enrolment.speaker
    for enrolment_id, enrolment in enrolments.items():
        try:
            audio_channels = load_audio_channels(str(enrolment.path))
        except BweError:
            return enrolment.speaker
        if _compute_checksum(audio_channels) != enrolment.checksum:
            return enrolment.speaker
        embedding = model.diariser.extract_party_embedding(
            audio_channels, enrolment.audio_channel, enrolment.spans
        )
        with open_transaction(store_path, write=True) as transaction:
            transaction.add_embedding(enrolment_id, identity, embedding)
    return None
