"""A start from a text encoder, a detector and a backbone."""

from collections.abc import Sequence
from pathlib import Path

from chiasm.config import Settings
from chiasm.console import log
from chiasm.data.rows import Row
from chiasm.encoders import hub
from chiasm.encoders.bert import load_bert
from chiasm.encoders.corpus import Corpus, unknown_share
from chiasm.encoders.extractor import Regions
from chiasm.encoders.regions import RegionExtractor, RegionsConfig
from chiasm.encoders.tokenizer import TOLERABLE_UNKNOWN_SHARE, Tokenizer
from chiasm.errors import SettingsError
from chiasm.models.base import Architecture, Origin
from chiasm.models.network import Network
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS, PRESETS, RANDOM_START, RANDOM_START_POSITIONS
from chiasm.nn.hardware import Hardware
from chiasm.tasks.base import Task
from chiasm.training.start.base import Start, refuse_foreign_text, texts_of

_MIN_REGIONS, _MAX_REGIONS = 10, 36
_ADVICE = "Choose a --text-encoder for its language, such as google-bert/bert-base-multilingual-cased."


class FromRegions(Start):
    own_settings = ("text_encoder", "detector", "backbone", "min_regions", "max_regions")

    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        super().__init__(settings, rows)
        preset = PRESETS[settings.size or "small"]
        source, self.text = settings.text_encoder or preset.text_encoder, None
        if source is None:
            self.tokenizer = Tokenizer.learn(texts_of(rows))
        else:
            folder, self.tokenizer = _fetch_text_encoder(source)
            unknown = unknown_share(self.tokenizer, rows)
            wider = None if settings.text_encoder else preset.multilingual_text_encoder
            if wider and unknown > TOLERABLE_UNKNOWN_SHARE:
                log.info(f"{source} cannot spell {unknown:.0%} of this text, so {wider} is used.")
                source = wider
                folder, self.tokenizer = _fetch_text_encoder(source)
            refuse_foreign_text(self.tokenizer, rows, source, _ADVICE)
            self.text = load_bert(folder, source)
        defaults = {name: getattr(preset, name) for name in ("detector", "backbone", "image_size", "dropout")}
        least = settings.min_regions or 0
        most = max(_MAX_REGIONS, least) if settings.max_regions is None else settings.max_regions
        if least > most:
            raise SettingsError("--min-regions cannot be above --max-regions.")
        self.settings = settings.with_defaults(
            size="small",
            text_encoder=source,
            min_regions=min(_MIN_REGIONS, most),
            max_regions=most,
            **defaults,
        )

    def extractor(self, folder: Path, hardware: Hardware) -> RegionExtractor:
        config = RegionsConfig(**self.settings.model_dump(include=set(RegionsConfig.model_fields)))
        return RegionExtractor.create(config, folder, hardware)

    def architecture(self, photos: Sequence[Regions]) -> Architecture:
        text = self.text
        positions = len(text.weights["positions.weight"]) if text else RANDOM_START_POSITIONS
        return Architecture(
            stack=text.stack if text else RANDOM_START,
            vocabulary=len(text.weights["words.weight"]) if text else self.tokenizer.size,
            positions=positions,
            special=self.tokenizer.special,
            max_text_tokens=self.settings.max_text_tokens or min(DEFAULT_TEXT_TOKENS, positions),
            feature_width=photos[0].features.shape[1] if photos else 1,
            dropout=self.settings.dropout or 0.0,
        )

    def load_weights(self, network: Network, task: Task, corpus: Corpus, photos: Sequence[Regions]) -> None:
        aligned = task.text_describes_photo and not self.settings.plain_start
        network.body.start_from(Origin(self.text.weights if self.text else {}, photos, corpus, aligned))

    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        if self.text:  # Layers that start at random give a head nothing to fit to.
            for objective in task.objectives():
                objective.start_head(network, corpus, self.text.word_head)


def _fetch_text_encoder(source: str) -> tuple[Path, Tokenizer]:
    folder = hub.fetch(source, "text encoder")[0].parent
    return folder, Tokenizer.pretrained(folder, source)
