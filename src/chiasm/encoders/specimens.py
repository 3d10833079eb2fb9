"""Photos and texts on which towers are tried in int8. They are fixed, so that no answer depends on which data
a model happened to meet first."""

import numpy as np
from PIL import Image

from chiasm.data.scenes import draw_scene, invent_scene

TEXTS = (
    "A man in a red coat walks his dog along the beach at sunset.",
    "Two children are jumping into a lake from a wooden pier.",
    "a photo of a cat",
    "bicycle",
    "Blue cotton shirt for women, size M, slim fit",
    "Stainless steel watch, 42 mm, with a leather strap",
    "一个小女孩在公园里荡秋千",
    "厨房的桌子上有一碗面条",
    "Zwei Kinder spielen im Schnee.",
    "¿Cuántas personas están sentadas a la mesa?",
)


def photos() -> list[Image.Image]:
    """The two photos that come with scikit-learn, parts of them, and drawings."""
    from sklearn.datasets import load_sample_images

    temple, flower = (Image.fromarray(pixels) for pixels in load_sample_images().images)
    rng = np.random.default_rng(0)
    drawings = [draw_scene(invent_scene(rng), rng) for _ in range(2)]
    return [temple, temple.crop((40, 20, 400, 380)), flower, flower.crop((200, 100, 640, 427)), *drawings]
