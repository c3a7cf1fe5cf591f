"""Compare an ONNX model's embeddings with its reference front end's, and after silence or ringback.

Usage: python benchmarks/front_ends.py MODEL.onnx DIRECTORY [CLIP_COUNT]
"""

import sys
from pathlib import Path

import numpy as np
from makers import OnnxRuntimeExtractor

from bwe.audio import Audio, list_audio_paths, read_audio
from bwe.augment import Narrow
from bwe.backend.scorer import compute_cosines
from bwe.models.load import load_extractor
from bwe.util.sampling import subsample_evenly

model, directory, clip_count = Path(sys.argv[1]), Path(sys.argv[2]), int([*sys.argv, "40"][3])
reference_extractor, extractor = OnnxRuntimeExtractor(model), load_extractor(model)


def print_cosines(name: str, first: list[np.ndarray], second: list[np.ndarray]) -> None:
    rows = np.arange(len(first))
    cosines = compute_cosines(np.array(first), np.array(second), rows, rows)
    print(f"{name:45} min {min(cosines):.6f}  median {np.median(cosines):.6f}", flush=True)


def apply_g711(audio: Audio) -> Audio:
    return Narrow("g711")(audio).resample(16000).quantise()


clips = [
    read_audio(path).resample(16000)
    for path in subsample_evenly(list_audio_paths(directory), clip_count)
]
times_s = np.arange(10 * 16000) / 16000
tones = 0.1 * (np.sin(2 * np.pi * 440 * times_s) + np.sin(2 * np.pi * 480 * times_s))
prefix_signals = {"silence": 0 * tones, "ringing": tones * (times_s % 6 < 2)}
for band, channel in {"wideband": Audio.quantise, "G.711": apply_g711}.items():
    all_frames_extractor, channel_clips = extractor.copy_without_vad(), list(map(channel, clips))
    reference_embeddings = [reference_extractor(clip.samples) for clip in channel_clips]
    all_frames_embeddings = list(map(all_frames_extractor, channel_clips))
    print_cosines(f"{band}, all frames", all_frames_embeddings, reference_embeddings)
    original_embeddings = list(map(extractor, channel_clips))
    for name, prefix in prefix_signals.items():
        calls = (Audio(np.concatenate([prefix, c.samples], dtype=np.float32), 16000) for c in clips)
        prefixed_embeddings = [extractor(channel(call)) for call in calls]
        print_cosines(f"{band}, after 10 s of {name}", original_embeddings, prefixed_embeddings)
