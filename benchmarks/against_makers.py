"""Time `bwe embed` with a pretrained model against ONNX Runtime and sherpa-onnx on the same clips.

Requires `pip install sherpa-onnx`. Times are CPU seconds of whole processes.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

import numpy as np
import onnx
from timing import ROOT, measure_script

from bwe.audio import Audio, list_audio_paths, read_audio, write_audio
from bwe.backend.scorer import compute_cosines
from bwe.data.ark import read_embeddings
from bwe.util.sampling import subsample_evenly

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("speech", type=Path, help="directory of 16 kHz clips, a few seconds each")
parser.add_argument("models", type=Path, nargs="+", help="ONNX files")
parser.add_argument("--clips", type=int, default=640, help="number of short clips (default: 640)")
parser.add_argument(
    "--minutes", type=int, default=10, help="number of one-minute clips (default: 10)"
)
args = parser.parse_args()


def write_inputs(temp_directory: Path) -> None:
    clips = list(map(read_audio, subsample_evenly(list_audio_paths(args.speech), args.clips)))
    for index, clip in enumerate(clips):
        write_audio(temp_directory / f"short/{index:05}.wav", clip)
    write_audio(temp_directory / "one/0.wav", clips[0])
    all_samples = np.concatenate([clip.samples for clip in clips])
    for index, samples in enumerate(np.resize(all_samples, (args.minutes, 60 * 16000))):
        write_audio(temp_directory / f"minute/{index:05}.wav", Audio(samples, 16000))


def write_sherpa_model(source_path: Path, output_path: Path) -> None:
    model = onnx.load(source_path)
    is_wespeaker = model.graph.input[0].name == "feats"
    metadata = {
        "framework": "wespeaker" if is_wespeaker else "3d-speaker",
        "language": "en",
        "sample_rate": "16000",
        "output_dim": str(len(np.load(output_path.with_name("onnxruntime.npy"))[0])),
        "normalize_samples": "0" if is_wespeaker else "1",
        "feature_normalize_type": "global-mean",
    }
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, output_path)


def measure_row(temp_directory: Path, model: Path, clip_directory: str) -> list[str]:
    system = shlex.quote(str(model.absolute()))
    reference_command = f"python {shlex.quote(str(ROOT / 'benchmarks/makers.py'))}"
    bwe_timing = measure_script(
        f"bwe embed --system {system} --all-frames {clip_directory} out", temp_directory
    )
    embeddings = read_embeddings(temp_directory / "out/xvector.scp")[1]
    cells = [
        model.stem,
        f"{len(embeddings)} {clip_directory}",
        f"{bwe_timing.cpu_seconds:.1f} ({bwe_timing.peak_mib:.0f} MiB)",
    ]
    for runtime, model_file in (("onnxruntime", system), ("sherpa-onnx", "sherpa.onnx")):
        if runtime == "sherpa-onnx":
            write_sherpa_model(model, temp_directory / model_file)
        reference_timing = measure_script(
            f"{reference_command} {runtime} {model_file} {clip_directory} {runtime}.npy",
            temp_directory,
        )
        rows = np.arange(len(embeddings))
        reference_embeddings = np.load(temp_directory / f"{runtime}.npy")
        min_cosine = compute_cosines(embeddings, reference_embeddings, rows, rows).min()
        cells += [
            f"{reference_timing.cpu_seconds:.1f}",
            f"{reference_timing.cpu_seconds / bwe_timing.cpu_seconds:.2f}",
            f"{min_cosine:.6f}",
        ]
    vad_timing = measure_script(f"bwe embed --system {system} {clip_directory} out", temp_directory)
    return [*cells, f"{vad_timing.cpu_seconds / bwe_timing.cpu_seconds - 1:+.0%}"]


runtime_columns = (f"{name} | Ratio | Min cosine |" for name in ("ONNX Runtime", "sherpa-onnx"))
print("| Model | Clips | bwe |", *runtime_columns, "Speech detection |")
with tempfile.TemporaryDirectory() as temp_name:
    write_inputs(Path(temp_name))
    for model_path in args.models:
        for clip_directory in ("one", "short", "minute"):
            cells = measure_row(Path(temp_name), model_path, clip_directory)
            print(f"| {' | '.join(cells)} |", flush=True)
