"""Validation of decoded samples."""

import numpy as np
import pytest
import soundfile

from bwe.audio import read_audio
from bwe.errors import BweError


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e20])
def test_error_names_each_cause_of_an_invalid_sample(tmp_path, value):
    soundfile.write(tmp_path / "a.wav", [0.1, value, 0.1], 16000, "FLOAT")
    with pytest.raises(BweError, match=r"NaN, infinite or beyond ±4\.3e\+09"):
        read_audio(tmp_path / "a.wav")
