"""Validate, fix, split, subset and combine data dirs."""

import random
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from bwe.data.datadir import DataDir
from bwe.data.fields import split_fields
from bwe.data.tables import has_header_row, locate_key, read_table
from bwe.errors import BweError
from bwe.util.files import read_numbered_lines

_FIX_HINT = "run `bwe data fix`, or utils/fix_data_dir.sh"


def validate(folder: Path | str) -> DataDir:
    """Read a data dir, and apply Kaldi's checks, which are stricter than `DataDir.read`."""
    folder = Path(folder)
    data = DataDir.read(folder)
    for name in data.tables:
        path = folder / name
        content = path.read_bytes()
        lines = list(read_numbered_lines(path))
        has_bom = content.startswith(b"\xef\xbb\xbf")
        if has_bom or b"\r" in content or content.count(b"\n") != len(lines):
            raise BweError(
                f"{path}: has a byte-order mark, Windows line endings, blank lines or no final "
                f"newline, which Kaldi misreads; {_FIX_HINT}"
            )
        if has_header_row(content.decode()):
            raise BweError(f"{path}:1: is a header row, which Kaldi misreads; {_FIX_HINT}")
        for line_number, line in lines:
            key, *values = line.split()
            if key not in data.tables[name] or data.tables[name][key].split() != values:
                raise BweError(
                    f"{path}:{line_number}: has quotes, commas or a ~, which Kaldi misreads; "
                    f"{_FIX_HINT}"
                )
        keys = ((line.split(None, 1)[0], line_number) for line_number, line in lines)
        for (previous_key, _), (key, line_number) in pairwise(keys):
            if key <= previous_key:
                raise BweError(
                    f"{path}:{line_number}: {key!r} is repeated or out of order; {_FIX_HINT}"
                )
    _check_speaker_order(data, folder / "utt2spk")
    if (path := folder / "spk2utt").exists():
        stored_spk2utt = [(spk, utts.split()) for spk, utts in read_table(path).items()]
        if stored_spk2utt != sorted(data.spk2utt.items()):
            raise BweError(f"{path}: is not the inverse of utt2spk; {_FIX_HINT}")
    return data


def _check_speaker_order(data: DataDir, path: Path) -> None:
    for previous_utt, utt in pairwise(sorted(data.utt2spk)):
        if data.utt2spk[utt] < data.utt2spk[previous_utt]:
            raise BweError(
                f"{locate_key(path, utt)}: sorting by utterance does not sort the speakers, "
                "as Kaldi needs; start each utterance id with its speaker and a '-'"
            )


def fix(folder: Path | str) -> list[str]:
    """Sort the tables and keep the utterances that are in all of them. Return the dropped keys."""
    data = DataDir.read(folder, check_keys=False)
    utts = list(data.utt2spk)
    for name, table in data.tables.items():
        utts = [utt for utt in utts if data.get_table_key(name, utt) in table]
    if not utts:
        raise BweError(f"{folder}: no utterance is in every table; check that their ids agree")
    fixed = data.subset(utts)
    _check_speaker_order(fixed, Path(folder, "utt2spk"))
    fixed.write(folder)
    dropped = (table.keys() - fixed.tables[name].keys() for name, table in data.tables.items())
    return sorted(set().union(*dropped))


def split(data: DataDir, parts: int, *, per_utterance: bool = False) -> list[DataDir]:
    """Split into `parts` consecutive shards of similar size.

    A speaker's utterances stay in one shard unless `per_utterance` is set.
    """
    groups = (
        [[utt] for utt in sorted(data.utt2spk)] if per_utterance else list(data.spk2utt.values())
    )
    if parts > len(groups):
        unit = "utterances" if per_utterance else "speakers"
        raise BweError(f"cannot split {len(groups)} {unit} into {parts} parts; ask for fewer")
    shards: list[list[str]] = [[]]
    assigned_count = 0
    for index, group in enumerate(groups):
        is_shard_full = (assigned_count + len(group) / 2) * parts > len(shards) * len(data.utt2spk)
        needs_new_shard = len(groups) - index == parts - len(shards)
        if shards[-1] and (is_shard_full or needs_new_shard):
            shards.append([])
        shards[-1] += group
        assigned_count += len(group)
    return [data.subset(shard) for shard in shards]


def sample(data: DataDir, count: int, seed: int = 0) -> DataDir:
    """Return a random subset of `count` utterances."""
    if count > len(data.utt2spk):
        raise BweError(f"cannot keep {count} of {len(data.utt2spk)} utterances; ask for fewer")
    return data.subset(random.Random(seed).sample(sorted(data.utt2spk), count))


def select(data: DataDir, listing: Path | str, *, speakers: bool) -> DataDir:
    """Return the subset whose utterance ids (or with `speakers`, speaker ids) are in `listing`.

    The ids are read from the first column.
    """
    groups = data.spk2utt if speakers else {utt: [utt] for utt in data.utt2spk}
    utts = []
    for line_number, line in read_numbered_lines(Path(listing)):
        key = line.split()[0]
        if key not in groups:
            if not (cells := split_fields(line, 0)):  # An empty spreadsheet row.
                continue
            key = cells[0]
        if key not in groups:
            raise BweError(
                f"{listing}:{line_number}: {key!r} is not in the data dir; correct or delete it"
            )
        utts += groups[key]
    if not utts:
        raise BweError(f"{listing}: is empty; list at least one id")
    return data.subset(utts)


def combine(folders: Sequence[Path | str]) -> DataDir:
    """Merge data dirs. An optional table is kept if all have it; `segments` is added as needed."""
    data_dirs = [DataDir.read(directory) for directory in folders]
    if any("segments" in data.tables for data in data_dirs):
        for data in data_dirs:
            data.tables.setdefault("segments", {utt: f"{utt} 0 -1" for utt in data.utt2spk})
    names = [name for name in data_dirs[0].tables if all(name in data.tables for data in data_dirs)]
    tables: dict[str, dict[str, str]] = {name: {} for name in names}
    for directory, data in zip(map(Path, folders), data_dirs, strict=True):
        for name in names:
            for key, value in data.tables[name].items():
                if tables[name].setdefault(key, value) != value:
                    raise BweError(
                        f"{locate_key(directory / name, key)}: {key!r} has another "
                        "value in an earlier data dir; give it its own id"
                    )
    return DataDir(tables)
