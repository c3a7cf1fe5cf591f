from dataclasses import fields

import pytest

from bwe.errors import BweError
from bwe.extend import METHODS, get_extender_class, read_config
from bwe.features import Mfcc
from bwe.recipe.plan.settings import Conf
from bwe.util.options import build_settings, from_args, read_options, to_args


@pytest.mark.parametrize(
    "text",
    [
        "--num-ceps=20\n--snip-edges=false\n",
        "\ufeff--num-ceps=20\r\n\r\n--snip-edges=false",
        "# title\n  --num_ceps = 20  # why\n\t--snip-edges=FALSE\n",
        '--num-ceps="20"\n--snip-edges false\n--num-ceps=20\n',
    ],
)
def test_reads_conf_syntax_variants(tmp_path, text):
    (tmp_path / "a.conf").write_bytes(text.encode())
    assert build_settings(Mfcc, read_options(tmp_path / "a.conf")) == Mfcc(
        num_ceps=20, snip_edges=False
    )


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("--num-cep=20", "did you mean --num-ceps"),
        ("num-ceps=20", "--name=value"),
        ("--num-ceps=2,5", "an integer"),
        ("--num-ceps=99", "from 1 to --num-mel-bins"),
        ("--low-freq=nan", "a number"),
        ("--snip-edges=maybe", "true or false"),
        ("--window-type=haming", "did you mean hamming"),
        ("--dither=1", "delete one"),
    ],
)
def test_invalid_line_error_has_location_and_hint(tmp_path, line, hint):
    (tmp_path / "a.conf").write_text(f"--dither=0\n{line}\n")
    with pytest.raises(BweError, match=rf"a\.conf:2: .*{hint}"):
        build_settings(Mfcc, read_options(tmp_path / "a.conf"))


def test_conf_files_match_defaults_and_round_trip_through_args(repo_root):
    conf = Conf.read([repo_root / "conf"])
    non_default = {"mfcc", "mfcc_8k", "fbank", "fbank_8k", "vad", "se_res2net", "normalise_fbank"}
    for field in fields(conf):
        settings = getattr(conf, field.name)
        assert from_args(type(settings), to_args(settings), "") == settings
        if field.name not in non_default:
            assert settings == type(settings)()
    config = read_config(repo_root / "conf/bwe.conf")
    assert all(config.build_extender(method) == get_extender_class(method)() for method in METHODS)


def test_paper_and_full_presets(repo_root):
    paper = Conf.read([repo_root / "conf", repo_root / "conf/paper"])
    assert paper.mfcc.frame_shift == paper.mfcc_8k.frame_shift == 20
    assert paper.mfcc.num_ceps * (1 + paper.normalise.delta_order) == 60
    assert not paper.tdnn.augmented
    full = Conf.read([repo_root / "conf", repo_root / "conf/full"]).tdnn
    assert (full.width, full.pooled_width, full.embedding_dim) == (512, 1500, 512)
