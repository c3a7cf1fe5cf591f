"""Run the commands of the docs verbatim. tests/recipe/test_corpora.py runs the Slurm section."""

import ast
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from click import Context, Group
from click.testing import CliRunner

from bwe.audio import Audio, read_audio, write_audio
from bwe.augment import Narrow
from bwe.cli import COMMANDS, bwe
from bwe.models.load import load_extractor


@pytest.fixture
def project_directory(tmp_path, work_dir, write_tiny_confs):
    shutil.copytree(work_dir / "data/synthetic_voices", tmp_path / "speech")
    return write_tiny_confs(
        tmp_path, bwe="--method=nbwe", recipe="--down=false --adaptation-clips=16"
    )


def test_directory_corpus_forensic_case_and_python_sections(project_directory, how_to, run_command):
    stdout = how_to.follow("Measure the loss on my own folder", project_directory)
    assert re.search(r"^J\torg\tmatched\t\d", stdout, re.MULTILINE)

    def read_clip(speaker, session):
        return read_audio(project_directory / f"speech/eval/synth000{speaker}/{session}/0.wav")

    parties = [Narrow()(read_clip(speaker, 0)) for speaker in (3, 1)]
    sample_count = min(len(party.samples) for party in parties)
    write_audio(
        project_directory / "call.wav",
        *(Audio(party.samples[:sample_count], 8000) for party in parties),
    )
    for name, speaker in (("a", 3), ("b", 1)):
        write_audio(project_directory / f"suspects/{name}.wav", read_clip(speaker, 1))
    write_audio(project_directory / "right.wav", Audio(parties[1].samples[:sample_count], 8000))
    stdout = how_to.follow("Work one forensic case", project_directory)
    mono_command = "bwe compare --system work/mine right.wav suspects/a.wav suspects/b.wav"
    assert stdout == run_command(*mono_command.split(), cwd=project_directory).stdout.decode()
    _, llr, *_, best_file = stdout.splitlines()[1].split()
    assert "only audio channel 2 is used" in (project_directory / "case.html").read_text()

    (code,) = how_to.blocks("Call it from Python", "python")
    ranking = ast.literal_eval(
        run_command(sys.executable, "-c", code, cwd=project_directory).stdout.decode()
    )
    assert ranking[0] == (best_file, pytest.approx(float(llr), abs=0.006))
    assert len(read_audio(project_directory / "wide.wav").samples) == 2 * sample_count


def test_kaldi_model_section(project_directory, work_dir, data_dir, how_to, read_eer_table):
    ignore_native_files = shutil.ignore_patterns("*.safetensors", "xvectors_*")
    shutil.copytree(work_dir / "exp/wide", project_directory / "model", ignore=ignore_native_files)
    shutil.copytree(data_dir, project_directory / "calls").rename(data_dir / "calls")
    how_to.follow("Use my Kaldi model", project_directory)
    np.testing.assert_allclose(
        *(
            [read_eer_table(w)[row]["eer"] for row in "ADJ"]
            for w in (project_directory / "work/pretrained", work_dir)
        ),
        atol=0.1,
    )
    assert len((project_directory / "vectors/xvector.scp").read_text().splitlines()) == 6


def test_pretrained_model_and_custom_extender_sections(
    project_directory, pretrained_model, how_to, read_eer_table
):
    shutil.rmtree(project_directory / "speech/train")
    shutil.copy(pretrained_model, project_directory / "model.onnx")
    assert "\nThrough g711 the EER goes" in how_to.follow(
        "Measure a released model", project_directory
    )
    how_to.follow("Score my own extender", project_directory)
    assert read_eer_table(project_directory / "work/model")["mine-both"]["vs_up"] != 0
    original, call = (
        read_audio(project_directory / f"{f}/eval/synth0000/0/0.wav") for f in ("speech", "calls")
    )
    np.testing.assert_array_equal(call.samples, Narrow("g711")(original).samples)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exported_checkpoint_loads(tmp_path, monkeypatch, how_to, speech):
    monkeypatch.chdir(tmp_path)
    (code,) = how_to.blocks("Export a checkpoint", "python")

    class Pooled(torch.nn.Module):
        def forward(self, features):
            return features.relu().mean(1)

    exec(code, {"network": Pooled()})
    assert load_extractor(tmp_path / "model.onnx")(speech).shape == (80,)


def read_example_commands(help_text):
    """Return the arguments of each command in the example of `help_text`."""
    example = re.search(r"Example[^:]*:\s+(.*)", help_text.replace("\\\n", " "))[1]
    return [shlex.split(command) for command in re.split(r" \| | && ", example)]


def parse_arguments(args):
    """Raise UsageError unless `args` is a valid command line of `bwe`. The command is not run."""
    command = bwe
    while isinstance(command, Group):
        _, command, args = command.resolve_command(Context(command), args)
    command.make_context(command.name, args)


def test_every_command_has_an_example(run_command):
    commands_by_name = {name: bwe.get_command(None, name) for name in COMMANDS if name != "run"}
    subcommand_paths = [
        [n, sub] for n, g in commands_by_name.items() if isinstance(g, Group) for sub in g.commands
    ]
    for command_path in ([], *([name] for name in commands_by_name), *subcommand_paths):
        commands = read_example_commands(CliRunner().invoke(bwe, [*command_path, "--help"]).output)
        examples = [args[1:] for args in commands if args[0] == "bwe"]
        assert command_path in [args[: len(command_path)] for args in examples]
        for args in examples:
            parse_arguments(args)
    assert b"Example: bwe run --corpus" in run_command("bwe", "run", "--help", fork=False).stdout


def test_doc_links_and_anchors_resolve(repo_root):
    pages = [*repo_root.glob("*.md"), *repo_root.glob("docs/*.md"), *repo_root.glob("egs/*/*.md")]
    for page in pages:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in slugs, (page, anchor)
