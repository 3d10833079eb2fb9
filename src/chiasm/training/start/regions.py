"""A start from a text encoder, a detector and a backbone."""

from collections.abc import Sequence
from pathlib import Path

from chiasm.config import Settings
from chiasm.console import log
from chiasm.data.examples import Row
from chiasm.encoders import hub
from chiasm.encoders.bert import load_bert
from chiasm.encoders.corpus import Corpus, unknown_share
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.tokenizer import TOLERABLE_UNKNOWN_SHARE, Tokenizer
from chiasm.models import MODELS
from chiasm.models.base import Architecture, Origin
from chiasm.models.bert_based import BertBased
from chiasm.models.network import Network
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS, PRESETS, RANDOM_START, RANDOM_START_POSITIONS
from chiasm.nn.hardware import Hardware
from chiasm.objectives.writer import WRITER
from chiasm.tasks.base import Task
from chiasm.training.start.base import Start, refuse_foreign_text, texts_of
from chiasm.training.start.sight import SIGHT_SETTINGS, Sight

_ADVICE = "Choose a --text-encoder for its language, such as google-bert/bert-base-multilingual-cased."


class FromRegions(Start):
    own_settings = (
        *("text_encoder", "text_layers", "visual_layers", "features", "frozen_share"),
        *(name for name in SIGHT_SETTINGS if name != "image_size"),
    )

    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        super().__init__(settings, rows)
        model = MODELS[self.model]
        assert issubclass(model, BertBased)
        tagged = settings.with_defaults(tags=True) if "tags" in model.offers else settings
        self.sight = Sight(tagged, model, rows)
        self.require_inputs(self.sight.settings, classes=self.sight.settings.visuals in (None, "regions"))
        preset = PRESETS[settings.size or "small"]
        source, self.text = settings.text_encoder or preset.text_encoder, None
        if source is None:
            self.tokenizer = Tokenizer.learn(
                [*texts_of(rows, settings), *(tag for row in rows for tag in row.example.tags)]
            )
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
        self.settings = self.sight.settings.with_defaults(
            size="small", text_encoder=source, dropout=preset.dropout
        )

    def extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        return self.sight.extractor(folder, hardware)

    def architecture(self, photos: Sequence[Regions], clip_widths: dict[str, int]) -> Architecture:
        text = self.text
        positions = len(text.weights["positions.weight"]) if text else RANDOM_START_POSITIONS
        return Architecture(
            stack=text.stack if text else RANDOM_START,
            vocabulary=len(text.weights["words.weight"]) if text else self.tokenizer.size,
            positions=positions,
            special=self.tokenizer.special,
            max_text_tokens=self.settings.max_text_tokens or min(DEFAULT_TEXT_TOKENS, positions),
            dropout=self.settings.dropout or 0.0,
            text_layers=self.settings.text_layers or 0,
            visual_layers=self.settings.visual_layers or 0,
            **self.sight.architecture(photos, clip_widths),
        )

    def load_weights(
        self, network: Network, aligned: bool, corpus: Corpus, photos: Sequence[Regions]
    ) -> None:
        plain, weights = self.settings.plain_start, self.text.weights if self.text else {}
        network.body.start_from(Origin(weights, photos, corpus, aligned and not plain, plain, self.sight.cnn))

    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        for objective in task.objectives():
            if self.text or objective.head == WRITER:  # Random layers give other heads nothing to fit to.
                objective.start_head(network, corpus, self.text.word_head if self.text else {})


def _fetch_text_encoder(source: str) -> tuple[Path, Tokenizer]:
    folder = hub.fetch(source, "text encoder")[0].parent
    return folder, Tokenizer.pretrained(folder, source)
