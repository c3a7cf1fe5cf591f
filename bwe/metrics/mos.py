"""Non-intrusive mean opinion score (MOS) prediction. Both predictors require the `mos` extra."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.errors import BweError

_MAX_SECONDS = 10


def _run_dnsmos(audio: Audio) -> dict[str, float]:
    from speechmos import dnsmos

    scores = dnsmos.run(audio.samples, audio.rate)
    dnsmos_keys = {"mos": "ovrl_mos", "signal": "sig_mos", "background": "bak_mos"}
    return {name: float(scores[key]) for name, key in dnsmos_keys.items()}


def _run_nisqa(audio: Audio) -> dict[str, float]:
    import torch
    from torchmetrics.functional.audio import nisqa

    if not (weights_path := Path(nisqa.NISQA_DIR, "nisqa.tar").expanduser()).is_file():
        raise BweError(
            f"{weights_path}: no such file; NISQA's weights are for non-commercial use, so "
            "download weights/nisqa.tar from github.com/gabrielmittag/NISQA manually"
        )
    scores = nisqa.non_intrusive_speech_quality_assessment(torch.tensor(audio.samples), audio.rate)
    names = "mos", "noisiness", "discontinuity", "coloration", "loudness"
    return dict(zip(names, scores.tolist(), strict=True))


PREDICTORS: dict[str, tuple[str, Callable[[Audio], dict[str, float]]]] = {
    "dnsmos": ("speechmos", _run_dnsmos),
    "nisqa": ("torchmetrics", _run_nisqa),
}


def is_installed(predictor: str) -> bool:
    return all(map(find_spec, (PREDICTORS[predictor][0], "librosa")))


def predict_mos(predictor: str, audio: Audio) -> dict[str, float]:
    """Return `mos` and the predictor's other dimensions, for the first 10 s."""
    samples = audio.resample(WIDEBAND_RATE).quantise().samples[: _MAX_SECONDS * WIDEBAND_RATE]
    return PREDICTORS[predictor][1](Audio(samples, WIDEBAND_RATE))
