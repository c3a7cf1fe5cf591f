"""Command lines of Kaldi's x-vector recipe. Paths must not contain shell metacharacters.

An rspecifier or wspecifier is Kaldi's name for an input or output table, such as scp:wav.scp.
"""

from bwe.features import EnergyVad, Mfcc, Normaliser
from bwe.util.options import to_args


def build_mfcc_command(settings: Mfcc, wav_rspecifier: str, wspecifier: str) -> str:
    return f"compute-mfcc-feats {' '.join(to_args(settings))} {wav_rspecifier} {wspecifier}"


def build_vad_command(settings: EnergyVad, feats_rspecifier: str, wspecifier: str) -> str:
    return f"compute-vad {' '.join(to_args(settings))} {feats_rspecifier} {wspecifier}"


def build_speech_frames_command(
    normaliser: Normaliser, feats_rspecifier: str, vad_rspecifier: str
) -> str:
    """Return a pipeline that writes the normalised speech frames to stdout."""
    deltas_command = ""
    if order := normaliser.delta_order:
        deltas_command = f"add-deltas --delta-order={order} {feats_rspecifier} ark:- | "
    cmvn_input = "ark:-" if order else feats_rspecifier
    return (
        f"{deltas_command}apply-cmvn-sliding --norm-vars=false --center=true "
        f"--cmn-window={normaliser.cmn_window} {cmvn_input} ark:- | "
        f"select-voiced-frames ark:- {vad_rspecifier} ark:-"
    )


def build_xvector_command(
    network_path: str, min_chunk: int, max_chunk: int, wspecifier: str, cache_capacity: int = 64
) -> str:
    """Return a command that embeds the output of `build_speech_frames_command`, read from stdin.

    `cache_capacity` is the number of chunk lengths for which the compiled network is cached.
    """
    return (
        f"nnet3-xvector-compute --use-gpu=no --cache-capacity={cache_capacity} "
        f"--min-chunk-size={min_chunk} --chunk-size={max_chunk} {network_path} ark:- {wspecifier}"
    )


def _build_normalised_rspecifier(rspecifier: str, mean_path: str, lda_path: str = "") -> str:
    lda_command = lda_path and f"transform-vec {lda_path} ark:- ark:- | "
    return (
        f'"ark:ivector-subtract-global-mean {mean_path} {rspecifier} ark:- | {lda_command}'
        'ivector-normalize-length ark:- ark:- |"'
    )


def build_backend_training_command(
    rspecifier: str, data_dir: str, lda_dim: int, output_directory: str
) -> str:
    """Return a script that writes mean.vec, transform.mat and plda to `output_directory`.

    `data_dir` must contain utt2spk and spk2utt.
    """
    mean_path, lda_path = f"{output_directory}/mean.vec", f"{output_directory}/transform.mat"
    return (
        f"ivector-mean {rspecifier} {mean_path}\n"
        f"ivector-compute-lda --total-covariance-factor=0 --dim={lda_dim} "
        f'"ark:ivector-subtract-global-mean {mean_path} {rspecifier} ark:- |" '
        f"ark:{data_dir}/utt2spk {lda_path}\n"
        f"ivector-compute-plda ark:{data_dir}/spk2utt "
        f"{_build_normalised_rspecifier(rspecifier, mean_path, lda_path)} {output_directory}/plda"
    )


def build_scoring_command(
    backend_directory: str,
    side_rspecifiers: tuple[str, str],
    pairs_path: str,
    output_path: str,
    *,
    num_utts_rspecifier: str = "",
    scorer: str = "plda",
    mean_paths: tuple[str, str] | None = None,
) -> str:
    """Return a command that scores the two-column trials in `pairs_path`.

    The keyword arguments correspond to those of `Backend.score`.
    """
    lda_path = f"{backend_directory}/transform.mat" if scorer == "plda" else ""
    side_mean_paths = mean_paths or (f"{backend_directory}/mean.vec",) * 2
    rspecifiers = " ".join(
        _build_normalised_rspecifier(side, mean_path, lda_path)
        for side, mean_path in zip(side_rspecifiers, side_mean_paths, strict=True)
    )
    if scorer == "cosine":
        return f"ivector-compute-dot-products {pairs_path} {rspecifiers} {output_path}"
    num_utts_option = num_utts_rspecifier and f"--num-utts={num_utts_rspecifier} "
    return (
        f"ivector-plda-scoring {num_utts_option}{backend_directory}/plda "
        f"{rspecifiers} {pairs_path} {output_path}"
    )
