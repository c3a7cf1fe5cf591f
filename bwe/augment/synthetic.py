"""Generated impulse responses, noise and music, for a corpus that has few or none."""

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio


def generate_room(seed: int) -> Audio:
    """Return a direct path and a noise tail that falls 60 dB in 0.15–0.7 s."""
    rng = np.random.default_rng([0, seed])
    length = int(rng.uniform(0.15, 0.7) * WIDEBAND_RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (rng.uniform(-12, 3) / 20) / np.linalg.norm(response)
    response[0] = 1
    return Audio((0.9 * response).astype(np.float32), WIDEBAND_RATE)


def generate_noise(seed: int) -> Audio:
    """Return five seconds of noise with a random spectrum and a slowly varying level."""
    rng = np.random.default_rng([1, seed])
    length = 5 * WIDEBAND_RATE

    def sample_gain_curve(knot_count: int, std_db: float, size: int) -> np.ndarray:
        levels_db = rng.normal(0, std_db, knot_count)
        positions = np.linspace(0, knot_count - 1, size)
        return 10 ** (np.interp(positions, range(knot_count), levels_db) / 20)

    spectrum = np.fft.rfft(rng.standard_normal(length))
    bin_count = len(spectrum)
    spectrum *= sample_gain_curve(10, 5, bin_count) * np.linspace(1, 40, bin_count) ** -rng.random()
    samples = np.fft.irfft(spectrum) * sample_gain_curve(20, rng.uniform(0, 6), length)
    return Audio((0.5 * samples / abs(samples).max()).astype(np.float32), WIDEBAND_RATE)


def generate_music(rng: np.random.Generator, length: int) -> np.ndarray:
    """Return `length` samples of instruments with random timbres, playing notes on one beat."""
    time, beat = np.arange(length) / WIDEBAND_RATE + rng.random(), rng.uniform(0.08, 0.3)
    samples = np.zeros(length)
    for _ in range(rng.integers(1, 7)):
        notes, note_time = np.divmod(time, beat * rng.choice([1, 2, 4, 8]))
        min_hz = 2 ** rng.uniform(5.7, 9.7)  # The notes span an octave.
        pitch_hz = min_hz * 2 ** (rng.integers(13, size=int(notes[-1]) + 1) / 12)[notes.astype(int)]
        pitch_hz *= 1 + rng.choice([0, 0, 0.008]) * np.sin(rng.uniform(28, 42) * time)
        orders = np.arange(1, min(WIDEBAND_RATE / 4 / min_hz, 40))
        partials = orders ** -rng.uniform(0.3, 2.2) * rng.lognormal(0, 0.8, len(orders))
        period = np.fft.irfft(np.append(0, partials * np.exp(7j * rng.random(len(orders)))), 4096)
        is_drum = rng.random() < 0.12
        instrument = period[(np.cumsum(pitch_hz) * (4096 / WIDEBAND_RATE)).astype(int) % 4096]
        instrument = rng.standard_normal(length) if is_drum else instrument
        decay = rng.uniform(15, 60) if is_drum else rng.choice([0, 3, 10])
        attack = np.minimum(note_time / rng.choice([0.003, 0.03]), 1)
        instrument *= attack * np.exp(-decay * note_time)
        samples += instrument * (rng.lognormal(0, 0.6) / (instrument.std() + 1e-12))
    return samples.astype(np.float32)


GENERATORS = {"reverb": generate_room, "noise": generate_noise}
