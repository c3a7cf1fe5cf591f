"""The speaker store's file: its schema, and every SQL statement."""

import os
import secrets
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.errors import BweError

FORMAT_VERSION = 1
MAX_SPEAKERS = 1_000_000
_APPLICATION_ID = int.from_bytes(b"bweS")
_LOCK_TIMEOUT_SECONDS = 120
_SCHEMA = (
    """CREATE TABLE store (
        space TEXT NOT NULL,
        model TEXT NOT NULL,
        system BLOB NOT NULL,
        revision TEXT NOT NULL,
        speaker_count INTEGER NOT NULL)""",
    """CREATE TABLE enrolments (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        speaker TEXT NOT NULL,
        model TEXT NOT NULL,
        path BLOB,
        checksum TEXT NOT NULL,
        audio_channel INTEGER NOT NULL,
        spans BLOB NOT NULL,
        speech_seconds REAL NOT NULL,
        is_narrowband INTEGER NOT NULL,
        UNIQUE (speaker, checksum))""",
    """CREATE TABLE embeddings (
        enrolment_id INTEGER NOT NULL REFERENCES enrolments ON DELETE CASCADE,
        model TEXT NOT NULL,
        embedding BLOB NOT NULL,
        PRIMARY KEY (enrolment_id, model))""",
    "CREATE TABLE calibrations (scoring TEXT PRIMARY KEY, content BLOB NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_ENROLMENT_COLUMNS = "speaker, path, checksum, audio_channel, spans, speech_seconds, is_narrowband"


class Header(NamedTuple):
    """`model` and `system` are the identity and location of the model that created the store."""

    space: str
    model: str
    system: str
    revision: str
    """Changes with every write."""
    speaker_count: int


class Enrolment(NamedTuple):
    """One recording of a speaker, and how to cut the same speech from it again."""

    speaker: str
    path: Path | None
    """None for samples that were passed in Python."""
    checksum: str
    audio_channel: int
    spans: np.ndarray
    speech_seconds: float
    is_narrowband: bool


class SpeakerSummary(NamedTuple):
    speaker: str
    enrolment_count: int
    narrowband_count: int
    speech_seconds: float


class EmbeddingTable(NamedTuple):
    """One row for each enrolment, sorted by speaker. `embeddings` is shaped (rows, dim)."""

    speakers: Sequence[str]
    is_narrowband: np.ndarray
    speech_seconds: np.ndarray
    embeddings: np.ndarray


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection lasts for one transaction, so none crosses a thread or a fork."""
    if not path.is_file():
        raise BweError(f"{path}: no such speaker store; create it with `bwe enrol --system MODEL`")
    uri = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
            connection.isolation_level = None
            connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            yield connection
    except sqlite3.DatabaseError as error:
        raise BweError(f"{path}: cannot be used as a speaker store ({error})") from None


def _validate_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise BweError(f"{path}: is not a speaker store; pass a file that `bwe enrol` created")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise BweError(f"{path}: has format version {version}; upgrade bwe to use this store")


def create_database(path: Path, space: str, model: str, system: str) -> None:
    """Create a store that only its owner can read, unless `path` holds a database already."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    if path.is_file() and path.stat().st_size and not Path(f"{path}-journal").exists():
        return
    with _connect(path) as connection:
        connection.execute("BEGIN IMMEDIATE")
        if not connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
            path.chmod(0o600)
            for statement in _SCHEMA:
                connection.execute(statement)
            row = space, model, os.fsencode(system), secrets.token_hex(8)
            connection.execute("INSERT INTO store VALUES (?, ?, ?, ?, 0)", row)
        connection.execute("COMMIT")


def compact_database(path: Path) -> None:
    """Rewrite the file. Page splits can leave copies of rows that `secure_delete` misses."""
    with _connect(path) as connection:
        connection.execute("VACUUM")


@contextmanager
def open_transaction(path: Path, *, write: bool = False) -> Iterator[Transaction]:
    """Yield a snapshot of the store. With `write`, the block's changes commit atomically."""
    with _connect(path) as connection:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        _validate_format(connection, path)
        yield Transaction(connection, path)
        if write:
            connection.execute("UPDATE store SET revision = ?", [secrets.token_hex(8)])
        connection.execute("COMMIT")


class Transaction:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._execute, self._path = connection.execute, path

    def read_header(self) -> Header:
        header = Header(*self._execute("SELECT * FROM store").fetchone())
        return header._replace(system=os.fsdecode(header.system))

    def update_system(self, model: str, system: str) -> None:
        """Record `system` as the location of the store's model, if its identity is `model`."""
        self._execute("UPDATE store SET system = ? WHERE model = ?", (os.fsencode(system), model))

    def has_speaker(self, speaker: str) -> bool:
        query = "SELECT 1 FROM enrolments WHERE speaker = ?"
        return bool(self._execute(query, [speaker]).fetchone())

    def list_speakers(self) -> list[SpeakerSummary]:
        query = """SELECT speaker, count(*), sum(is_narrowband), round(sum(speech_seconds), 3)
            FROM enrolments GROUP BY speaker ORDER BY speaker"""
        return [SpeakerSummary(*row) for row in self._execute(query)]

    def list_checksums(self, speaker: str) -> set[str]:
        query = "SELECT checksum FROM enrolments WHERE speaker = ?"
        return {checksum for (checksum,) in self._execute(query, [speaker])}

    def add_enrolment(self, enrolment: Enrolment, embeddings: Mapping[str, np.ndarray]) -> None:
        """`embeddings` is keyed by model, with the enrolling one first. Duplicates are ignored."""
        if not self.has_speaker(enrolment.speaker):
            if self.read_header().speaker_count >= MAX_SPEAKERS:
                raise BweError(f"{self._path}: is at the limit of {MAX_SPEAKERS} speakers")
            self._execute("UPDATE store SET speaker_count = speaker_count + 1")
        path = enrolment.path and os.fsencode(enrolment.path)
        spans = enrolment.spans.astype("<i8").tobytes()
        row = enrolment.speaker, path, *enrolment[2:4], spans, *enrolment[5:]
        inserted = self._execute(
            f"INSERT INTO enrolments (model, {_ENROLMENT_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO NOTHING RETURNING id",
            (next(iter(embeddings)), *row),
        ).fetchall()
        for (enrolment_id,) in inserted:
            for model, embedding in embeddings.items():
                self.add_embedding(enrolment_id, model, embedding)

    def update_path(self, speaker: str, checksum: str, path: Path) -> None:
        query = "UPDATE enrolments SET path = ? WHERE speaker = ? AND checksum = ?"
        self._execute(query, (os.fsencode(path), speaker, checksum))

    def add_embedding(self, enrolment_id: int, model: str, embedding: np.ndarray) -> None:
        """Do nothing if another process has removed the enrolment in the meantime."""
        self._execute(
            "INSERT OR IGNORE INTO embeddings SELECT id, ?, ? FROM enrolments WHERE id = ?",
            (model, embedding.astype("<f4").tobytes(), enrolment_id),
        )

    def remove_speaker(self, speaker: str) -> None:
        self._execute("DELETE FROM enrolments WHERE speaker = ?", [speaker])
        self._execute("UPDATE store SET speaker_count = speaker_count - 1")

    def list_unusable_enrolments(self, model: str) -> dict[int, Enrolment]:
        """Return the narrowband enrolments that only other models have embedded, by id."""
        rows = self._execute(
            f"""SELECT id, {_ENROLMENT_COLUMNS} FROM enrolments WHERE is_narrowband AND NOT EXISTS
            (SELECT 1 FROM embeddings WHERE enrolment_id = id AND embeddings.model = ?)""",
            [model],
        )
        return {
            enrolment_id: Enrolment(
                speaker,
                path and Path(os.fsdecode(path)),
                checksum,
                audio_channel,
                np.frombuffer(spans, "<i8").reshape(-1, 2),
                seconds,
                True,
            )
            for enrolment_id, speaker, path, checksum, audio_channel, spans, seconds, _ in rows
        }

    def read_embeddings(self, model: str, speaker: str | None = None) -> EmbeddingTable:
        """Return `model`'s embeddings, and other models' of the wideband enrolments it lacks."""
        rows = self._execute(
            f"""SELECT speaker, is_narrowband, speech_seconds, coalesce(
                (SELECT embedding FROM embeddings e WHERE enrolment_id = id AND e.model = :model),
                (SELECT embedding FROM embeddings WHERE enrolment_id = id AND NOT is_narrowband))
            FROM enrolments {"" if speaker is None else "WHERE speaker = :speaker"}
            ORDER BY speaker, checksum""",
            {"model": model, "speaker": speaker},
        )
        columns = list(zip(*(row for row in rows if row[-1]), strict=True))
        speakers, bands, seconds, blobs = columns or [()] * 4
        embeddings = np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), -1 if blobs else 0)
        return EmbeddingTable(speakers, np.array(bands, bool), np.array(seconds), embeddings)

    def read_calibration(self, scoring: str) -> bytes | None:
        query = "SELECT content FROM calibrations WHERE scoring = ?"
        return next((content for (content,) in self._execute(query, [scoring])), None)

    def write_calibration(self, scoring: str, content: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO calibrations VALUES (?, ?)", (scoring, content))
