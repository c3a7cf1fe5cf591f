"""Run bwe and Kaldi on the same input, check that the outputs agree, and print speed ratios."""

import argparse
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import inputs
import numpy as np
from inputs import FEATURES_COMMAND, write_data_dir
from timing import ROOT, Timing, measure_script

from bwe.audio import read_audio
from bwe.augment import Mix, Narrow, NoiseCorpus, Reverb
from bwe.backend import Backend
from bwe.data import DataDir, read_table
from bwe.data.ark import read_ark, read_embeddings
from bwe.data.trials import read_scores, read_trials
from bwe.embed.formats.nnet3 import Nnet3
from bwe.extend import get_extender_class
from bwe.features import Normaliser
from bwe.kaldi import Kaldi, commands
from bwe.kaldi.install import install_kaldi
from bwe.metrics.detection import DETECTION_LABELS
from bwe.pipe.entry import Pipe
from bwe.util.files import write_lines

Row = tuple[str, Timing, Timing, str]
"""The task's label, bwe's timing, Kaldi's timing, and the agreement between their outputs."""
DSP_METHODS = ("shift", "lpas", "nbwe")
STEP_COUNT, BATCH_SIZE, CHUNK_FRAMES = 15, 64, 300
# Kaldi computes minDCF in a Python script that its binary builds lack. This awk version is faster.
METRICS_SCRIPT = r"""
paste -d' ' <(cut -d' ' -f3 {scores}) <(cut -d' ' -f3 {trials}) >labelled
compute-eer labelled && echo
sort -n labelled | awk -v T="$(grep -c ' target' labelled)" -v all="$(wc -l <labelled)" '
  BEGIN {{ a = b = 1 }}
  {{ if ($2 == "target") m++; else r++; f = 1 - r / (all - T)
    if (m / T + 99 * f < a) a = m / T + 99 * f; if (m / T + 999 * f < b) b = m / T + 999 * f }}
  END {{ print a, b }}'
"""


def measure_bwe(script: str, **environment: str) -> Timing:
    return measure_script(script, temp_directory, args.threads, ROOT=str(ROOT), **environment)


def measure_kaldi(script: str) -> Timing:
    search_path = Kaldi(ROOT / ".kaldi").search_path
    return measure_script(script, temp_directory, args.threads, PATH=search_path, LC_ALL="C")


def require_agreement(name: str, value: float, min_value: float) -> str:
    if not value >= min_value:
        raise SystemExit(f"the outputs disagree: {name} is {value:.5f}, below {min_value}")
    return f"{name} {value:.4f}"


def require_ark_agreement(bwe_ark: str, kaldi_ark: str, min_correlation: float) -> str:
    """Check and format the median per-clip correlation of two arks, less the global mean."""
    actual, reference = (
        {key: x for key, _, x in read_ark(temp_directory / ark)} for ark in (bwe_ark, kaldi_ark)
    )
    common_fraction = len(actual.keys() & reference.keys()) / len(actual)
    require_agreement("the fraction of clips in both arks", common_fraction, 1)
    mean, correlations = np.vstack(list(actual.values())).mean(axis=0), []
    for key in actual:
        length = min(len(actual[key]), len(reference[key]))
        centred = [(ark[key][:length] - mean).ravel() for ark in (actual, reference)]
        correlations.append(np.corrcoef(centred)[0, 1])
    return require_agreement("r", float(np.median(correlations)), min_correlation)


def build_feature_script(data_dir: str, options: str = "", compress: bool = True) -> str:
    return (
        f"compute-mfcc-feats --config=conf/mfcc.conf {options} scp,p:{data_dir}/wav.scp ark:- | "
        f"copy-feats --compress={str(compress).lower()} ark:- ark,scp:k.feats,k.feats.scp\n"
        "compute-vad --config=conf/vad.conf scp:k.feats.scp ark,scp:k.vad,k.vad.scp\n"
    )


SELECT_SPEECH_COMMAND = commands.build_speech_frames_command(
    Normaliser(), "scp:k.feats.scp", "scp,s,cs:k.vad.scp"
)


def build_embedding_script(data_dir: str, output_path: str) -> str:
    network_command = commands.build_xvector_command(
        "model/final.raw", 25, 10000, f"ark:{output_path}"
    )
    return f"{build_feature_script(data_dir)}{SELECT_SPEECH_COMMAND} | {network_command}\n"


def read_recordings() -> dict[str, str]:
    return read_table(temp_directory / "wav/wav.scp")


def write_sox_data_dir() -> str:
    pipe = "sox -D {} -r 8000 -t wav - | sox -D -t wav - -r 16000 -t wav - |"
    pipes = {utt: pipe.format(path) for utt, path in read_recordings().items()}
    write_data_dir(temp_directory / "sox", pipes)
    return "sox"


def measure_embedding() -> Iterator[Row]:
    bwe_timing = measure_bwe("bwe embed --system model wav o")
    recipe_timing = measure_kaldi(build_embedding_script("wav", "k.ark"))
    agreement = require_ark_agreement("o/xvector.ark", "k.ark", 0.98)
    yield "`bwe embed`; Kaldi's recipe", bwe_timing, recipe_timing, agreement
    batched_timing = measure_kaldi(
        f"{build_feature_script('wav', '--dither=0', compress=False)}{SELECT_SPEECH_COMMAND} | "
        "nnet3-xvector-compute-batched model/final.raw ark:- ark:k.ark"
    )
    agreement = require_ark_agreement("o/xvector.ark", "k.ark", 0.7)
    yield "The same; batched, no dither", bwe_timing, batched_timing, agreement
    frame_count = sum(int(x.sum()) - 14 for _, _, x in read_ark(temp_directory / "feats/vad.ark"))
    layers = Nnet3.read(temp_directory / "model/final.raw").components
    layer_sizes = [layers[f"tdnn{n}.affine"].fields["LinearParams"].size for n in range(1, 6)]
    direct_gflop = 2 * sum(layer_sizes) * frame_count / 1e9
    actual_gflop = direct_gflop - sum(layer_sizes[1:3]) * frame_count / 1e9
    print(f"Network cost: {direct_gflop:.0f} GFLOP as direct products", end="; ")
    print(f"{actual_gflop:.0f} as computed")
    print(measure_bwe('python -c "$CODE"', CODE=NETWORK_SPEED_SCRIPT).stdout, end="")


NETWORK_SPEED_SCRIPT = """
import time, numpy as np
from pathlib import Path
from bwe.data.ark import read_ark
from bwe.jobs.process import retain_freed_memory
from bwe.models.load import load_extractor
retain_freed_memory()
def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start
square, extractor = np.ones((2048, 2048), np.float32), load_extractor(Path("model"))
peak = 2 * 2048**3 / min(measure_seconds(lambda: square @ square) for _ in range(5)) / 1e9
arks = zip(read_ark(Path("feats/feats.ark")), read_ark(Path("feats/vad.ark")))
clips = [extractor.front_end.normaliser(f)[v > 0] for (*_, f), (*_, v) in arks]
print(f"Network only: {measure_seconds(lambda: list(map(extractor.network, clips))):.2f} CPU s.",
      f"Peak throughput: {peak:.1f} GFLOP/s.")
"""


def measure_mfcc() -> Iterator[Row]:
    flac_paths = read_table(temp_directory / "flac/wav.scp")
    flac_pipes = {utt: f"sox -t flac {path} -t wav - |" for utt, path in flac_paths.items()}
    write_data_dir(temp_directory / "flac_pipes", flac_pipes)
    for bwe_data_dir, kaldi_data_dir in (("wav", "wav"), ("flac", "flac_pipes")):
        bwe_timing = measure_bwe(f"{FEATURES_COMMAND} {bwe_data_dir} o")
        kaldi_timing = measure_kaldi(build_feature_script(kaldi_data_dir))
        agreement = require_ark_agreement("o/feats.ark", "k.feats", 0.99)
        yield f"MFCC and VAD from {bwe_data_dir.upper()}", bwe_timing, kaldi_timing, agreement


def measure_extension() -> Iterator[Row]:
    kaldi_timing = measure_kaldi(build_feature_script(write_sox_data_dir()))
    for method in ("up", *DSP_METHODS):
        transforms = Narrow(), get_extender_class(method)()
        pipes = {utt: str(Pipe(path, transforms)) for utt, path in read_recordings().items()}
        write_data_dir(temp_directory / method, pipes)
        bwe_timing, agreement = measure_bwe(f"{FEATURES_COMMAND} {method} o"), "not compared"
        if method == "up":
            agreement = require_ark_agreement("o/feats.ark", "k.feats", 0.9)
        yield f"Features through `{method}`", bwe_timing, kaldi_timing, agreement


def measure_augmentation() -> Iterator[Row]:
    """Time augmentation with equal parts of reverberation, noise, music and babble, as in Kaldi."""
    babble_paths = [f"{temp_directory}/{path}" for path in read_recordings().values()]
    noise_paths = NoiseCorpus.from_directory(temp_directory).files
    noises = NoiseCorpus(noise_paths | {"babble": babble_paths})
    rng = np.random.default_rng(args.seed)
    bwe_pipes = {}
    kaldi_pipes = {}
    for index, (utt, path) in enumerate(read_recordings().items()):
        transforms = noises.sample_transforms(noises.distortions[index % 4], rng)
        if isinstance(transforms[0], Reverb):
            options = f"--impulse-response={transforms[0].file}"
        else:
            # Both bwe and Kaldi start each noise at offset 0, and loop it.
            transforms = mixes = tuple(Mix(s.file, s.snr) for s in transforms if isinstance(s, Mix))
            seconds = read_audio(temp_directory / path).duration_seconds
            additive_signals = ",".join(
                f"wav-reverberate --duration={seconds} {s.file} - |" for s in mixes
            )
            options = (
                f"--additive-signals='{additive_signals}' "
                f"--snrs={','.join(str(s.snr) for s in mixes)} "
                f"--start-times={','.join('0' * len(transforms))}"
            )
        bwe_pipes[utt] = str(Pipe(path, transforms))
        kaldi_pipes[utt] = f"wav-reverberate --shift-output=true {options} {path} - |"
    write_data_dir(temp_directory / "aug", bwe_pipes)
    write_data_dir(temp_directory / "aug_pipes", kaldi_pipes)
    timings = (
        measure_bwe(f"{FEATURES_COMMAND} aug o"),
        measure_kaldi(build_feature_script("aug_pipes")),
    )
    agreement = require_ark_agreement("o/feats.ark", "k.feats", 0.95)
    yield "Augmentation and features", *timings, agreement


def measure_training() -> Iterator[Row]:
    """Time training on the same number of chunks, with the same layers and a softmax output."""
    data, rng = DataDir.read(temp_directory / "feats"), np.random.default_rng(args.seed)
    labels = {speaker: index for index, speaker in enumerate(data.spk2utt)}
    chunk_count, voiced_counts = STEP_COUNT * BATCH_SIZE, data.count_voiced_frames()
    long_utts = [utt for utt, frame_count in voiced_counts.items() if frame_count > 400]
    ranges = (
        f"{utt} 0 0 {rng.integers(voiced_counts[utt] - CHUNK_FRAMES)} {CHUNK_FRAMES} "
        f"{labels[data.utt2spk[utt]]}"
        for utt in sorted(rng.choice(long_utts, chunk_count))
    )
    write_lines(temp_directory / "ranges", ranges)
    head_config, previous_node = [], "tdnn6.affine"
    for name, component_type, dimensions in (
        ("relu6", "RectifiedLinear", "dim=512"),
        ("norm6", "BatchNorm", "dim=512"),
        ("affine7", "NaturalGradientAffine", "input-dim=512 output-dim=512"),
        ("relu7", "RectifiedLinear", "dim=512"),
        ("norm7", "BatchNorm", "dim=512"),
        ("classes", "NaturalGradientAffine", f"input-dim=512 output-dim={len(labels)}"),
        ("softmax", "LogSoftmax", f"dim={len(labels)}"),
    ):
        head_config += [f"component name={name} type={component_type}Component {dimensions}"]
        head_config += [f"component-node name={name} component={name} input={previous_node}"]
        previous_node = name
    head_config += [f"output-node name=output input={previous_node}"]
    write_lines(temp_directory / "head.config", head_config)
    measure_kaldi(
        "nnet3-copy --binary=false model/final.raw - | "
        "sed 's/<TestMode> T/<TestMode> F/; s/1e-20/0.001/' | "
        "nnet3-init - head.config start.raw"
    )
    kaldi_timing = measure_kaldi(
        commands.build_speech_frames_command(
            Normaliser(), "scp:feats/feats.scp", "scp:feats/vad.scp"
        )
        + f" | nnet3-xvector-get-egs --num-pdfs={len(labels)} ranges ark:- ark:k.egs\n"
        "nnet3-shuffle-egs ark:k.egs ark:- | "
        f"nnet3-merge-egs --minibatch-size={BATCH_SIZE} ark:- ark:- | "
        "nnet3-train --use-gpu=no --momentum=0.5 --max-param-change=2 start.raw ark:- end.raw 2>&1"
    )
    trained_count = re.findall(r"Overall average objective.* over ([\d.]+)", kaldi_timing.stdout)[0]
    require_agreement("the fraction of chunks trained on", float(trained_count) / chunk_count, 1)
    for stride, label in ((3, "Training, as in `conf/full`"), (1, "The same, pooling every frame")):
        script = f'python -c "$TRAIN" {STEP_COUNT} {stride} trained'
        timings = measure_bwe(script, TRAIN=inputs.TRAIN_SCRIPT), kaldi_timing
        speeds = (f"{chunk_count * CHUNK_FRAMES / timing.cpu_seconds:,.0f}" for timing in timings)
        yield label, *timings, f"{' and '.join(speeds)} frames/s"


def measure_backend() -> Iterator[Row]:
    if not (temp_directory / "many").exists():
        inputs.write_embeddings(temp_directory / "many", 5000, 40, args.seed)
    measure_bwe("rm -rf o.plda k.plda; mkdir k.plda")
    bwe_timing = measure_bwe(
        "bwe train-backend --config conf/full/backend.conf many many/utt2spk o.plda"
    )
    kaldi_timing = measure_kaldi(
        commands.build_backend_training_command("scp:many/xvector.scp", "many", 128, "k.plda")
    )
    embeddings = read_embeddings(temp_directory / "many/xvector.scp")[1][:400]
    pairs = np.triu_indices(400, 1)
    scores = [
        Backend.read(temp_directory / n).score(embeddings, embeddings, pairs)
        for n in ("o.plda", "k.plda")
    ]
    agreement = require_agreement("r", np.corrcoef(scores)[0, 1], 0.98)
    yield "LDA and PLDA, 200,000 embeddings", bwe_timing, kaldi_timing, agreement


def measure_scoring() -> Iterator[Row]:
    if not (temp_directory / "tried").exists():
        inputs.write_trials(temp_directory / "tried", 720_000, args.seed)
        inputs.write_embeddings(temp_directory / "some", 1000, 10, args.seed + 1)
        measure_bwe("bwe train-backend --config conf/full/backend.conf some some/utt2spk some")
    bwe_timing = measure_bwe("bwe score --system some tried/trials tried o.scores")
    sides = ("scp:tried/xvector.scp",) * 2
    kaldi_timing = measure_kaldi(
        commands.build_scoring_command(
            "some", sides, "\"cut -d' ' -f1,2 tried/trials |\"", "k.scores"
        )
        + METRICS_SCRIPT.format(scores="k.scores", trials="tried/trials")
    )
    trials = read_trials(temp_directory / "tried/trials")
    scores = [read_scores(temp_directory / name, trials) for name in ("o.scores", "k.scores")]
    value_by_label = dict(line.rsplit(maxsplit=1) for line in bwe_timing.stdout.splitlines())
    bwe_metrics = [value_by_label[label] for label in DETECTION_LABELS.values()]
    differences = np.ptp(np.array([bwe_metrics, kaldi_timing.stdout.split()], float), axis=0)
    require_agreement("the agreement of EER and minDCF to 0.02", differences.max() <= 0.02, 1)
    agreement = require_agreement("r", np.corrcoef(scores)[0, 1], 0.9999)
    yield "Scores, EER and minDCF, 720,000 trials", bwe_timing, kaldi_timing, agreement


def measure_nine_eers() -> Iterator[Row]:
    write_lines(temp_directory / "nine/bwe.conf", [f"--method={','.join(DSP_METHODS)}"])
    write_lines(temp_directory / "nine/recipe.conf", ["--cosine=false", "--recentre=false"])
    shutil.rmtree(temp_directory / "work", ignore_errors=True)
    bwe_timing = measure_bwe(
        '"$ROOT/run.sh" --corpus corpus --extractor model --conf-dir nine --work-dir work '
        f"--stop-stage 7 --nj {args.threads}"
    )
    views, trials_path = ("up", *DSP_METHODS), "work/data/eval/trials"
    script = build_embedding_script("wav", "k.org") + "".join(
        build_embedding_script(write_sox_data_dir(), f"k.{v}") for v in views
    )
    for sides in [(v, v) for v in ("org", *views)] + [("org", v) for v in views]:
        output_path = "k.{}.{}".format(*sides)
        pairs = f"\"cut -d' ' -f1,2 {trials_path} |\""
        script += commands.build_scoring_command(
            "model", (f"ark:k.{sides[0]}", f"ark:k.{sides[1]}"), pairs, output_path
        )
        script += METRICS_SCRIPT.format(scores=output_path, trials=trials_path)
    kaldi_timing, trials = measure_kaldi(script), read_trials(temp_directory / trials_path)
    correlations = []
    for condition, kaldi_path in {"J": "k.org.org", "A": "k.up.up", "E": "k.org.up"}.items():
        paths = f"work/exp/scores/{condition}/eval.scores", kaldi_path
        scores = [read_scores(temp_directory / path, trials) for path in paths]
        correlations.append(np.corrcoef(scores)[0, 1])
    agreement = require_agreement("r", min(correlations), 0.95)
    yield "Audio to nine EERs", bwe_timing, kaldi_timing, agreement


BENCHMARKS = {
    "embed": measure_embedding,
    "mfcc": measure_mfcc,
    "extended": measure_extension,
    "augmented": measure_augmentation,
    "training": measure_training,
    "backend": measure_backend,
    "scoring": measure_scoring,
    "nine_eers": measure_nine_eers,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path, help="directory of eval/, dev/, noise/, music/ and rirs/")
parser.add_argument("--hours", type=float, default=1, help="hours of audio (default: 1)")
parser.add_argument("--seed", type=int, default=1, help="seed of the inputs (default: 1)")
parser.add_argument("--threads", type=int, default=1, help="thread count (default: 1)")
parser.add_argument(
    "--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="benchmarks (default: all)"
)
parser.add_argument(
    "--scratch", type=Path, help="directory that caches the inputs (default: a temporary one)"
)
args = parser.parse_args()

install_kaldi(ROOT / ".kaldi")
with tempfile.TemporaryDirectory() as temp_name:
    temp_directory = (args.scratch or Path(temp_name)).absolute()
    if not (temp_directory / "model/plda").exists():
        inputs.write_recordings(args.corpus, temp_directory, args.hours, args.seed)
        inputs.train_model(temp_directory)
    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name, clip_count = cpu_match and cpu_match[1], len(read_recordings())
    print(f"{cpu_name}, {args.threads} thread(s), {clip_count} clips, {time.ctime()}")
    print("| Task | bwe, CPU s | Kaldi, CPU s | CPU ratio | Wall-time ratio | Agreement |")
    for name in args.only:
        for label, bwe_timing, kaldi_timing, agreement in BENCHMARKS[name]():
            print(
                f"| {label} | {bwe_timing.cpu_seconds:.2f} | {kaldi_timing.cpu_seconds:.1f} | "
                f"{kaldi_timing.cpu_seconds / bwe_timing.cpu_seconds:.1f} | "
                f"{kaldi_timing.wall_seconds / bwe_timing.wall_seconds:.1f} | {agreement} |",
                flush=True,
            )
