"""Pre-training as a task: the chosen objectives, and gauges that need no downstream labels."""

from collections import Counter
from collections.abc import Sequence

from chiasm.config import Settings
from chiasm.data.columns import Needs
from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError, SettingsError, listing, suggest
from chiasm.models import MODELS
from chiasm.models.network import Network
from chiasm.objectives import OBJECTIVES
from chiasm.objectives.aligned_masks import AlignedMasks
from chiasm.objectives.base import FusionObjective, Objective
from chiasm.objectives.contrast import Contrast, GlobalContrast
from chiasm.objectives.masked_entries import MaskedEntries
from chiasm.objectives.masked_regions import MaskedRegions, RegionFeatures
from chiasm.objectives.masked_words import MaskedWords
from chiasm.objectives.match import Match, TwoCaptionMatch
from chiasm.objectives.word_patch import WordPatchAlignment
from chiasm.objectives.writing import Captioning
from chiasm.tasks import gauges
from chiasm.tasks.base import Assessment, Scores, Task
from chiasm.tasks.retrieval import Retrieval, require_variety


def check_objectives(names: Sequence[str]) -> None:
    for name in names or [""]:
        if name not in OBJECTIVES:
            raise SettingsError(f"Unknown objective {name!r}. {suggest(name, OBJECTIVES)}")
    kinds = Counter(OBJECTIVES[name].kind or name for name in names)
    if max(kinds.values()) > 1:
        raise SettingsError("Name each objective once, at most one kind of match, and one way to mask words.")
    if AlignedMasks.name in names and RegionFeatures.name in names:
        raise SettingsError(
            f"{AlignedMasks.name} guesses the regions' features already. Leave {RegionFeatures.name} out."
        )
    if WordPatchAlignment.name in names and not any(OBJECTIVES[name].head == Match.head for name in names):
        raise SettingsError(
            f"{WordPatchAlignment.name} needs the wrong pairs of match or hard-match. Add one."
        )


def require_fit(names: Sequence[str], model: str) -> None:
    for name in names:
        if (needs := OBJECTIVES[name].needs) not in MODELS[model].offers:
            fitting = [each for each, kind in OBJECTIVES.items() if kind.needs in MODELS[model].offers]
            raise SettingsError(
                f"{name} needs a model with {needs}. {model} can train on: {listing(fitting)}."
            )


def require_inputs(
    names: Sequence[str], *, regions: bool, classes: bool, tags: bool, dictionary: bool
) -> None:
    """A model may offer what its settings have then left out."""
    for name in names:
        objective = OBJECTIVES[name]
        hides_regions = issubclass(objective, MaskedRegions | AlignedMasks | MaskedEntries)
        lacks = {
            "more than one visual token, unlike --visuals pooled or --max-regions 0": hides_regions
            and not regions,
            f"a detector's classes, which these photos lack. Use {RegionFeatures.name}": not classes
            and objective.needs_classes,
            "tags, from a `tags` column or a detector, and without --no-tags": objective.needs == "tags"
            and not tags,
            "a dictionary, and --dictionary-size is 0": objective.needs == "a dictionary" and not dictionary,
        }
        if lacking := [what for what, is_lacking in lacks.items() if is_lacking]:
            raise SettingsError(f"{name} needs {lacking[0]}.")


class Pretraining(Task):
    name = "pretrain"
    needs = Needs(required=("image", "text"))
    predicts_as = Retrieval.name
    validation_note = (
        "Image gain is the perplexity of hidden words with another row's photo, divided by that with their "
        "own. At 1 the model ignores the picture. The checkpoint that does best over all objectives is kept."
    )
    text_describes_photo = True
    most_validation_rows = 2000

    @property
    def validation_passes(self) -> int:
        objectives = self.objectives()
        reranks = self._retrieves and any(each.head == Match.head for each in objectives)
        return (
            3 + any(each.learns_from == "image" for each in objectives) + self.settings.candidates * reranks
        )

    @property
    def _retrieves(self) -> bool:
        """Towers answer through a blend, which only a retrieval can set."""
        return "towers" in self.offers and any(
            e.head in (Contrast.head, Match.head) for e in self.objectives()
        )

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        require_variety(pairs := [row for row in rows if row.example.is_pair])
        if TwoCaptionMatch.name in (settings.objectives or ()):
            captions = {(*row.example.fingerprints, row.example.text) for row in pairs}
            if len(captions) < 1.5 * len({caption[:-1] for caption in captions}):
                raise DataError(f"{TwoCaptionMatch.name} needs several captions for each photo. Use match.")

    @classmethod
    def usable(cls, names: Sequence[str], rows: Sequence[Row]) -> list[str]:
        """Those of a model's default objectives that these rows give something to learn from."""
        return list(names)

    @classmethod
    def require_use(cls, rows: Sequence[Row], names: Sequence[str]) -> None:
        """Rows that no objective reads would only take the place of pairs."""
        used = {OBJECTIVES[name].learns_from for name in names} | {
            "image" for n in names if n == AlignedMasks.name
        }
        for row in rows:
            if not row.example.is_pair and (role := "text" if row.example.text else "image") not in used:
                able = [name for name, objective in OBJECTIVES.items() if objective.learns_from == role]
                raise SettingsError(
                    f"{row.place} has only its {role}, and none of {listing(names)} learns from that. "
                    f"These --objectives do: {listing(able)}."
                )

    def all_objectives(self) -> list[Objective]:
        chosen = [kind for name, kind in OBJECTIVES.items() if name in (self.settings.objectives or ())]
        return [part for kind in chosen for part in kind(self.settings, self.labels).parts()]

    def refresh(self, network: Network, training: Corpus) -> None:
        Retrieval(self.settings, self.labels, self.offers).refresh(network, training.paired)

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        parts = self.gauge_pairs(network, corpus, self.objectives())
        if self._retrieves:
            parts.append(Retrieval(self.settings, self.labels, self.offers).validate(network, corpus, start))
        return Assessment.joined(parts)

    def gauge_pairs(self, network: Network, corpus: Corpus, objectives: list[Objective]) -> list[Assessment]:
        parts = []
        of_words = [each for each in objectives if isinstance(each, MaskedWords)]
        of_regions = [e for e in objectives if isinstance(e, FusionObjective) and e.learns_from == "image"]
        with network.inferring():
            if of_words:
                parts.append(gauges.gauge_words(network, corpus, causal=of_words[0].has_own_pass))
            if of_words[1:]:
                parts.append(gauges.gauge_losses(network, corpus, of_words[1:]))
            parts += [gauges.gauge_match(network, corpus, e) for e in objectives if isinstance(e, Match)]
            if writing := [each for each in objectives if isinstance(each, Captioning)]:
                parts.append(gauges.gauge_losses(network, corpus, writing))
            if of_regions:
                parts.append(gauges.gauge_losses(network, corpus, of_regions))
            parts += [
                gauges.gauge_contrast(network, corpus, e) for e in objectives if isinstance(e, GlobalContrast)
            ]
            if getattr(network.body, "dictionary", None):
                parts.append(gauges.gauge_dictionary(network, corpus))
        return parts
