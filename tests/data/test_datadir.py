import random

import pytest

from bwe.data import DataDir, tools
from bwe.errors import BweError


def test_reads_irregular_tables_and_fix_normalises_them(data_dir, run_command, repo_root):
    expected = DataDir.read(data_dir)
    for name in ("wav.scp", "utt2spk"):
        lines = [line.replace(" ", "\t", 1) for line in (data_dir / name).read_text().splitlines()]
        (data_dir / name).write_bytes(("\ufeff" + " \r\n\r\n".join(lines[::-1])).encode())
    original_bytes = (data_dir / "utt2spk").read_bytes()
    assert DataDir.read(data_dir) == expected
    with pytest.raises(BweError, match="fix_data_dir"):
        tools.validate(data_dir)
    run_command(repo_root / "utils/fix_data_dir.sh", data_dir)
    run_command(repo_root / "utils/validate_data_dir.sh", data_dir)
    assert DataDir.read(data_dir) == expected
    assert (data_dir / ".backup/1/utt2spk").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("utt2spk", "s9-0 s9", "utt2spk:7: 's9-0' has no line in wav.scp"),
        ("wav.scp", "s9-0 a.wav", "wav.scp:7: 's9-0' has no utterance"),
        ("utt2spk", "s0-0 s1", "utt2spk:7: 's0-0' is also on line 1"),
        ("utt2spk", "s9-0 Ann Lee", "utt2spk:7: expected 2 fields"),
        ("segments", "s0-0 s0-0 2 1", "segments:1: cannot use the times"),
        ("segments", "s0-0 s0-0 0,5 1,5", "segments:1: cannot use the times"),
    ],
)
def test_invalid_line_error_has_location(data_dir, name, line, message):
    with (data_dir / name).open("a") as file:
        print(line, file=file)
    with pytest.raises(BweError, match=message):
        DataDir.read(data_dir)


def test_fix_returns_dropped_utterances(data_dir):
    with (data_dir / "utt2spk").open("a") as file:
        print("s9-0 s9", file=file)
    assert tools.fix(data_dir) == ["s9-0"]
    assert len(tools.validate(data_dir).utt2spk) == 6


def test_validate_requires_same_order_of_speakers_and_utterances(tmp_path):
    DataDir({"wav.scp": {"1_2": "a", "13_1": "b"}, "utt2spk": {"1_2": "1", "13_1": "13"}}).write(
        tmp_path
    )
    with pytest.raises(BweError, match="does not sort the speakers"):
        tools.validate(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_split_then_combine_is_identity(tmp_path, seed):
    rng = random.Random(seed)
    speaker_count = rng.randint(1, 9)
    utt2spk = {
        f"{s}-{u}": str(s) for s in range(speaker_count) for u in range(rng.choice([1, 2, 30]))
    }
    segments = {utt: f"rec{spk} 0 1" for utt, spk in utt2spk.items()}
    wav = {f"rec{s}": "a.wav" for s in range(speaker_count)}
    data = DataDir({"utt2spk": utt2spk, "segments": segments, "wav.scp": wav})
    shard_count = rng.randint(1, speaker_count)
    shards = tools.split(data, shard_count)
    for index, shard in enumerate(shards):
        shard.write(tmp_path / str(index))
        tools.validate(tmp_path / str(index))
    assert len(shards) == shard_count
    assert sum(len(shard.spk2utt) for shard in shards) == speaker_count
    assert tools.combine([tmp_path / str(index) for index in range(shard_count)]) == data


def test_subset_split_and_combine_commands(
    data_dir, tmp_path, run_command, expect_error, repo_root
):
    (tmp_path / "list").write_text("s1\n")
    args = "--spk-list", tmp_path / "list", data_dir, tmp_path / "a"
    run_command(repo_root / "utils/subset_data_dir.sh", *args)
    assert DataDir.read(tmp_path / "a").spk2utt == {"s1": ["s1-0", "s1-1"]}
    run_command(repo_root / "utils/split_data.sh", data_dir, 3)
    run_command(
        repo_root / "utils/combine_data.sh", tmp_path / "b", tmp_path / "a", data_dir / "split3/1"
    )
    assert list(DataDir.read(tmp_path / "b").spk2utt) == ["s0", "s1"]
    assert "is an input" in expect_error("bwe", "data", "subset", "--count", 2, data_dir, data_dir)
