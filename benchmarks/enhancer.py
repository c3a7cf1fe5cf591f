"""Measure the shipped mask's effect on each model's cosine EER, on clean and noisy audio.

Usage: python benchmarks/enhancer.py CORPUS MODEL...
"""

import sys
from pathlib import Path

import numpy as np

from bwe.audio import list_audio_paths, read_audio
from bwe.augment import Mix
from bwe.backend.scorer import Scorer
from bwe.data.trials import read_trials
from bwe.embed.pipeline import extract_embeddings
from bwe.enhance import Enhance
from bwe.metrics import evaluate
from bwe.models.load import load_extractor
from bwe.recipe.report.results import format_interval
from bwe.recipe.studies.distortions import split_train_test

corpus = Path(sys.argv[1])
trials, rng = read_trials(corpus / "eval_trials.txt"), np.random.default_rng(0)
# These noises are held out from the mask's training.
noise_paths = split_train_test(list(map(str, list_audio_paths(corpus / "noise"))))[1]
clean_clips = [read_audio(corpus / "eval" / name) for name in trials.ids]
noisy_clips = [
    Mix(rng.choice(noise_paths), 10, rng.random(), 1)(clip).quantise() for clip in clean_clips
]
for label, clips in {"clean": clean_clips, "noise at 10 dB": noisy_clips}.items():
    variants = clips, [Enhance()(clip).quantise() for clip in clips]
    for model in sys.argv[2:]:
        extractor, results = load_extractor(model, all_frames=True), []
        scorer = Scorer.create_cosine(extractor.dim)
        for variant in variants:
            embeddings = extract_embeddings(extractor, variant)
            results.append(evaluate(trials, scorer(embeddings, embeddings, tuple(trials.sides))))
        eers = (
            format_interval(result.to_summary(), "eer")
            for result in (*results, results[1].compute_difference(results[0]))
        )
        print(Path(model).stem, label, *eers, sep="\t", flush=True)
