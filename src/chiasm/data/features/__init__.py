"""Region features that a detector has already stored, read one photo at a time."""

from chiasm.data.features.collection import FeatureFiles, open_features
from chiasm.data.features.keys import photo_key
from chiasm.data.features.records import StoredPhoto

__all__ = ["FeatureFiles", "StoredPhoto", "open_features", "photo_key"]
