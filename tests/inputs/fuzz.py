"""Run each reader on seeded mutations of a valid file, under a memory limit.

Usage: python tests/inputs/fuzz.py WORK_DIR ROUND_COUNT. Prints each crash, then the outcome counts.
"""

import random
import re
import resource
import shutil
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile

from bwe.audio import read_audio
from bwe.backend import Backend
from bwe.data import DataDir, tools
from bwe.data.ark import read_ark, read_embeddings
from bwe.data.objects import BINARY_MARKER, encode_compressed_matrix
from bwe.data.trials import read_scores, read_trials
from bwe.embed.kinds import read_extractor
from bwe.errors import BweError
from bwe.extend import read_config
from bwe.jobs.queue_conf import build_submit_command
from bwe.recipe.corpora.voxceleb import read_meta
from bwe.recipe.plan.scripts import RECIPE_ROOT
from bwe.recipe.plan.settings import Conf

MEMORY_HEADROOM_BYTES = 1 << 30
TOKENS = [struct.pack("<i", n) for n in (2**31 - 1, -1, 0, 10**8)] + [
    *(b"nan", b"1e999", b"9" * 25, b"-1", b"0", b"\n", b" ", b'"', b",", b"[", b"]", b"<", b"="),
    b"\xc3\xa9",
]


def mutate_bytes(data, rng):
    """Mutate `data` at a random offset, biased to headers: near the start, or after a token."""
    token_ends = [match.end() for match in re.finditer(rb"[>MV] | \x04", data)]
    anchor = rng.choice([0, rng.randrange(len(data)), rng.choice(token_ends or [0])])
    offset, token = min(anchor + int(rng.expovariate(0.1)), len(data) - 1), rng.choice(TOKENS)
    return rng.choice(
        [
            data[:offset],
            data[:offset] + token + data[offset + len(token) :],
            data[:offset] + token + data[offset:],
            data[:offset] + data[offset + rng.randint(1, 9) :],
            data[:offset] + rng.randbytes(1) + data[offset + 1 :],
        ]
    )


def write_fixtures(work_dir, directory):
    """Write valid files to `directory`, and return the reader function for each path."""
    model = shutil.copytree(work_dir / "exp/wide", directory / "m", ignore=lambda *_: ["compare"])
    conf, data = shutil.copytree(RECIPE_ROOT / "conf", directory / "conf"), directory / "data"
    data.mkdir()
    scp = (model / "xvectors_dev/xvector.scp").read_text().splitlines(keepends=True)
    texts = {
        "data/wav.scp": "r1 a.wav\nr2 cat b.wav |\n",
        "data/utt2spk": "a-1 a\na-2 a\nb-1 b\n",
        "data/segments": "a-1 r1 0.0 1.5\na-2 r1 1.5 -1\nb-1 r2 0.25 2\n",
        "trials": "a b target\na c nontarget\nb c nontarget\n",
        "scores": "a c -1.5\na b 2.25\nb c 1e-3\n",
        "meta.csv": "ID\tName\tSet\nid10001\tAnn\tdev\nid10002\tBob\ttest\n",
        "text.ark": "a [ 1 2.5 3 ]\nb  [\n 1 2\n 3 4 ]\n",
        "xvector.scp": "".join(scp[:3]),
    }
    for name, text in texts.items():
        (directory / name).write_text(text)
    (directory / "small.ark").write_bytes(
        b"a " + BINARY_MARKER + encode_compressed_matrix(np.eye(3, dtype="f"))
    )
    containers = {"a.wav": "WAV", "a.flac": "FLAC", "a.sph": "NIST", "a.aiff": "AIFF"}
    for name, container in containers.items():
        soundfile.write(directory / name, np.sin(np.arange(400)) / 2, 8000, format=container)

    def score_with_backend(_):
        backend = Backend.read(model)
        embeddings, rows = np.ones((1, len(backend.mean))), np.zeros(1, int)
        backend.score(embeddings, embeddings, (rows, rows))

    reader_groups = [
        ([model / n for n in ("final.raw", "model.safetensors")], lambda p: read_extractor(p).dim),
        (
            [model / n for n in ("extract.config", "min_chunk_size", "conf/mfcc.conf")],
            lambda _: read_extractor(model / "final.raw").dim,
        ),
        ([model / name for name in ("plda", "mean.vec", "transform.mat")], score_with_backend),
        ([directory / "text.ark", directory / "small.ark"], lambda path: list(read_ark(path))),
        ([directory / "xvector.scp"], read_embeddings),
        (sorted(data.iterdir()), lambda _: (DataDir.read(data), tools.validate(data))),
        (
            [directory / "trials", directory / "scores"],
            lambda _: read_scores(directory / "scores", read_trials(directory / "trials")),
        ),
        ([directory / "meta.csv"], read_meta),
        ([conf / "bwe.conf"], lambda path: read_config(path).build_extender("nbwe")),
        ([conf / "slurm.conf"], lambda path: build_submit_command(path, {"--mem": "1G"})),
        ([conf / f"{n}.conf" for n in ("mfcc", "resnet34", "recipe")], lambda _: Conf.read([conf])),
        ([directory / name for name in containers], read_audio),
    ]
    return {path: read for paths, read in reader_groups for path in paths}


def main(work_dir, round_count):
    outcomes = Counter(read=0, rejected=0, crashed=0)
    with tempfile.TemporaryDirectory() as directory:
        readers = write_fixtures(work_dir, Path(directory))
        for path, read in readers.items():
            read(path)
        memory_limit = (
            int(Path("/proc/self/statm").read_text().split()[0]) * 4096 + MEMORY_HEADROOM_BYTES
        )
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
        for path, read in readers.items():
            original, rng = path.read_bytes(), random.Random(path.name)
            for index in range(round_count):
                path.write_bytes(mutate_bytes(original, rng))
                try:
                    read(path)
                    outcomes["read"] += 1
                except BweError, OSError:
                    outcomes["rejected"] += 1
                except Exception:
                    outcomes["crashed"] += 1
                    print(path.name, index, *traceback.format_exc().splitlines()[-4:])
            path.write_bytes(original)
    print(dict(outcomes))
    return bool(outcomes["crashed"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
