"""A corpus of two-party calls through the recipe."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

import bwe
from bwe.data.trials import read_scores, read_trials
from bwe.recipe.corpora.call_corpus import read_call_corpus
from bwe.recipe.corpora.corpus import SplitRequirements

SPEAKER_NAMES = {speaker: f"j.doe {speaker}" for speaker in range(1, 5)}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, call_factory):
    root = tmp_path_factory.mktemp("call_corpus")
    for speaker, name in SPEAKER_NAMES.items():
        call_factory.write_call(root / f"enrol/{name}/a.wav", [speaker], 50)
    for take, split in enumerate(("dev", "eval")):
        lines = []
        for speaker in SPEAKER_NAMES:
            path = root / f"{split}/17.{speaker}.wav"
            call_factory.write_call(path, [30, speaker], take, stereo=speaker % 2)
            labels = {
                name: "target" if n == speaker else "nontarget" for n, name in SPEAKER_NAMES.items()
            }
            lines += [f"{name} 17.{speaker} {label}\n" for name, label in labels.items()]
        (root / f"{split}_trials.txt").write_text("".join(lines))
    return root


def test_each_method_scores_call_by_best_party(
    tmp_path, corpus, call_factory, run_tiny_recipe, read_eer_table, write_conf_dir
):
    work_dir, conf_dir = tmp_path / "work", write_conf_dir(bwe="--method=nbwe")
    run_tiny_recipe(
        work_dir, "--corpus", corpus, "--extractor", call_factory.teacher, "--conf-dir", conf_dir
    )
    rows = read_eer_table(work_dir)
    assert {"A", "D", "A+recentre", "D+recentre", "A+undiarised"} <= rows.keys()
    assert rows["A"]["eer"] == rows["D"]["eer"] == rows["A+recentre"]["eer"] == 0

    model = bwe.load_model(call_factory.teacher)
    enrolment_embeddings = [
        model.extract_embedding(corpus / f"enrol/{name}/a.wav") for name in SPEAKER_NAMES.values()
    ]
    party_embeddings = (
        [p.embedding for p in model.diarise(call)] for call in sorted(corpus.glob("eval/*"))
    )
    expected = np.hstack(
        [
            cosine_similarity(parties, enrolment_embeddings).max(axis=0)
            for parties in party_embeddings
        ]
    )
    trials = read_trials(work_dir / "data/eval/trials")
    actual, undiarised = (
        read_scores(work_dir / f"exp/scores/{row}/eval.scores", trials)
        for row in ("A", "A+undiarised")
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert (actual > undiarised)[trials.is_target].all()
    assert (work_dir / "exp/wide-own/parties_eval/turns.rttm").read_text().count("SPEAKER") >= 16


def test_rejects_ambiguous_or_incomplete_corpus(tmp_path, corpus, call_factory):
    with pytest.raises(bwe.BweError, match="has no train/"):
        read_call_corpus(corpus, SplitRequirements(), 0)
    for path in ("enrol/alice/a.wav", "eval/alice.wav"):
        call_factory.write_call(tmp_path / path, [1])
    with pytest.raises(bwe.BweError, match=r"has no eval_trials\.txt"):
        read_call_corpus(tmp_path, SplitRequirements("unused"), 0)
    (tmp_path / "eval_trials.txt").write_text("alice alice target\n")
    with pytest.raises(bwe.BweError, match="'alice' names another call or a speaker too"):
        read_call_corpus(tmp_path, SplitRequirements("unused"), 0)
