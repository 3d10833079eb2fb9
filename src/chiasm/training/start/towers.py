"""A start from two towers, pretrained or random."""

from collections.abc import Sequence
from pathlib import Path

from chiasm.config import Settings
from chiasm.console import log
from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus, spread
from chiasm.encoders.extractor import Regions
from chiasm.encoders.patches import Checkpoint, TowerExtractor, TowersConfig
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.encoders.towers import PixelRules, TextRules, TowersShape
from chiasm.errors import SettingsError
from chiasm.models import MODELS
from chiasm.models.base import Architecture, Origin
from chiasm.models.network import Network
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS, RANDOM_TOWERS, TOWERS_PRESETS
from chiasm.nn.hardware import Hardware
from chiasm.runs.zero_shot import ZeroShot
from chiasm.tasks.base import Task
from chiasm.training.start.base import Start, refuse_foreign_text, texts_of

_PATCH = 16
_ROWS_TO_SPELL, _MOST_BYTES = 1000, 0.3


class FromTowers(Start):
    own_settings = ("towers", "unfreeze")

    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        if settings.model not in MODELS:  # A checkpoint in place of a run: it goes on as what it is.
            if settings.towers not in (None, settings.model):
                raise SettingsError(f"--model {settings.model} and --towers both name towers. Give one.")
            settings = settings.with_defaults(towers=settings.model)
        super().__init__(settings, rows, settings.model if settings.model in MODELS else ZeroShot.MODEL)
        self.preset = preset = TOWERS_PRESETS[settings.size or "small"]
        self.settings = settings.with_defaults(size="small", towers=preset.towers, dropout=preset.dropout)
        self.checkpoint = None
        if self.settings.towers == RANDOM_TOWERS:
            if settings.unfreeze is not None:
                raise SettingsError("--unfreeze is for pretrained --towers. Random ones train whole.")
            self.tokenizer = Tokenizer.learn(texts_of(rows, settings))
            self.config = TowersConfig(source=None, shape=self._random_shape(), unfrozen=None)
            return
        if settings.image_size is not None:
            raise SettingsError("Pretrained towers have their own --image-size. Choose other --towers.")
        self.settings = self.settings.with_defaults(unfreeze=0)
        self.checkpoint = Checkpoint(str(self.settings.towers), settings.unfreeze or 0)
        self.config, self.tokenizer = self.checkpoint.config, self.checkpoint.tokenizer
        advice = "Leave --towers out: the default ones are multilingual."
        refuse_foreign_text(self.tokenizer, rows, str(self.config.source), advice)
        if (
            settings.towers
            and self.tokenizer.byte_share(texts_of(spread(rows, _ROWS_TO_SPELL))) > _MOST_BYTES
        ):
            log.warning(f"{settings.towers} spells this text byte by byte, and will read it poorly. {advice}")
        if "fusion" not in MODELS[self.model].offers and settings.max_text_tokens is not None:
            raise SettingsError(
                f"These towers read {self.config.shape.words.length} tokens: no --max-text-tokens."
            )

    def extractor(self, folder: Path, hardware: Hardware) -> TowerExtractor:
        if self.checkpoint:
            return self.checkpoint.extractor(hardware, copied_to=folder)
        return TowerExtractor(self.config, folder, hardware)

    def architecture(self, photos: Sequence[Regions], clip_widths: dict[str, int]) -> Architecture:
        fusion = self.preset.fusion if "fusion" in MODELS[self.model].offers else None
        return Architecture.on_towers(self.config, self.tokenizer, fusion, self.settings)

    def load_weights(
        self, network: Network, aligned: bool, corpus: Corpus, photos: Sequence[Regions]
    ) -> None:
        extractor = corpus.store.extractor
        weights = extractor.top_weights() if self.checkpoint and isinstance(extractor, TowerExtractor) else {}
        network.to(network.hardware.device).body.start_from(Origin(weights, photos, corpus))

    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        for objective in task.objectives():
            objective.start_head(network, corpus, {})

    def _random_shape(self) -> TowersShape:
        stack, special = self.preset.random_towers, self.tokenizer.special
        return TowersShape(
            family="siglip",
            vision=stack,
            text=stack,
            vector_width=stack.width,
            pixels=PixelRules(size=self.settings.image_size or self.preset.image_size, patch=_PATCH),
            # With no habit of padding to keep, the text tower runs without.
            words=TextRules(
                vocabulary=self.tokenizer.size,
                length=self.settings.max_text_tokens or DEFAULT_TEXT_TOKENS,
                opening=(special.start,),
                closing=(special.end,),
                padding=None,
            ),
        )
