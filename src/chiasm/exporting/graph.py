"""A run as one module of tensors in and tensors out: what is traced."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.patches import TowerExtractor
from chiasm.encoders.regions import RegionExtractor
from chiasm.encoders.stored import StoredExtractor
from chiasm.exporting import ports
from chiasm.exporting.fusion import Rows, fuse
from chiasm.exporting.padding import Padded
from chiasm.exporting.regions import Photos, RegionFinder
from chiasm.exporting.request import Request
from chiasm.exporting.towers import PhotoTower, Reading, WordTower, with_padded_bags
from chiasm.models.bert_based import BertBased
from chiasm.models.space import Vectors
from chiasm.models.tower_space import TowerSpace
from chiasm.objectives.labels import SummaryLabels, VectorLabels
from chiasm.objectives.match import Match, match_scores
from chiasm.objectives.popularity import popularity_of
from chiasm.tasks.classify import Classify


class Graph(nn.Module):
    """It has only the inputs that the run was trained on, and only the branches that its blend weighs."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.network = request, request.run.model
        extractor, body, blend = request.run.extractor, self.network.body, self.network.blend
        # Numbers and choices are read now: within a trace, no tensor's value is known.
        self.of_towers, self.of_fusion = float(blend.towers), float(blend.fusion)
        task, popularity = request.task, popularity_of(self.network)
        self.offsets = (
            task.offsets(self.network).tolist() if isinstance(task, Classify) else float(blend.shift)
        )
        self.handicap = popularity.frozen() if popularity and popularity.weight else None
        self.photo_tower = self.word_tower = self.finder = None
        if isinstance(extractor, TowerExtractor):
            assert isinstance(body.space, TowerSpace)
            self.photo_tower = PhotoTower(body.space, extractor) if request.reads_photos else None
            self.word_tower = WordTower(body.space, extractor) if request.reads_words else None
        elif isinstance(extractor, RegionExtractor) and request.reads_photos:
            assert isinstance(body, BertBased)
            self.finder = RegionFinder(extractor, body)
        # As submodules, their weights keep their names in the file.
        self.frozen = nn.ModuleList(t.frozen for t in (self.photo_tower, self.word_tower) if t and t.frozen)
        self.inputs = self._text_ports() | self._photo_ports()
        towers = {"image_vectors": self.photo_tower, "text_vectors": self.word_tower}
        self.outputs = ["chances", "logits", *(name for name, tower in towers.items() if tower)]
        self.outputs += self.finder.outputs if self.finder else []

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self.inputs, tensors, strict=True))
        text, context, joined, tags = (
            Padded(given[f"{name}_ids"], given[f"{name}_mask"] > 0) if f"{name}_ids" in given else None
            for name in ("text", "context", "joined", "tag")
        )
        batch = next(given[name].shape[0] for name, port in self.inputs.items() if port.axes[0] == "batch")
        nothing = torch.zeros(batch, 1, dtype=torch.long)
        index, text = given.get("photo_index", nothing - 1), text or Padded(nothing, nothing > 0)
        seen = self.photo_tower(given["pixels"]) if self.photo_tower else None
        read = self.word_tower(joined or text) if self.word_tower else None

        logits = torch.tensor(self.offsets)
        if self.of_towers:
            logits = logits + self.of_towers * self._by_towers(seen, index, read, joined or text)
        if self.of_fusion:
            rows = Rows(text, context, tags, self._photos(given, seen), index)
            logits = logits + self.of_fusion * self._by_fusion(rows, read)
        chances = logits.softmax(1) if self.request.is_exclusive else logits.sigmoid()
        vectors = [each.vectors for each in (seen, read) if each]
        return [chances, logits, *vectors, *(self.finder(given["photo"]) if self.finder else ())]

    def _by_towers(self, seen: Reading | None, index: Tensor, read: Reading | None, words: Any) -> Tensor:
        space = self.network.body.space
        absent = torch.zeros(index.shape[0], space.width)
        texts = read.vectors if read else absent
        photos = F.normalize((seen.vectors[index] * (index >= 0)[..., None]).sum(1)) if seen else absent
        if isinstance(self.request.task, Classify):
            probe = with_padded_bags(self.network.heads[VectorLabels.head])
            return probe.forward(Vectors(texts, photos, words))
        return space.logits((texts * photos).sum(1) - (self.handicap(photos) if self.handicap else 0))

    def _by_fusion(self, rows: Rows, read: Reading | None) -> Tensor:
        if read and self.word_tower and (frozen := self.word_tower.frozen):
            rows = replace(rows, text_summaries=read.stored, word_table=frozen.embedding.words.weight)
        encoded, heads = fuse(self.network.fusion, rows), self.network.heads
        if isinstance(self.request.task, Classify):
            return heads[SummaryLabels.head](encoded)
        return match_scores(heads[Match.head](encoded))

    def _photos(self, given: dict[str, Tensor], seen: Reading | None) -> Photos:
        extractor = self.request.run.extractor
        if self.photo_tower and seen:
            boxes = self.photo_tower.boxes(seen.stored, given.get("photo_sizes"))
            return Photos(seen.stored, boxes, Padded.whole(seen.stored).mask)
        if not self.request.reads_photos:  # One that no row shows.
            width = self.network.body.architecture.feature_width
            return Photos(torch.zeros(1, 1, width), torch.zeros(1, 1, 4), torch.zeros(1, 1, dtype=torch.bool))
        features, mask = given["region_features"], given["region_mask"] > 0
        if isinstance(extractor, StoredExtractor):
            return Photos.stored(extractor.config, features, given.get("region_boxes"), mask)
        return Photos(features, given["region_boxes"], mask)

    def _text_ports(self) -> dict[str, ports.Port]:
        request, found = self.request, dict[str, ports.Port]()
        if request.reads_context and self.word_tower:
            found |= ports.text_ports("joined", 'the text and the context, with ". " between them')
        if request.reads_words and (self.of_fusion or not found):
            found |= ports.text_ports("text", "the text")
        if request.reads_context and self.of_fusion:
            form = "name value name value" if request.table_is_modality else "name: value; name: value"
            found |= ports.text_ports(
                "context", f'the context: a table\'s fields as "{form}", then any other'
            )
        if request.reads_photos and request.run.extractor.gives_tags:
            found |= ports.text_ports("tag", "the tags of a row's photos, with spaces between them")
        return found

    def _photo_ports(self) -> dict[str, ports.Port]:
        if not self.request.reads_photos:
            return {}
        extractor, found = self.request.run.extractor, {"photo_index": ports.PHOTO_INDEX}
        if self.photo_tower:
            rules = self.photo_tower.rules
            found = {"pixels": ports.pixels_port(rules.size)} | found
            places_patches = self.of_fusion and rules.fit == "crop"
            return found | ({"photo_sizes": ports.PHOTO_SIZES} if places_patches else {})
        made_by = "the regions file" if self.finder else extractor.config.made_by
        found["region_features"] = ports.features_port(self.network.body.architecture.feature_width, made_by)
        found |= {"region_boxes": ports.REGION_BOXES} if extractor.knows_places else {}
        return found | {"region_mask": ports.REGION_MASK} | ({"photo": ports.PHOTO} if self.finder else {})
