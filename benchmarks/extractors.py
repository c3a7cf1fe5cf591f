"""Evaluate extractors on wideband audio, each paired with the first, and their score fusion.

Usage: python benchmarks/extractors.py WORK_DIR/exp/wide WORK_DIR/exp/wide-se-res2net ...
The work dirs must have completed stage 6 on the same corpus.
"""

import sys
from pathlib import Path

import numpy as np

from bwe.backend import Backend
from bwe.backend.calibration import Calibration
from bwe.backend.scorer import Scorer
from bwe.data.ark import read_embeddings
from bwe.metrics import evaluate
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.recipe.report.results import build_paired_cells, format_interval
from bwe.training.weights import load_weights
from bwe.util.sampling import subsample_evenly

model_directories = [Path(name).absolute() for name in sys.argv[1:]]
work_dir = model_directories[0].parent.parent
eval_set, dev_set = TrialSet(work_dir, "eval"), TrialSet(work_dir, "dev")


def compute_split_scores(model_directory: Path, scorer: Scorer) -> list[np.ndarray]:
    split_scores = []
    for split in (eval_set, dev_set):
        embeddings = read_embeddings(model_directory / f"xvectors_{split.name}/xvector.scp")[1]
        split_scores.append(split.index.compute_scores(scorer, embeddings, embeddings))
    return split_scores


def compute_eers(split_scores: list[np.ndarray]) -> tuple[np.ndarray, dict[str, float], float]:
    """Return the eval EER followed by its replicates, the eval summary, and the dev EER."""
    eval_result, dev_result = (
        evaluate(s.trials, x, s.speakers)
        for s, x in zip((eval_set, dev_set), split_scores, strict=True)
    )
    eval_eers = np.append(eval_result.values["eer"], eval_result.replicates["eer"])
    return eval_eers, eval_result.to_summary(), dev_result.values["eer"]


def format_metrics(split_scores: list[np.ndarray]) -> str:
    eval_eers, summary, dev_eer = compute_eers(split_scores)
    row = summary | build_paired_cells(ratio=eval_eers / compute_eers(unnormalised_scores[0])[0])
    cells = (format_interval(row, name) for name in ("eer", "min_dcf", "ratio"))
    return " | ".join([*cells, f"{dev_eer:.2f}"])


unnormalised_scores = [
    compute_split_scores(model_directory, Backend.read(model_directory).build_scorer())
    for model_directory in model_directories
]
print("| Extractor | Weights | EER | minDCF | Ratio | Dev EER | With adaptive S-norm: eval, dev |")
for model_directory, split_scores in zip(model_directories, unnormalised_scores, strict=True):
    model_path = model_directory / "model.safetensors"
    arrays = load_weights(model_path, "tdnn", "resnet34", "se-res2net")[0]
    weight_count = sum(a.size for name, a in arrays.items() if name.endswith(("weight", "bias")))
    train_embeddings = read_embeddings(model_directory / "xvectors_train_aug/xvector.scp")[1]
    cohort = train_embeddings[subsample_evenly(range(len(train_embeddings)), 3000)]
    scorer = Backend.read(model_directory).build_scorer().add_snorm(cohort, cohort)
    eval_eers, _, dev_eer = compute_eers(compute_split_scores(model_directory, scorer))
    print(
        f"| {model_directory} | {weight_count:,} | {format_metrics(split_scores)} | "
        f"{eval_eers[0]:.2f}, {dev_eer:.2f} |"
    )
stacked_scores = [np.column_stack(split) for split in zip(*unnormalised_scores, strict=True)]
fusion = Calibration.fit(stacked_scores[1], dev_set.trials.is_target)
fused_scores = list(map(fusion.compute_unbounded_llrs, stacked_scores))
print(f"| All, fused on dev | | {format_metrics(fused_scores)} | |")
