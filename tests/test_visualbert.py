"""Our VisualBERT, and our reading of BERT-family checkpoints, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from chiasm.config import HardwareSettings, TrainingSettings
from chiasm.data.labels import LabelSet
from chiasm.encoders.bert import RENAMES, load_bert
from chiasm.encoders.corpus import Sample
from chiasm.encoders.extractor import Regions
from chiasm.encoders.renaming import rename
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.errors import RunError
from chiasm.models.base import Architecture, Origin
from chiasm.models.network import Network
from chiasm.models.visualbert import VisualBert
from chiasm.nn.blocks import StackShape
from chiasm.nn.hardware import choose_hardware
from chiasm.objectives import MaskedWords, Match
from chiasm.objectives.word_head import word_logits

SPECIAL = SpecialIds(start=2, end=3, mask=4, unknown=5)
SIZES = {"vocab_size": 60, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOLERANCE = {"atol": 1e-4, "rtol": 0}


def scrambled(model):
    """Norms and biases too, so that none can be mixed up unnoticed."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model.eval()


def network_for(stack, positions, feature_width, device="cpu"):
    architecture = Architecture(
        stack=stack,
        vocabulary=60,
        positions=positions,
        special=SPECIAL,
        max_text_tokens=32,
        feature_width=feature_width,
        dropout=0.1,
    )
    fusion, settings = VisualBert(architecture), TrainingSettings()
    heads = {each.head: each(settings, LabelSet()).new_head(fusion) for each in (MaskedWords, Match)}
    return Network(fusion, heads, choose_hardware(HardwareSettings(device=str(device)))).to(device).eval()


def padded(values, lengths, fill=0):
    return pad_sequence(torch.as_tensor(values).split(lengths.tolist()), True, fill)


def mask_of(lengths):
    return padded(np.ones(lengths.sum(), bool), lengths)


def reading_all(batch):
    return batch.reading(np.arange(len(batch.words.ids)))


def test_forward_equals_transformers(device):
    config = transformers.VisualBertConfig(**SIZES, intermediate_size=56, visual_embedding_dim=20 + 6)
    theirs = scrambled(transformers.VisualBertForPreTraining(config))
    ours = network_for(StackShape(width=32, layers=2, heads=4, inner_width=56), 512, 20, device)
    weights = rename(
        {name.removeprefix("visual_bert."): v for name, v in theirs.state_dict().items()}, RENAMES
    )
    visual = theirs.visual_bert.embeddings
    ours.heads["masked-words"].load_state_dict(
        {name.removeprefix("word_head."): weights.pop(name) for name in list(weights) if "word_head" in name}
    )
    ours.heads["match"].load_state_dict(theirs.cls.seq_relationship.state_dict())
    ours.fusion.load_state_dict(
        weights
        | ours.fusion.space.state_dict(prefix="space.")
        | {
            "appearance.weight": visual.visual_projection.weight[:, :20],
            "appearance.bias": visual.visual_projection.bias,
            "geometry.weight": visual.visual_projection.weight[:, 20:],
            "appearance.mean": torch.zeros(20),
            "appearance.scale": torch.ones(20),
            "appearance.deviation": torch.ones(()),
            "visual_position": visual.visual_position_embeddings.weight[0],
            "visual_segments.weight": visual.visual_token_type_embeddings.weight,
        }
    )
    rng = np.random.default_rng(0)
    a, b, c = (Regions(*(rng.random((n, w)).astype(np.float16) for w in (20, 4, 0))) for n in (3, 19, 1))
    layouts = [((5,), (a,)), ((9, 4), (b,)), ((1,), (c, a)), ((12,), ())]
    samples = [Sample(tuple(rng.integers(6, 60, n) for n in sizes), photos) for sizes, photos in layouts]
    batch = reading_all(ours.fusion.collate(samples))

    words, lengths = batch.words, np.array([3, 19, 4, 0])
    features, boxes = (np.concatenate([getattr(p, k) for p in (a, b, c, a)]) for k in ("features", "boxes"))
    boxes = boxes.astype(np.float32)
    expected = theirs(
        input_ids=padded(words.ids, words.lengths),
        token_type_ids=padded(words.segments, words.lengths),
        attention_mask=mask_of(words.lengths).long(),
        visual_embeds=padded(np.hstack([features, boxes, boxes[:, 2:] - boxes[:, :2]]), lengths),
        visual_token_type_ids=padded([0] * 23 + [1] * 3, lengths),
        visual_attention_mask=mask_of(lengths).long(),
    )
    encoded = ours(batch)
    expected_words = expected.prediction_logits[:, : words.lengths.max()][mask_of(words.lengths)]
    assert_close(word_logits(ours, encoded.words).cpu(), expected_words, **TOLERANCE)
    assert_close(ours.heads["match"](encoded).cpu(), expected.seq_relationship_logits, **TOLERANCE)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra"])
def test_any_bert_family_start_equals_its_source(tmp_path, family):
    extra = {"distilbert": {"hidden_dim": 56}, "electra": {"embedding_size": 32}}.get(family, {})
    extra |= {"type_vocab_size": 1} if "roberta" in family else {}
    config = transformers.AutoConfig.for_model(family, **SIZES, intermediate_size=56, **extra)
    theirs = scrambled(transformers.AutoModelForPreTraining.from_config(config))
    theirs.save_pretrained(tmp_path)
    text = load_bert(tmp_path, family)
    ours = network_for(text.stack, len(text.weights["positions.weight"]), 1)
    ours.fusion.start_from(Origin(text.weights))
    batch = reading_all(ours.fusion.collate([Sample((np.arange(10, 10 + n),), ()) for n in (7, 2)]))
    ids, mask = (
        padded(batch.words.ids, batch.words.lengths, config.pad_token_id),
        mask_of(batch.words.lengths),
    )
    encoded = ours(batch)
    assert_close(encoded.words, theirs.base_model(ids, mask.long())[0][mask], **TOLERANCE)
    assert bool(text.word_head) == (family != "electra")
    if text.word_head:
        ours.heads["masked-words"].load_state_dict(text.word_head)
        assert_close(word_logits(ours, encoded.words), theirs(ids, mask.long())[0][mask], **TOLERANCE)


def test_a_checkpoint_without_a_word_head_gives_none(tmp_path):
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    assert load_bert(tmp_path, "bare").word_head == {}


def test_another_family_is_refused(tmp_path):
    transformers.MPNetModel(transformers.MPNetConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(RunError, match="is a mpnet model"):
        load_bert(tmp_path, "theirs")
