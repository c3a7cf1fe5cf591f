"""STFT parameters of `neural`."""

FRAME_SIZE, HOP_SIZE = 480, 160  # 30 ms every 10 ms at 16 kHz; a bin is 33⅓ Hz.
LOW_BIN_COUNT = 121  # 0–4 kHz, the network's input.
FIRST_HIGH_BIN = 105  # 3.5 kHz, where the high band starts.
HIGH_BIN_COUNT = FRAME_SIZE // 2 + 1 - FIRST_HIGH_BIN
