"""The in-memory representation of a Kaldi data dir."""

import math
import os
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from bwe.data.ark import read_array
from bwe.data.tables import locate_key, read_table, write_table
from bwe.errors import BweError

FEATURE_TABLES = ("feats.scp", "vad.scp", "utt2num_frames")
UTTERANCE_TABLES = (
    "utt2spk",
    "segments",
    "text",
    "utt2dur",
    "utt2lang",
    "utt2clean",
    *FEATURE_TABLES,
)
RECORDING_TABLES = ("reco2dur", "wav.scp")
SPEAKER_TABLES = ("spk2gender",)
TABLES = (*UTTERANCE_TABLES, *SPEAKER_TABLES, *RECORDING_TABLES)
_LINE_FORMATS = {
    "utt2spk": "<utterance> <speaker>",
    "segments": "<utterance> <recording> <start> <end>",
}


@dataclass
class DataDir:
    """Tables by file name. `wav.scp` and `utt2spk` are always present; `spk2utt` is derived."""

    tables: dict[str, dict[str, str]]

    @classmethod
    def read(cls, directory: Path | str, *, check_keys: bool = True) -> DataDir:
        """Read a data dir, sorted or not. With `check_keys`, every table must match utt2spk."""
        directory = Path(directory)
        for name in ("wav.scp", "utt2spk"):
            if not (directory / name).is_file():
                raise BweError(
                    f"{directory / name}: no such file; a data dir needs wav.scp and utt2spk"
                )
        existing_names = [name for name in TABLES if (directory / name).exists()]
        data = cls(
            {name: read_table(directory / name, _LINE_FORMATS.get(name)) for name in existing_names}
        )
        data.wav.update({k: _expand_wav_path(v) for k, v in data.wav.items() if v[0] in "\"'~"})
        if not data.utt2spk:
            raise BweError(f"{directory / 'utt2spk'}: is empty; list at least one utterance")
        data._check_segments(directory / "segments")
        if check_keys:
            data._check_keys(directory)
        return data

    @property
    def wav(self) -> dict[str, str]:
        return self.tables["wav.scp"]

    @property
    def utt2spk(self) -> dict[str, str]:
        return self.tables["utt2spk"]

    @property
    def spk2utt(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for utt in sorted(self.utt2spk):
            groups.setdefault(self.utt2spk[utt], []).append(utt)
        return groups

    def get_recording_id(self, utt: str) -> str:
        """Return the wav.scp key of the recording that contains `utt`."""
        return self.tables["segments"][utt].split()[0] if "segments" in self.tables else utt

    def get_table_key(self, table_name: str, utt: str) -> str:
        """Return the key of `utt` in `table_name`: its utterance, recording or speaker id."""
        if table_name in RECORDING_TABLES:
            return self.get_recording_id(utt)
        return self.utt2spk[utt] if table_name in SPEAKER_TABLES else utt

    def count_voiced_frames(self) -> dict[str, int]:
        """Return the number of speech frames of each utterance, according to vad.scp."""
        vad = self.tables["vad.scp"]
        counts = {rxfilename: int(read_array(rxfilename).sum()) for rxfilename in set(vad.values())}
        return {utt: counts[rxfilename] for utt, rxfilename in vad.items()}

    def subset(self, utts: Collection[str]) -> DataDir:
        """Return a data dir with only `utts`, and their recordings and speakers."""
        return DataDir(
            {
                name: {key: table[key] for key in (self.get_table_key(name, utt) for utt in utts)}
                for name, table in self.tables.items()
            }
        )

    def replace_audio(self, wav: dict[str, str]) -> DataDir:
        """Return a copy with `wav` (of the same durations) as wav.scp, and no feature tables."""
        tables = {name: table for name, table in self.tables.items() if name not in FEATURE_TABLES}
        return DataDir(tables | {"wav.scp": wav})

    def write(self, directory: Path | str) -> None:
        """Write every table, wav.scp last. Existing tables are moved to `.backup/`."""
        directory = Path(directory)
        back_up_files(directory, reversed((*TABLES, "spk2utt")))
        spk2utt = {spk: " ".join(utts) for spk, utts in self.spk2utt.items()}
        write_table(directory / "spk2utt", spk2utt)
        for name in TABLES:
            if name in self.tables:
                write_table(directory / name, self.tables[name])

    def _check_segments(self, path: Path) -> None:
        for utt, value in self.tables.get("segments", {}).items():
            try:
                start, end = map(float, value.split()[1:])
            except ValueError:
                start = end = math.nan
            if not (0 <= start < end < math.inf or (end == -1 and 0 <= start < math.inf)):
                raise BweError(
                    f"{locate_key(path, utt)}: cannot use the times in {value!r}; "
                    "give seconds such as 0.50 3.20, with the end after the start"
                )

    def _check_keys(self, directory: Path) -> None:
        hint = "add it, or drop such entries with `bwe data fix`"
        for name, table in self.tables.items():
            expected_keys = {self.get_table_key(name, utt): utt for utt in self.utt2spk}
            if key := min(expected_keys.keys() - table.keys(), default=None):
                location = locate_key(directory / "utt2spk", expected_keys[key])
                normalised_keys = {unicodedata.normalize("NFC", k) for k in table}
                if unicodedata.normalize("NFC", key) in normalised_keys:
                    hint = "its Unicode normalisation differs there, so copy the id from this file"
                raise BweError(f"{location}: {key!r} has no line in {name}; {hint}")
            if key := min(table.keys() - expected_keys.keys(), default=None):
                location = locate_key(directory / name, key)
                raise BweError(f"{location}: {key!r} has no utterance in utt2spk; {hint}")


def _expand_wav_path(entry: str) -> str:
    """Strip the quotes from a wav.scp path and expand `~`. A command is returned unchanged."""
    if entry.endswith("|"):
        return entry
    is_quoted = entry[0] == entry[-1] != "~" and len(entry) > 2
    return os.path.expanduser(entry[1:-1] if is_quoted else entry)  # noqa: PTH111  Path drops a ./


def back_up_files(directory: Path, names: Iterable[str]) -> None:
    """Move the existing files among `names` to a new subdirectory of `directory/.backup`."""
    if existing_names := [name for name in names if (directory / name).exists()]:
        backup_directory = directory / ".backup" / "1"
        while backup_directory.exists():
            backup_directory = backup_directory.with_name(str(int(backup_directory.name) + 1))
        backup_directory.mkdir(parents=True)
        for name in existing_names:
            (directory / name).rename(backup_directory / name)
