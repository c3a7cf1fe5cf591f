"""Evaluate the likelihood ratios of `bwe compare` on single sides of real calls.

Usage: python benchmarks/call_ratios.py SYSTEM CALLS [--calibration DIR [--adapt]] [--split eval]

CALLS has calls.tsv (call, split, day, agent, caller) and <split>/<call>.flac, with the agent on the
first audio channel. With no --calibration, each half of the speakers calibrates the other half.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from llrs import HEADER, analyse_file, compute_pair_llrs, format_row

from bwe.audio import list_audio_paths, read_audio_channels, write_audio
from bwe.forensic.comparer import Comparer

parser = argparse.ArgumentParser()
parser.add_argument("system", help="work dir or speaker model")
parser.add_argument("calls", type=Path, help="directory with calls.tsv and the splits")
parser.add_argument("--calibration", type=Path, help="calibration set of other speech")
parser.add_argument("--adapt", action="store_true", help="adapt to the calls of --adaptation-split")
parser.add_argument("--adaptation-split", default="dev", help="unlabelled calls (default: dev)")
parser.add_argument("--split", default="eval", help="the calls to test (default: eval)")
parser.add_argument("--same-day", action="store_true", help="include target pairs of one day")
args = parser.parse_args()
with (args.calls / "calls.tsv").open() as file:
    calls = list(csv.DictReader(file, delimiter="\t"))


def write_sides(split: str, directory: Path) -> list[Path]:
    """Write each side as <speaker>/<day>/<call>.flac, and return the paths."""
    for call in (call for call in calls if call["split"] == split):
        sides = read_audio_channels(args.calls / split / f"{call['call']}.flac")
        for party, audio in zip(("agent", "caller"), sides, strict=True):
            write_audio(directory / call[party] / call["day"] / f"{call['call']}.flac", audio)
    return list_audio_paths(directory)


def print_rows(name: str, comparer: Comparer, paths: list[Path]) -> None:
    recordings = [analyse_file(comparer, path) for path in paths]
    speakers, days = np.array([path.parts[-3:-1] for path in paths]).T
    is_trial = days[:, None] != days if not args.same_day else ~np.eye(len(paths), dtype=bool)
    if args.calibration:  # Different speakers of one day are trials too.
        is_trial |= speakers[:, None] != speakers
    for label, as_one_case in (("two files", False), ("one against all", True)):
        mask = is_trial if as_one_case else np.triu(is_trial)
        llrs = compute_pair_llrs(comparer, recordings, recordings, mask, as_one_case=as_one_case)
        print(format_row(f"{name}, {label}", llrs, mask, speakers.tolist()), flush=True)


with tempfile.TemporaryDirectory() as temp_name:
    root = Path(temp_name)
    paths = write_sides(args.split, root / "sides")
    print(HEADER)
    if args.calibration:
        if adaptation := (root / "adaptation" if args.adapt else None):
            adaptation.mkdir()
            for index, path in enumerate(write_sides(args.adaptation_split, root / "labelled")):
                path.rename(adaptation / f"{index}.flac")
        comparer = Comparer.load(args.system, calibration=args.calibration, adaptation=adaptation)
        print_rows("Adapted" if args.adapt else "Simulated", comparer, paths)
    else:
        for index, directory in enumerate(sorted((root / "sides").iterdir())):
            (half := root / f"half{index % 2}").mkdir(exist_ok=True)
            directory.move_into(half)
        for index in (0, 1):
            comparer = Comparer.load(args.system, calibration=root / f"half{index}")
            print_rows(f"Half {index + 1}", comparer, list_audio_paths(root / f"half{1 - index}"))
