import json

import numpy as np
import pytest
from click.testing import CliRunner

from bwe.cli import bwe
from bwe.data.trials import read_pairs, read_scores, read_trials
from bwe.errors import BweError

TRIALS = "a x target\na y nontarget\nb x nontarget\n"


def write_text_file(directory, name, text):
    (directory / name).write_bytes(text.encode())
    return directory / name


@pytest.mark.parametrize(
    "text",
    [
        TRIALS,
        "1 a x\n0 a y\n0 b x",
        "\ufeffa\tx\ttgt\r\n\r\na  y imp \r\nb x IMP\r\n",
        'enrol,test,label\n"a","x",TRUE\na, y, FALSE\nb,x,FALSE\n,,\n',
        "label;enrol;test\n1;a;x\n0;a;y\n0;b;x\n",
        "\nenrol,test,target\na,x,1\na,y,0\nb,x,0\n",
        ",test,label,enrol,note\n7,x,True,a,\n3,y,False,a,hum\n5,x,False,b,\n",
        "a,x,A,target,N\na,y,A,nontarget,Y\nb,x,A,nontarget,N\n",
    ],
)
def test_reads_trial_list_variants(tmp_path, text):
    trials = read_trials(write_text_file(tmp_path, "trials", text))
    assert (trials.enrol, trials.test) == (["a", "a", "b"], ["x", "y", "x"])
    assert trials.is_target.tolist() == [True, False, False]


@pytest.mark.parametrize(
    "text",
    [
        "a x 1.5\na y -2\nb x 3e-1\n",
        "b x .3\nc z 9\na y -2.0\na x +1.5\nb x 0.3\n",
        "1.5 a x\n-2 a y\n0.3 b x\n",
        "enrol,test,score\na,x,1.5\na,y,-2\nb,x,0.3\n",
        "sep=;\nScores of the calls;;\n\nenrol;test;score\na;x;1,5\na;y;-2\nb;x;0,3\n",
        "a.wav x.wav 1.5\na.wav y.wav -2\nb.wav x.wav 0.3\n",
    ],
)
def test_scores_are_joined_by_key(tmp_path, text):
    trials = read_trials(write_text_file(tmp_path, "trials", TRIALS))
    assert read_scores(write_text_file(tmp_path, "scores", text), trials).tolist() == [1.5, -2, 0.3]


NIST_KEY = "modelid\tsegmentid\tside\ttargettype\tphone_num_match\tgender"
# Values are (key header, key line format, score header, score line format).
TOOLKIT_FORMATS = {
    "WeSpeaker": ("", "{e} {t} {label}", "", "{e} {t} {s} {label}"),
    "WeSpeaker, extra columns": ("", "{e} {t} {label}", "", "{e} {t} {s} {label} 21.5 19.25"),
    "3D-Speaker": ("", "{e} {t} {label}", "", "{e} {t} {label} {s}"),
    "SpeechBrain": ("", "{binary} {e}.wav {t}.wav", "", "{e} {t} {binary} {s}"),
    "VoxCeleb, with a score": ("", "{binary} {e} {t}", "", "{binary} {e} {t} {s}"),
    "SRE18": (
        NIST_KEY,
        "{e}\t{t}.sph\ta\t{label}\tN\tfemale",
        "modelid\tsegmentid\tside\tLLR",
        "{e}\t{t}.sph\ta\t{s}",
    ),
    "SRE18 and Kaldi": (NIST_KEY, "{e}\t{t}.sph\ta\t{label}\tN\tmale", "", "{e} {t} {s}"),
    "SRE21": (
        "modelid\tsegmentid\ttargettype\tgender",
        "{e}\t{t}\t{label}\tmale",
        "modelid\tsegmentid\tLLR",
        "{e}\t{t}\t{s}",
    ),
    "pandas": (
        ",enroll,test,target",
        "{n},{e},{t},{is_target}",
        ",utt1,utt2,score",
        "{n},{e},{t},{s}",
    ),
    "pandas, no names": (",0,1,2", "{n},{e},{t},{binary}", "0,1,2", "{e},{t},{s}"),
    "pandas, no header": ("", "{n},{binary},{e},{t}", "", "{n},{e},{t},{s}"),
    "pandas, tabs": (
        "\tmodel\ttest\tlabel",
        "{n}\t{e}\t{t}\t{label}",
        '"","score","test","enrol"',
        '{n},{s},"{t}","{e}"',
    ),
}


@pytest.mark.parametrize("toolkit", TOOLKIT_FORMATS)
def test_reads_other_toolkit_formats(tmp_path, toolkit):
    rng = np.random.default_rng(0)
    pairs = [(f"id{e}/v/0", f"id{t}/w/1", e == t) for e in range(5) for t in range(5)]
    scores = rng.normal(size=len(pairs)).round(4)
    fields = [
        {"e": e, "t": t, "s": s, "binary": int(is_target), "is_target": is_target}
        | {"label": "target" if is_target else "nontarget"}
        for (e, t, is_target), s in zip(pairs, scores, strict=True)
    ]

    def write_rows(name, header, line_format, order):
        lines = [line_format.format(n=n, **fields[row]) for n, row in enumerate(order)]
        return str(write_text_file(tmp_path, name, "\n".join([header, *lines]).lstrip("\n")))

    trials = read_trials(write_rows("key", *TOOLKIT_FORMATS[toolkit][:2], range(len(pairs))))
    assert [name.partition(".")[0] for name in trials.enrol] == [pair[0] for pair in pairs]
    assert trials.is_target.tolist() == [pair[2] for pair in pairs]
    shuffled_path = write_rows("scores", *TOOLKIT_FORMATS[toolkit][2:], rng.permutation(len(pairs)))
    np.testing.assert_array_equal(read_scores(shuffled_path, trials), scores)


def test_nist_sides_a_and_b_are_separate_trials(tmp_path):
    key = "modelid\tsegment\tside\ttargettype\nm\tcall\ta\ttarget\nm\tcall\tb\tnontarget\n"
    trials = read_trials(write_text_file(tmp_path, "key", key))
    scores = read_scores(write_text_file(tmp_path, "scores", "m,call,B,-1\nm,call,A,2\n"), trials)
    assert scores.tolist() == [2, -1]


@pytest.mark.parametrize(
    "text",
    ["a x\nb y\n", ",enrol,test\n0,a,x\n1,b,y\n", "modelid\tsegmentid\tside\na\tx\ta\nb\ty\ta\n"],
)
def test_read_pairs_accepts_unlabelled_lists(tmp_path, text):
    pairs = read_pairs(write_text_file(tmp_path, "pairs", text))
    assert (pairs.enrol, pairs.test, pairs.is_target.any()) == (["a", "b"], ["x", "y"], False)


def test_metrics_accepts_labelled_scores_without_key(tmp_path):
    scores = write_text_file(tmp_path, "scores", "a b 0.7 target\na c 0.1 nontarget\n")
    result = CliRunner().invoke(bwe, ["metrics", "--json", str(scores)], catch_exceptions=False)
    assert json.loads(result.stdout)["eer"] == 0
    key = write_text_file(tmp_path, "key", "a b 1\na c 0\n")
    with pytest.raises(BweError, match="key: has labels and no scores"):
        CliRunner().invoke(bwe, ["metrics", str(key)], catch_exceptions=False)


def test_ids_match_across_unicode_normalisation_forms(tmp_path):
    trials = read_trials(write_text_file(tmp_path, "trials", "zo\xe9 x target\nb x nontarget\n"))
    scores = read_scores(write_text_file(tmp_path, "scores", "zoe\u0301 x 1\nb x 2\n"), trials)
    assert scores.tolist() == [1, 2]


def test_accepts_numeric_ids(tmp_path):
    trials = read_trials(write_text_file(tmp_path, "trials", "1 7 target\n0 8 nontarget\n"))
    assert trials.enrol == ["1", "0"]
    for text in ("1 7 0.5\n0 8 0.25\n", "0.5 1 7\n0.25 0 8\n"):
        assert read_scores(write_text_file(tmp_path, "scores", text), trials).tolist() == [
            0.5,
            0.25,
        ]


@pytest.mark.parametrize(
    ("trials", "scores", "message"),
    [
        (TRIALS + "\nb y targte\n", "", "trials:5: 'targte' is not a label"),
        ("a x target extra\nb nontarget\n", "", "trials:2: has 2 field.*first line has 4"),
        (TRIALS + "a y target\n", "", "trials:2: 'a y' is a non-target, and a target at .*:4"),
        (TRIALS + "x a nontarget\n", "", "trials:4: 'x a' is a non-target, and a target at .*:1"),
        ("enrol,test,label\na,x,1\n,y,0\n", "", "trials:3: a name of the pair is empty"),
        ("a x 1 0\na y 0 1\n", "", "trials: two columns could be the label"),
        (
            TRIALS,
            "a x 1 target\nb x 2 target\na y 0 nontarget\n",
            "scores:2: 'b x' has the opposite",
        ),
        (TRIALS, "a x 1.5 2\na y 0.5 3\nb x 2 4\n", "scores:1: cannot identify the score"),
        (TRIALS, "enrol,test,score,llr\na,x,1,2\n", "score and llr could each be the score"),
        (TRIALS, ",enrol,test,score\n0,a,x,1\n1,a,y,\n2,b,x,2\n", "scores:3: '' is not a score"),
        ("a x target\n", "", "no non-target trial"),
        (TRIALS, "a x 1\nb x 2\n", "no score for 1 of 3 trials, the first being 'a y'"),
        (TRIALS, "a x 1\na y nan\nb x 2\n", "scores:2: 'nan' is not a score"),
        (TRIALS, "a x 1\na y 0,5\nb x 2\n", "scores:2: '0,5' is not a score"),
        (TRIALS, "a x 1\na y 1\nb x 2\na x 3\n", "scores:4: 'a x' has another score"),
        (TRIALS, "\n", "scores: is empty"),
    ],
)
def test_invalid_input_error_has_location_and_cause(tmp_path, trials, scores, message):
    with pytest.raises(BweError, match=message):
        read_scores(
            write_text_file(tmp_path, "scores", scores),
            read_trials(write_text_file(tmp_path, "trials", trials)),
        )
