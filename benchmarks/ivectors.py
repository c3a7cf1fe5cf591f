"""Time i-vector training in bwe and in Kaldi (diagonal UBM), with equal features and model size.

Usage: python benchmarks/ivectors.py WORK_DIR [CLIP_COUNT], where WORK_DIR has completed stage 3.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import ROOT, measure_script

from bwe.backend import Backend, BackendSettings
from bwe.data import read_table
from bwe.data.ark import ArkWriter, read_ark, read_array
from bwe.embed.networks.ivector import IVector, truncate_cepstra
from bwe.embed.settings import IVectorSettings
from bwe.features import Normaliser
from bwe.kaldi import Kaldi
from bwe.metrics import evaluate
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.recipe.report.results import format_interval

work_dir, settings = Path(sys.argv[1]), IVectorSettings()
BWE_SCRIPT = """
import numpy as np
from pathlib import Path
from bwe.data.ark import read_ark
from bwe.embed.networks.ivector import compute_baum_welch_stats
from bwe.embed.networks.ubm import Ubm
from bwe.embed.settings import IVectorSettings
from bwe.embed.training.ivector import train_total_variability
from bwe.jobs.process import retain_freed_memory
retain_freed_memory()
settings, clips = IVectorSettings(), [x for *_, x in read_ark(Path("train"))]
frames = np.random.default_rng(0).permutation(np.vstack(clips))[: settings.ubm_frames]
ubm = Ubm.fit(frames, settings.components, settings.ubm_passes)
stats = np.stack([compute_baum_welch_stats(ubm, clip) for clip in clips])
batches = np.split(stats, range(256, len(stats), 256))
np.savez("bwe", matrix=train_total_variability(ubm, lambda: batches, settings), **ubm.arrays)
"""
POSTERIORS_COMMAND = "gmm-global-get-post --n=20 --min-post=0.025 ubm ark:{0} ark:{0}.post\n"
KALDI_SCRIPT = f"""
gmm-global-init-from-feats --num-threads=1 --num-gauss={settings.components} \\
  --num-gauss-init={settings.components // 2} --num-frames={settings.ubm_frames} \\
  --num-iters={settings.ubm_passes} ark:train ubm
gmm-global-to-fgmm ubm - |
  ivector-extractor-init --ivector-dim={settings.dim} --use-weights=false - ie
{POSTERIORS_COMMAND.format("train")}
for _ in $(seq {settings.passes}); do
  ivector-extractor-acc-stats --num-threads=1 ie ark:train ark:train.post acc
  ivector-extractor-est --num-threads=1 ie acc ie
done
"""

with tempfile.TemporaryDirectory() as temp_name:
    temp_directory, kaldi_path = Path(temp_name), Kaldi(ROOT / ".kaldi").search_path
    utt2spk = read_table(work_dir / "data/train_aug/utt2spk")
    train_utts = sorted(random.Random(0).sample(list(utt2spk), int([*sys.argv, "2000"][2])))
    for split_name, data, utts in (("train", "train_aug", train_utts), ("eval", "eval", None)):
        feats, vad = (read_table(work_dir / "data" / data / f"{n}.scp") for n in ("feats", "vad"))
        with (temp_directory / split_name).open("wb") as file:
            for utt in utts or feats:
                normalised = Normaliser(settings.delta_order)(read_array(feats[utt]))
                speech = normalised[read_array(vad[utt]) > 0]
                frames = truncate_cepstra(speech, 1 + settings.delta_order, settings.num_ceps)
                ArkWriter(file, temp_directory).write(utt, frames)
    timings = {
        "bwe": measure_script('python -c "$CODE"', temp_directory, CODE=BWE_SCRIPT),
        "kaldi": measure_script(KALDI_SCRIPT, temp_directory, PATH=kaldi_path),
    }
    extract_script = "".join(
        f"ivector-extract ie ark:{p} ark:{p}.post ark:{p}.out\n" for p in ("train", "eval")
    )
    measure_script(
        POSTERIORS_COMMAND.format("eval") + extract_script, temp_directory, PATH=kaldi_path
    )
    model = IVector.from_state(np.load(temp_directory / "bwe.npz"), 1)
    eval_set = TrialSet(work_dir, "eval")
    for implementation, timing in timings.items():
        suffix, extract = ("", model) if implementation == "bwe" else (".out", np.asarray)
        train_ivectors, eval_ivectors = (
            np.array([extract(x) for *_, x in read_ark(temp_directory / f"{split}{suffix}")])
            for split in ("train", "eval")
        )
        speakers = [utt2spk[utt] for utt in train_utts]
        backend = Backend.fit(train_ivectors, speakers, BackendSettings())
        enrolments = eval_set.index.average_enrolments(eval_ivectors)
        scores = backend.score(enrolments, eval_ivectors, eval_set.index.pairs)
        eer = format_interval(evaluate(eval_set.trials, scores).to_summary(), "eer")
        print(f"{implementation}: {timing}; EER {eer}")
    ratio = timings["kaldi"].cpu_seconds / timings["bwe"].cpu_seconds
    print(f"Kaldi takes {ratio:.1f} times as long")
