"""`bwe features`, `bwe train-backend` and `bwe score`, against the recipe's output."""

import numpy as np
import pytest

from bwe.backend import Backend
from bwe.data import read_table, tools
from bwe.data.ark import read_array
from bwe.data.trials import read_scores, read_trials


def test_features_command_matches_recipe(tmp_path, repo_root, work_dir, run_command):
    conf_dir = repo_root / "conf"
    conf_args = ["--mfcc-config", conf_dir / "mfcc.conf", "--vad-config", conf_dir / "vad.conf"]
    run_command("bwe", "features", *conf_args, work_dir / "data/dev_nbwe", tmp_path)
    for name in ("feats.scp", "vad.scp"):
        actual = tools.validate(tmp_path).tables[name]
        for utt, location in read_table(work_dir / "data/dev_nbwe" / name).items():
            np.testing.assert_allclose(read_array(actual[utt]), read_array(location), atol=1e-4)


def test_cosine_and_per_side_centring_match_recipe(tmp_path, work_dir, run_command, expect_error):
    exp_dir, trials_path = work_dir / "exp/wide", work_dir / "data/eval/trials"
    trials, scores_path = read_trials(trials_path), tmp_path / "scores"
    enrol, test = exp_dir / "xvectors_eval", exp_dir / "xvectors_eval_up"
    score_args = ["--enrol", enrol, trials_path, test, scores_path]
    centre_args = [
        "--enrol-centre",
        exp_dir / "xvectors_dev",
        "--centre",
        exp_dir / "xvectors_dev_up",
    ]
    for options, row in (
        (centre_args, "E+cosine+recentre"),
        (["--system", work_dir, "--cosine"], "E+cosine"),
        (["--system", work_dir, *centre_args], "E+recentre"),
    ):
        run_command("bwe", "score", *options, *score_args)
        expected = read_scores(work_dir / f"exp/scores/{row}/eval.scores", trials)
        np.testing.assert_allclose(read_scores(scores_path, trials), expected, atol=1e-3)
    assert "add --centre" in expect_error("bwe", "score", *centre_args[:2], *score_args)


def test_backend_and_scores_match_recipe(
    tmp_path, work_dir, run_command, expect_error, read_eer_table
):
    exp_dir, trials_path = work_dir / "exp/wide", work_dir / "data/eval/trials"
    train_args = [exp_dir / "xvectors_train_aug", work_dir / "data/train_aug/utt2spk", tmp_path]
    run_command("bwe", "train-backend", *train_args)
    assert "exists already" in expect_error("bwe", "train-backend", *train_args)
    np.testing.assert_allclose(
        Backend.read(tmp_path).plda.psi, Backend.read(exp_dir).plda.psi, rtol=1e-4
    )

    trials, scores_path = read_trials(trials_path), tmp_path / "scores"
    (tmp_path / "pairs").write_text(
        "".join(f"{trials.format_pair(n)}\n" for n in range(len(trials.test)))
    )
    score_command = ["bwe", "score", "--system", tmp_path, "--enrol", exp_dir / "xvectors_eval"]
    for source in (tmp_path / "pairs", trials_path):
        stdout = run_command(
            *score_command, source, exp_dir / "xvectors_eval_up", scores_path
        ).stdout
        np.testing.assert_allclose(
            read_scores(scores_path, trials),
            read_scores(work_dir / "exp/scores/E/eval.scores", trials),
            atol=1e-3,
        )
    assert float(stdout.split()[2]) == pytest.approx(read_eer_table(work_dir)["E"]["eer"], abs=1e-3)
    assert "have no embedding" in expect_error(
        *score_command, trials_path, exp_dir / "xvectors_dev", scores_path
    )

    options = ["--adaptation", exp_dir / "xvectors_dev_up", "--cohort", train_args[0], "--top", 0]
    options += ["--utt2spk", work_dir / "data/dev/utt2spk"]
    run_command(*score_command, *options, trials_path, exp_dir / "xvectors_eval", scores_path)
    assert abs(read_scores(scores_path, trials)[~trials.is_target].mean()) < 1
