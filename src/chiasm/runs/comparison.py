"""A run's result beside its start, and beside what a part of the model or of the input would give."""

from collections.abc import Mapping
from typing import Any

_TITLES = {
    "start": "Start",
    "validation": "Result",
    "vectors_only": "Vectors only",
    "text_only": "Text only",
    "table_only": "Table only",
    "image_only": "Image only",
    "video_only": "Video only",
    "audio_only": "Audio only",
}
# In points of accuracy.
_NEARLY_AS_GOOD, _CLEARLY_BETTER = 3.0, 3.0


def comparison(metrics: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Validation scores under their titles, from the content of `metrics.json`."""
    return {title: metrics[key] for key, title in _TITLES.items() if key in metrics}


def leak_note(metrics: Mapping[str, Any]) -> str | None:
    if "text_only" not in metrics or "image_only" not in metrics:
        return None
    whole, text, image = (metrics[key]["accuracy"] for key in ("validation", "text_only", "image_only"))
    if text < whole - _NEARLY_AS_GOOD or text < image + _CLEARLY_BETTER:
        return None
    return (
        f"The text alone gives an accuracy of {text:.1f}, and the image alone {image:.1f}. If the text "
        "states the label, as product titles often do, expect less on rows whose text does not."
    )
