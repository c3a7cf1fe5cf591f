"""Measure each method's look-ahead: how early a change of the input affects the output.

Usage: python benchmarks/delay.py WIDEBAND_SPEECH_DIRECTORY

The input's sign is inverted from one sample onwards, which preserves its level and spectrum. The
look-ahead is the time before that sample at which the output difference first exceeds a threshold,
in dB relative to the speech RMS. Each cell is the median (maximum) over 40 clips.
"""

import sys
from pathlib import Path

import numpy as np

from bwe.audio import list_audio_paths, read_audio
from bwe.augment import Narrow
from bwe.extend import METHODS, extend

THRESHOLDS_DB = (-40, -60)

paths = list_audio_paths(Path(sys.argv[1]))
clips = [Narrow()(read_audio(path)).samples for path in paths[:: max(len(paths) // 40, 1)][:40]]
print("method", *(f"ms at {threshold} dB" for threshold in THRESHOLDS_DB), sep="\t")
for method in METHODS:
    look_aheads_ms = []
    for clip in clips:
        inversion_index = len(clip) // 4 + int(abs(clip[len(clip) // 4 :]).argmax())
        inverted_clip = np.concatenate([clip[:inversion_index], -clip[inversion_index:]])
        difference = abs(extend(inverted_clip, 8000, method) - extend(clip, 8000, method))
        onsets = [(difference / clip.std() > 10 ** (db / 20)).argmax() for db in THRESHOLDS_DB]
        look_aheads_ms.append([(2 * inversion_index - onset) / 16 for onset in onsets])
    cells = (f"{np.median(ms):.0f} ({max(ms):.0f})" for ms in np.transpose(look_aheads_ms))
    print(method, *cells, sep="\t")
