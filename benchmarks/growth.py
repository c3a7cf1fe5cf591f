"""Time and memory of every command, on a small input and on a larger one.

Usage: python benchmarks/growth.py CORPUS WORK_DIR, where WORK_DIR is a finished run on CORPUS.
"""

import sys
import tempfile
from pathlib import Path

import inputs
import numpy as np
from inputs import FEATURES_COMMAND
from timing import ROOT, measure_script

from bwe.audio import Audio, list_audio_paths, read_audio, write_audio
from bwe.augment import Narrow
from bwe.data import read_table

corpus, work_dir = (Path(name).absolute() for name in sys.argv[1:])
EXTEND_COMMAND = "bwe extend --method {} {{}} out.wav"
COMMANDS = [
    ("`bwe embed`; 12 min, 2 h", "bwe embed --system model {} o", "wav", "tenfold"),
    ("`bwe features`; the same", FEATURES_COMMAND + " {} o", "wav", "tenfold"),
    (
        "`bwe score`; 500,000 and 5 million trials",
        "bwe score --system some {0}/trials {0} {0}/scores",
        "t1",
        "t10",
    ),
    ("`bwe metrics`; the same", "bwe metrics {0}/trials {0}/scores", "t1", "t10"),
    (
        "`bwe train-backend`; 10,000 and 100,000 embeddings",
        "bwe train-backend {0} {0}/utt2spk {0}/b",
        "some",
        "many",
    ),
    ("`bwe data validate`; the same", "bwe data validate {}", "some", "many"),
    ("`bwe data split`; the same", "bwe data split {} 8", "some", "many"),
    (
        "`bwe_apply.py`; 12 min, 2 h",
        '"$ROOT/local/bwe_apply.py" --method nbwe {} o',
        "wav",
        "tenfold",
    ),
    *(
        (
            f"`bwe extend --method {method}`; 4 s, 2 h",
            EXTEND_COMMAND.format(method),
            "short.wav",
            "long.wav",
        )
        for method in ("shift", "nbwe", "lpas", "cvae", "neural")
    ),
    (
        "`bwe extend --method nbwe`, from 48 kHz stereo FLAC; the same",
        EXTEND_COMMAND.format("nbwe"),
        "short.flac",
        "long.flac",
    ),
    ("`bwe enhance`; the same", "bwe enhance {} out.wav", "short.wav", "long.wav"),
    ("`bwe embed`, on one recording; the same", 'bwe embed --system "$WORK" {} o', "short", "long"),
    (
        "The same through `neural`",
        'bwe apply {} piped && bwe embed --system "$WORK" piped o',
        "short",
        "long",
    ),
    (
        "A piped `nbwe` line; the same",
        "python -P -m bwe.pipe {} nbwe >out.wav",
        "short.wav",
        "long.wav",
    ),
    (
        "`bwe compare`; the same",
        'bwe compare --system "$WORK" short.wav {}',
        "short.wav",
        "long.wav",
    ),
    ("`bwe quality`; 4 s, 3 min", "bwe quality {0} {0}", "short16.wav", "long16.wav"),
    ("`bwe --help`", "bwe {}", "--help", "-h"),
]

with tempfile.TemporaryDirectory() as name:
    temp_directory = Path(name)
    inputs.write_recordings(corpus, temp_directory, hours=0.2, seed=2)
    inputs.train_model(temp_directory)
    wav = read_table(temp_directory / "wav/wav.scp")
    # Copies of a recording are not adjacent, so that none is served from the cache.
    tenfold = {f"{n}{utt}": wav[utt] for n in range(10) for utt in wav}
    inputs.write_data_dir(temp_directory / "tenfold", tenfold)
    for directory, trial_count in (("t1", 500_000), ("t10", 5_000_000)):
        inputs.write_trials(temp_directory / directory, trial_count, 2)
    for directory, speaker_count in (("some", 1000), ("many", 10000)):
        inputs.write_embeddings(temp_directory / directory, speaker_count, 10, 3)
    measure_script(
        "bwe train-backend --config conf/full/backend.conf some some/utt2spk some", temp_directory
    )
    speech = np.concatenate([read_audio(p).samples for p in list_audio_paths(corpus / "eval")])
    for label, narrowband_seconds, wideband_seconds in (("short", 4, 4), ("long", 7200, 180)):
        wideband = Audio(np.resize(speech, 16000 * narrowband_seconds), 16000)
        write_audio(temp_directory / f"{label}.wav", Narrow()(wideband))
        call = read_audio(temp_directory / f"{label}.wav")
        audio_channels = (
            Audio(samples, 8000).resample(48000) for samples in (call.samples, -call.samples)
        )
        write_audio(temp_directory / f"{label}.flac", *audio_channels)
        inputs.write_data_dir(temp_directory / label, {"a-1": str(temp_directory / f"{label}.wav")})
        wideband = Audio(speech[: 16000 * wideband_seconds], 16000)
        write_audio(temp_directory / f"{label}16.wav", wideband)
    print("| Command; inputs | Small: CPU s | MiB | Large: CPU s | MiB |")
    for label, command, *sizes in COMMANDS:
        timings = (
            measure_script(command.format(s), temp_directory, ROOT=str(ROOT), WORK=str(work_dir))
            for s in sizes
        )
        cells = (f"{timing.cpu_seconds:.2f} | {timing.peak_mib:.0f} |" for timing in timings)
        print(f"| {label} |", *cells, flush=True)
