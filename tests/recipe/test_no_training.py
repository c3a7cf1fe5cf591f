"""The recipe with a pretrained model: cosine scoring, several channels, and narrowband corpora."""

import json
import re
import shutil
from itertools import product

import numpy as np
import pytest

from bwe.audio import read_audio, write_audio
from bwe.augment import Narrow
from bwe.data import read_table
from bwe.data.trials import read_scores, read_trials
from bwe.models.load import load_extractor
from bwe.recipe.corpora.demo import synthesise_clip

SPEAKER_COUNT, SESSION_COUNT = 14, 4


def write_corpus(directory, call_sessions=()):
    for speaker, session in product(range(SPEAKER_COUNT), range(SESSION_COUNT)):
        audio = synthesise_clip(speaker + 20, session, 0, 3)
        audio = Narrow()(audio) if session in call_sessions else audio
        write_audio(directory / f"s{speaker:02}/{session}/0.wav", audio)
    return directory


def read_condition_scores(work_dir, condition, trials_path="data/eval/trials"):
    trials = read_trials(work_dir / trials_path)
    return trials, read_scores(work_dir / f"exp/scores/{condition}/eval.scores", trials)


@pytest.fixture(scope="module")
def model(tmp_path_factory, pretrained_model):
    """A copy of the model with VAD disabled, since the VAD is not designed for synthetic speech."""
    model_path = shutil.copy(pretrained_model, tmp_path_factory.mktemp("model") / "net.onnx")
    model_path.with_suffix(".conf").write_text("--all-frames=true\n")
    return model_path


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, run_tiny_recipe, model):
    root_directory = tmp_path_factory.mktemp("study")
    (root_directory / "bwe.conf").write_text(
        "--method=neural,mine\n--mine-command=echo >> calls.log; sox -D {in} -r 16k {out}\n"
    )
    options = ["--corpus", write_corpus(root_directory / "speech"), "--extractor", model]
    options += ["--nj", 2, "--channel", "plain,gsm", "--bwe-config", "bwe.conf"]
    (root_directory / "stdout").write_bytes(
        run_tiny_recipe("my work", *options, cwd=root_directory).stdout
    )
    return root_directory / "my work"


def test_flat_corpus_is_scored_by_cosine_without_training(study_directory, model, read_eer_table):
    for pattern in ("data/train*", "exp/*/plda", "data/*/*.ark"):
        assert not list(study_directory.glob(pattern))
    for split, speaker_count in (("eval", 12), ("dev", 2)):
        assert len(read_table(study_directory / f"data/{split}/spk2utt")) == speaker_count
    extractor = load_extractor(model)
    trials, scores = read_condition_scores(study_directory, "E-gsm")
    for row in (0, -1):
        enrol, test = (
            read_audio(study_directory.parent / f"speech/{utt.replace('-', '/')}.wav")
            for utt in trials.format_pair(row).split()
        )
        a, b = extractor(enrol), extractor(Narrow("gsm")(test))
        assert scores[row] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-5)
    assert read_eer_table(study_directory)["J"]["scorer"] == "cosine"


def test_table_has_rows_for_each_channel(study_directory, read_eer_table):
    rows = read_eer_table(study_directory)
    base_rows = {name: row for name, row in rows.items() if "+" not in name}
    condition_names = {(r["method"], r["scenario"], r["channel"]): n for n, r in base_rows.items()}
    for key in product(["up", "neural", "mine"], ["both", "test"], ["plain", "gsm"]):
        assert "eer" in base_rows[condition_names[key]]
    assert condition_names["up", "both", "plain"] == "A"
    assert condition_names["up", "both", "gsm"] == "A-gsm"
    assert len(base_rows) == 12 + len("IJ")
    assert {row["variant"] for row in rows.values()} == {"paper", "recentre"}


def test_extension_lowers_eer(study_directory, read_eer_table):
    """This extractor has fixed weights, so no training can change the outcome."""
    rows = read_eer_table(study_directory)
    assert rows["J"]["eer"] < rows["neural-both"]["eer"] < rows["A"]["eer"] - 3


def test_custom_method_runs_once_per_clip_and_channel(study_directory, read_eer_table):
    probe_call_count = 1
    call_count = (study_directory.parent / "calls.log").read_text().count("\n")
    assert call_count == 2 * SPEAKER_COUNT * SESSION_COUNT + probe_call_count
    assert read_eer_table(study_directory)["mine-test-gsm"]["eer"] == pytest.approx(
        read_eer_table(study_directory)["E-gsm"]["eer"], abs=1
    )


def test_error_rates_use_org_threshold(study_directory, read_eer_table, run_command):
    trials, org_scores = read_condition_scores(study_directory, "J")
    threshold = read_eer_table(study_directory)["J"]["threshold"]
    false_accept_count = (org_scores[~trials.is_target] >= threshold).sum()
    assert false_accept_count == int(0.01 * (~trials.is_target).sum())
    for name in ("J", "A-gsm", "E"):
        _, scores = read_condition_scores(study_directory, name)
        row = read_eer_table(study_directory)[name]
        expected = (scores[trials.is_target] < threshold), (scores[~trials.is_target] >= threshold)
        assert [row["miss"], row["false_accept"]] == pytest.approx(
            [100 * errors.mean() for errors in expected], abs=1e-3
        )
    score_paths = [study_directory / f"exp/scores/{name}/eval.scores" for name in ("J", "E")]
    args = [study_directory / "data/eval/trials", *score_paths, "--json", "--threshold", threshold]
    metrics = json.loads(run_command("bwe", "metrics", *args).stdout)
    assert metrics["threshold"] == threshold
    for name in ("miss", "miss_low", "false_accept_high"):
        assert metrics["other"][name] == pytest.approx(row[name], abs=1e-3)


def test_headline_matches_table_and_its_command_reproduces_scores(
    study_directory, read_eer_table, run_command
):
    root_directory = study_directory.parent
    rows, dev_rows = read_eer_table(study_directory), read_eer_table(study_directory, "eer_dev.tsv")
    degradation_sentence, method_sentence, command = re.search(
        r"\n\n(At 8 kHz .*)\n(.*)\nTo score calls that way: (.*)\n",
        (root_directory / "stdout").read_text(),
    ).groups()
    assert f"from {rows['J']['eer']:.2f}% on wideband audio" in degradation_sentence
    page = (study_directory / "exp/results/report.html").read_text()
    assert page.index(degradation_sentence) < page.index(method_sentence) < page.index("<h2>")

    pairs = [("E", "A"), ("neural-test", "neural-both"), ("mine-test", "mine-both")]
    pairs += [(f"{test}+recentre", f"{both}+recentre") for test, both in pairs]
    best_condition, _ = min(pairs, key=lambda names: sum(dev_rows[name]["eer"] for name in names))
    assert f"{rows[best_condition]['eer']:.2f}% with a narrowband test side" in method_sentence
    dev_speaker_count = len(read_table(study_directory / "data/dev/spk2utt"))
    assert f"dev has {dev_speaker_count} speakers, too few" in method_sentence

    run_command("bwe", "narrow", "speech", "CALLS", cwd=root_directory)
    run_command(
        "bwe", "embed", "--system", study_directory, "speech", "ENROLMENTS", cwd=root_directory
    )
    trials_text = (study_directory / "data/eval/trials").read_text()
    (root_directory / "TRIALS").write_text(re.sub(r"(s\d+)-(\d)-0", r"\1/\2/0.wav", trials_text))
    run_command("bash", "-ec", command, cwd=root_directory)
    actual = read_scores(root_directory / "scores", read_trials(root_directory / "TRIALS"))
    np.testing.assert_allclose(
        actual, read_condition_scores(study_directory, best_condition)[1], atol=1e-4
    )


def test_writes_markdown_and_latex_tables(study_directory, read_eer_table):
    markdown, latex = (
        (study_directory / f"exp/results/eer.{suffix}").read_text() for suffix in ("md", "tex")
    )
    eer = f"{read_eer_table(study_directory)['A-gsm']['eer']:.2f}"
    assert f"\n| A-gsm | up | both | gsm | {eer} (" in markdown
    assert f"\nA-gsm & up & both & gsm & {eer} (" in latex
    assert not re.search(r"[^\\][%_]|[^ -~\n]", latex)


def test_compare_scores_by_cosine_without_extension(study_directory, run_command):
    clips = [
        study_directory.parent / f"speech/s0{speaker}/0/0.wav"
        for speaker in range(SPEAKER_COUNT // 2)
    ]
    write_audio(call := study_directory.parent / "call.wav", Narrow()(read_audio(clips.pop(0))))
    result = run_command("bwe", "compare", "--system", study_directory, "--json", call, *clips)
    assert b"not extended" in result.stderr
    extractor, row = load_extractor(study_directory), json.loads(result.stdout)[0]
    a, b = (extractor(read_audio(study_directory.parent / path)) for path in (call, row["file"]))
    assert row["score"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-4)
    assert b"is calibrated on" in result.stderr
    assert (row["llr"], row["reason"][:10]) == (None, "validation")  # Dev has two speakers.


def test_narrowband_corpus_has_no_org_condition(
    tmp_path, run_tiny_recipe, model, read_eer_table, write_conf_dir
):
    corpus = write_corpus(tmp_path / "speech", range(SESSION_COUNT))
    conf_dir = write_conf_dir(bwe="--method=nbwe")
    result = run_tiny_recipe(
        tmp_path / "w", "--corpus", corpus, "--extractor", model, "--conf-dir", conf_dir
    )
    rows = read_eer_table(tmp_path / "w")
    assert set(rows) == {"A", "D", "A+recentre", "D+recentre"}
    assert {row["channel"] for row in rows.values()} == {"real"}
    assert b"with no wideband trials, the degradation is unknown" in result.stdout


def test_mixed_bandwidth_corpus_has_row_for_each_pairing(
    tmp_path, run_tiny_recipe, model, read_eer_table, write_conf_dir
):
    work_dir, corpus = tmp_path / "w", write_corpus(tmp_path / "speech", (1, 3))
    conf_dir = write_conf_dir(bwe="--method=up")
    run_tiny_recipe(work_dir, "--corpus", corpus, "--extractor", model, "--conf-dir", conf_dir)
    base_conditions = {name for name in read_eer_table(work_dir) if "+" not in name}
    assert base_conditions == {*"AEIJ", "A-plain", "E-plain"}
    trial_count = 0
    for row, narrowband_side_count in {"J": 0, "E": 1, "A": 2}.items():
        trials, _ = read_condition_scores(work_dir, row, f"exp/scores/{row}/eval.trials")
        pairs = map(trials.format_pair, range(len(trials.enrol)))
        assert {len(re.findall("-[13]-", pair)) for pair in pairs} == {narrowband_side_count}
        trial_count += len(trials.enrol)
    assert trial_count == len(read_trials(work_dir / "data/eval/trials").enrol)

    extractor, dev = load_extractor(model), read_table(work_dir / "data/dev/utt2spk")

    def extract_embedding(utt):
        return extractor(read_audio(corpus / f"{utt.replace('-', '/')}.wav"))

    def compute_centred_embedding(utt):
        same_band_utts = [other for other in dev if int(other[4]) % 2 == int(utt[4]) % 2]
        mean = np.mean(list(map(extract_embedding, same_band_utts)), axis=0)
        embedding = extract_embedding(utt) - mean
        return embedding / np.linalg.norm(embedding)

    trials, scores = read_condition_scores(work_dir, "E+recentre", "exp/scores/E/eval.trials")
    enrol, test = map(compute_centred_embedding, (trials.enrol[0], trials.test[0]))
    assert scores[0] == pytest.approx(enrol @ test, abs=1e-4)
