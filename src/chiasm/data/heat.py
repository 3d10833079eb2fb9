"""Weights on patches or regions, painted over a photo."""

import numpy as np
from PIL import Image

from chiasm.errors import DataError

_CELLS = 128  # along each side; the map is smooth, so it enlarges well
_MOST_BLUR = 0.045  # of a side
# Red, green, blue and opacity, from cold to hot. It only gets lighter, so it reads without colour vision.
_RAMP = np.array(
    [(12, 8, 48, 140), (96, 24, 128, 120), (214, 56, 84, 125), (252, 142, 32, 140), (255, 240, 110, 150)]
)


def paint_heat(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """`heat` is [N, 5]: x1, y1, x2, y2 in fractions of the image, and a weight."""
    if not (density := _density(np.asarray(heat, float))).any():
        return image
    level = Image.fromarray((255 * density / density.max()).astype(np.float32))
    level = level.resize(image.size, Image.Resampling.BILINEAR).convert("L")
    steps, stops = np.arange(256), np.linspace(0, 255, len(_RAMP))
    *colour, opacity = (level.point(np.interp(steps, stops, band).round().tolist()) for band in _RAMP.T)
    return Image.composite(Image.merge("RGB", colour), image, opacity)


def _density(heat: np.ndarray) -> np.ndarray:
    """[cells, cells] of weight per area, so that a large region does not outshine what lies in it."""
    if heat.ndim != 2 or heat.shape[1] != 5:
        raise DataError(f"A heat map needs rows of x1, y1, x2, y2 and a weight, not the shape {heat.shape}.")
    heat = heat[np.isfinite(heat).all(1) & (heat[:, 4] >= 0)]
    if not len(heat):
        return np.zeros((_CELLS, _CELLS))
    x1, y1, x2, y2 = heat[:, :4].clip(0, 1).T
    return (_spread(y1, y2).T * heat[:, 4]) @ _spread(x1, x2)


def _spread(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[N, cells]: how each token's weight is shared out along one axis."""
    middles, lengths = (starts + ends) / 2, np.maximum(ends - starts, 1 / _CELLS)
    edges = np.linspace(0, 1, _CELLS + 1)
    shares = np.diff(((edges - middles[:, None]) / lengths[:, None]).clip(-0.5, 0.5))
    # Enough to melt a grid's corners, but not to move a peak off its patch.
    sigma = min(0.45 * float(np.median(lengths)), _MOST_BLUR)
    blur = np.exp(-0.5 * ((edges[1:, None] - edges[1:]) / sigma) ** 2)
    return shares @ (blur / blur.sum(0))
