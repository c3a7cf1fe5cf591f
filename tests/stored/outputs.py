"""Compute each stored model's outputs. Run under the models' release, it prints expected.json."""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import numpy as np

from bwe.audio import write_audio
from bwe.augment import Narrow
from bwe.enhance import Enhance
from bwe.extend import extend
from bwe.forensic.comparer import Comparer
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.system import load_backend, load_extractor, load_scorer

SYSTEM_PATHS = (
    "work",
    "work/exp/narrow",
    "work/exp/wide/final.raw",
    "work/exp/wide-ivector",
    "work/exp/wide-resnet34",
    "work/exp/wide-resnet34/model.onnx",
    "work/exp/wide-se-res2net",
    "work_onnx",
    "student",
)


def compute_system_outputs(directory, system_paths, first_clip, second_clip):
    outputs = {}
    for name in system_paths:
        embeddings = [
            load_extractor(directory / name)(clip)[None] for clip in (first_clip, second_clip)
        ]
        trial_indices = np.zeros((2, 1), int)
        outputs[f"vector of {name}"] = embeddings[0][0]
        is_student = name == "student"
        score_trials = (
            load_scorer(directory / name) if is_student else load_backend(directory / name).score
        )
        outputs[f"score of {name}"] = score_trials(*embeddings, trial_indices)
    return outputs


def compute_outputs(directory):
    """Run every system, model and calibration set that `directory` holds."""
    first_clip, second_clip = (synthesise_clip(speaker, 0, 0, 2).quantise() for speaker in (50, 51))
    call = Narrow("g711")(second_clip)
    system_paths = [path for path in SYSTEM_PATHS if (directory / path).exists()]
    outputs = compute_system_outputs(directory, system_paths, first_clip, second_clip)
    with tempfile.TemporaryDirectory() as temp_directory:
        for path in sorted((directory / "models").iterdir()):
            method = path.name.partition(".")[0]
            if path.suffix == ".xz":
                content, path = lzma.decompress(path.read_bytes()), Path(temp_directory, path.stem)
                path.write_bytes(content)
            if method in ("mask", "dae"):
                outputs[method] = Enhance(str(path))(first_clip).samples[::1000]
            else:
                outputs[method] = extend(*call, method, **{f"{method}_model": str(path)})[::1000]
        audio_paths = [f"{temp_directory}/{name}.wav" for name in "ab"]
        write_audio(audio_paths[0], first_clip)
        write_audio(audio_paths[1], call)
        for name in {"work", "work_onnx"}.intersection(system_paths):
            (result,) = Comparer.load(directory / name).compare(audio_paths[0], audio_paths[1:])[1]
            outputs[f"ratio of {name}"] = np.array([result.score, result.unbounded_llr])
    return {name: values.astype(float).round(6).tolist() for name, values in outputs.items()}


if __name__ == "__main__":
    lines = (
        f" {json.dumps(k)}: {json.dumps(v)}" for k, v in compute_outputs(Path(sys.argv[1])).items()
    )
    print("{", ",\n".join(lines), "}", sep="\n")
