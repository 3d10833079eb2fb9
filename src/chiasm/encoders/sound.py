"""A sound as tokens: runs of log-mel frames, with SCALE's rate, window, hop and bands."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

RATE = 16_000

_WINDOW, _HOP, _BANDS = 1024, 256, 80
_FRAMES_IN_TOKEN = 6
_RANGE = 6.0  # Powers of ten below the peak. Further down lies only the noise of a codec or a resampler.
_SILENCE = 1e-4  # of full scale

WIDTH = _BANDS * _FRAMES_IN_TOKEN


def token_count(seconds: float) -> int:
    return math.ceil((1 + int(seconds * RATE) // _HOP) / _FRAMES_IN_TOKEN)


def sound_tokens(samples: np.ndarray) -> np.ndarray:
    """[samples] at `RATE` -> [tokens, WIDTH] from 0 to 1, the same at any volume. Silence has none."""
    if not len(samples) or np.abs(samples).max() < _SILENCE:
        return np.empty((0, WIDTH), np.float16)
    wave, window = torch.from_numpy(samples / np.abs(samples).max()), torch.hann_window(_WINDOW)
    spectra = torch.stft(wave, _WINDOW, _HOP, window=window, pad_mode="constant", return_complex=True)
    levels = (spectra.abs().square().T @ _mel_filters()).clamp(min=1e-20).log10()  # [frames, bands]
    levels = (1 + (levels - levels.max()) / _RANGE).clamp(min=0)
    return F.pad(levels, (0, 0, 0, -len(levels) % _FRAMES_IN_TOKEN)).reshape(-1, WIDTH).half().numpy()


@cache
def _mel_filters() -> Tensor:
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(_WINDOW // 2 + 1, _BANDS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters).float()
