"""The task that writes. test_decoding.py has the search alone, and test_golden.py the official Oscar."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BRIEF, EXACT, TINY, gradients_however_split, perturb, read_scene_rows, stepper_for
from torch.testing import assert_close
from uncached import UncachedPen

import chiasm
from chiasm.config import TableSettings
from chiasm.data.products import write_products
from chiasm.data.rows import read_rows
from chiasm.encoders import hub
from chiasm.encoders.corpus import Pair
from chiasm.encoders.lexicon import END, Lexicon, as_prose
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.models import MODELS
from chiasm.nn.constraints import Demand
from chiasm.nn.decoding import Search, decode
from chiasm.objectives.writer import CachedPen, Tables, teacher_forced
from chiasm.tasks import Generate
from chiasm.tasks.required_words import Speller

WRITERS = [name for name, model in MODELS.items() if "fusion" in model.offers]
TEXTS = [
    "Zwei Männer grüßen ein T-Shirt, 3,50 € (neu)!",
    "一只狗在草地上跑，旁边有2个iPhone。",
    "l'été : ça va ?",
    "🦓 ok",
]


@pytest.fixture
def rows(few_scenes):
    """Prompts of several lengths, one row with no photo, and two that share an input."""
    found = [row for row in read_scene_rows(few_scenes.captions) if row["split"] == "train"]
    found = [{"image": row["image"], "target": row["text"], "tags": row["tags"]} for row in found]
    photos = list({row["image"]: row for row in found}.values())
    return [
        *found[:2],
        *(row | {"text": "a red " * n} for n, row in enumerate(photos[1:4])),
        photos[4] | {"image": None, "text": "row"},
    ]


def prepared(run, rows):
    stepper = stepper_for(run, rows)
    [writing], corpus = stepper.objectives, stepper.corpus
    return corpus, [writing.prefix(corpus, row) for row in range(len(corpus))], writing.lexicon(corpus)


@pytest.mark.parametrize("model", WRITERS)
def test_cached_equals_uncached_and_batched_equals_alone(model, trained, rows, device):
    run = perturb(trained(model, "generate", EXACT | {"device": str(device)}))
    network, (corpus, prefixes, lexicon) = run.model, prepared(run, rows)
    with network.inferring():
        tables = Tables(network)
        alphabet = Speller(lexicon, tables).alphabet

        def written(pen, count):
            return decode(pen, alphabet, Search(7, beams=3), [Demand()] * count)

        def cached(some):
            return CachedPen(tables, network(network.fusion.prefix_of(corpus, some)).memory, len(some))

        together = written(cached(prefixes), len(prefixes))
        alone = [written(cached([prefix]), 1)[0] for prefix in prefixes]
        uncached = written(UncachedPen(network, tables, corpus.samples(prefixes)), len(prefixes))
    assert len({round(each.log_chance, 5) for each in together}) == len(rows) - 1
    for others in alone, uncached:
        assert [each.tokens for each in others] == [each.tokens for each in together]
        assert [each.log_chance for each in others] == pytest.approx(
            [e.log_chance for e in together], abs=1e-5
        )


@pytest.mark.parametrize("model", WRITERS)
def test_training_sees_what_decoding_sees_and_no_later_word(model, trained, rows):
    run = perturb(trained(model, "generate"))
    network, (corpus, prefixes, _) = run.model, prepared(run, rows)
    text, changed = np.array([2, 3, 4, 5, END]), np.array([2, 3, 7, 5, 6, END])
    with network.inferring():
        tables, memory = Tables(network), network(network.fusion.prefix_of(corpus, prefixes[2:5])).memory
        first, second, elsewhere = teacher_forced(tables, memory, [[], [text, changed], [text]]).split(
            [5, 6, 5]
        )
        pen = CachedPen(tables, memory, 3)
        steps = [pen.begin(1), *(pen.extend(np.zeros((3, 1), int), np.full((3, 1), n)) for n in text[:-1])]
    assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3], atol=1e-4) and not torch.allclose(
        first, elsewhere, atol=1e-4
    )
    assert_close(torch.stack(steps, 1)[1:], torch.stack([first, elsewhere]), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model", [name for name in WRITERS if MODELS[name].writes_by_probe])
def test_words_written_after_a_prefix_pass_as_the_models_own(model, trained, rows):
    """Under the causal mask of `seq2seq`, the first token alone is a prefix of the rest."""
    run = perturb(trained(model, "generate"))
    network, (corpus, *_) = run.model, prepared(run, rows)
    tables, text = Tables(network), np.array([2, 3, 4, END])
    ids = np.append(tables.head.ids[text[:-1]].numpy(), run.tokenizer.special.mask)
    whole = replace(network.fusion.batch_of(corpus, [Pair(0, 0, tags="", sentences=(ids,))]), causal=True)
    first = {name: value[:1] for name, value in vars(whole.words).items() if value is not None}
    start = replace(whole, words=replace(whole.words, **first | {"lengths": np.ones(1, int)}), is_prefix=True)
    tables.head.offsets.data.zero_()
    with network.inferring():
        tables = Tables(network)
        expected = tables.head(network(whole.reading(np.array([4]))).words, network.fusion)
        assert_close(
            teacher_forced(tables, network(start).memory, [[text]])[-1:], expected, atol=2e-5, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("model", "critical"), [*((name, 0) for name in WRITERS), ("chiasm", 1), ("oscar", 1)]
)
def test_any_split_of_a_step_gives_its_gradient(model, critical, trained, rows):
    stepper = stepper_for(perturb(trained(model, "generate")), rows, self_critical=critical)
    gradients = gradients_however_split(stepper)
    assert gradients["heads.generate.offsets"].any()
    assert any(each.any() for name, each in gradients.items() if "appearance" in name)


def test_self_critical_steps_raise_the_reward(trained, few_scenes, monkeypatch):
    monkeypatch.setattr("chiasm.objectives.writing._SELF_CRITICAL_RATE", 1.0)  # Thirty steps must show it.
    run = trained("chiasm", "generate")
    data = [row for row in read_scene_rows(few_scenes.captions) if row["split"] == "train"][:40]
    before = run.evaluate(data, temperature=1, sampling_seed=0)["cider"]
    stepper = stepper_for(run, data, self_critical=1, batch_size=len(data))
    for step in range(30):
        stepper(step, 1.0)
    assert run.evaluate(data, temperature=1, sampling_seed=0)["cider"] > 1.4 * before > 0


@pytest.mark.parametrize("model", ["chiasm", "vilbert"])
def test_it_trains_and_writes_in_bf16(model, trained, rows, device):
    exact = perturb(trained(model, "generate")).predict(rows[:5], beams=1, max_tokens=1)
    run = perturb(trained(model, "generate", {"device": str(device), "precision": "bf16"}))
    rough = run.predict(rows[:5], beams=1, max_tokens=1)
    assert [each["confidence"] for each in rough] == pytest.approx([e["confidence"] for e in exact], abs=0.02)
    for critical in 0, 1:
        assert stepper_for(run, rows, self_critical=critical).backward(0).isfinite().all()


def test_it_writes_its_targets_as_they_are_spelt(tmp_path):
    data = [
        {"text": f"say {n}", "target": text, "split": split}
        for n, text in enumerate(TEXTS)
        for split in ("train", "val")
    ]
    run = chiasm.finetune(
        data,
        out=tmp_path,
        task="generate",
        steps=60,
        validations=1,
        allow_overlap=True,
        learning_rate=5e-3,
        **TINY,
    )
    assert [answer["output"] for answer in run.predict(data[::2])] == TEXTS
    assert run.metrics["validation"]["chrf"] == 100
    assert 0.5 < run.predict(text="say 1", beams=1)["confidence"] <= 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "source", ["google/siglip2-base-patch16-224", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_no_tokenizer_loses_a_letter(source):
    try:
        folder = hub.fetch(source, "model")[0].parent
    except chiasm.RunError:
        pytest.skip("the hub is out of reach")
    tokenizer = Tokenizer.of_towers(folder)[0] if "siglip" in source else Tokenizer.pretrained(folder, source)
    lexicon = Lexicon.learn(TEXTS, tokenizer)
    assert [as_prose(lexicon.pieces[n][0] for n in pieces) for pieces in lexicon.encode(TEXTS)] == TEXTS


@pytest.mark.parametrize(
    ("tokenised", "prose"),
    [
        ("A dog 's ball , wet .", "A dog's ball, wet."),
        ("a dog ' s . 5 .22", "a dog's. 5 .22"),
        ("一只 狗 ， 在 跑 。", "一只狗，在跑。"),
        ("개 가 뛴다 用 iPhone", "개 가 뛴다 用 iPhone"),
    ],
)
def test_a_tokenised_corpus_is_written_as_prose(tokenised, prose):
    assert as_prose([tokenised]) == prose


@pytest.mark.parametrize("model", ["chiasm", "vilbert"])
@pytest.mark.parametrize("options", [{}, {"beams": 1, "max_tokens": 1}, {"temperature": 1.5}])
def test_required_words_appear_whole(model, options, trained, rows):
    run, words = perturb(trained(model, "generate")), ["Zebra", "red circle", "斑马", "row"]
    data = [{"image": row["image"], "require": words[n:]} for n, row in enumerate(rows[:4])]
    for row, answer in zip(data, run.predict(data, require="Straße", **options), strict=True):
        for word in (*row["require"], "Straße"):
            assert re.search(rf"(?<![a-zß]){word}(?![a-zß])" if word != "斑马" else word, answer["output"])


def test_tags_and_limits_of_required_words(trained, rows):
    run, image = trained("chiasm", "generate"), rows[0]["image"]
    output = run.predict(image=image, tags=["person", "kite", "llama", "yak", "emu"], require_tags=2)[
        "output"
    ]
    assert len({"kite", "llama", "yak"} & {*output.split()}) >= 2 and not {"person", "emu"} & {
        *output.split()
    }
    with pytest.raises(chiasm.SettingsError, match="no detector"):
        run.predict(image=image, require_tags=1)
    bad, good = run.predict([{"image": image, "require": list("abcdefghi")}, {"image": image}])
    assert "the limit is 8" in bad["error"] and good["output"]


def test_sampling_differs_unless_it_is_seeded(trained, rows):
    run, data = trained("chiasm", "generate"), [{"image": row["image"]} for row in rows[:5]]

    def outputs(some, **options):
        return [answer["output"] for answer in run.predict(some, temperature=2, **options)]

    seeded = outputs(data, sampling_seed=1)
    assert len(set(seeded)) > 3 and outputs(data) != outputs(data)
    assert outputs(data[3:], sampling_seed=1) == seeded[3:] != outputs(data[3:], sampling_seed=2)


def test_options_that_do_not_fit_are_refused(trained, classifier, rows, tmp_path):
    run, image = trained("chiasm", "generate"), rows[0]["image"]
    for options, cause in [({"beams": 3, "top_p": 0.5}, "Choose one"), ({"max_tokens": 999}, "at most 510")]:
        with pytest.raises(chiasm.SettingsError, match=cause):
            run.predict(image=image, **options)
    with pytest.raises(chiasm.SettingsError, match="--beams is for a run that writes"):
        classifier.predict(image=image, text="a", beams=2)
    with pytest.raises(chiasm.SettingsError, match="--self-critical is for the task generate"):
        chiasm.finetune("absent.csv", out=tmp_path, task="classify", self_critical=0.5)
    with pytest.raises(chiasm.DataError, match="Cannot use the text"):
        run.predict(image=image, text="a")


def test_references_may_be_rows_or_a_list(trained, few_scenes):
    run, data, listed = perturb(trained("chiasm", "generate")), read_scene_rows(few_scenes.captions)[:30], {}
    for row in data:
        listed.setdefault(row["image"], []).append(row["text"])
    by_rows = run.evaluate(data, split="all")
    by_lists = run.evaluate([{"image": image, "target": texts} for image, texts in listed.items()])
    for name in "cider", "bleu4", "rouge_l":
        assert by_rows[name] == pytest.approx(by_lists[name])


def test_the_separator_splits_answers_but_no_sentence():
    def targets(**cells):
        [row] = read_rows([{"text": "a", **cells}], Generate.needs, TableSettings(separator=";")).all
        return row.truth.targets

    assert targets(target="one; two") == ("one; two",) == targets(target="one; two", answers="yes;no")
    assert targets(answers="yes;no") == ("yes", "no")


def test_scale_writes_about_video_and_sound(tmp_path):
    table = write_products(tmp_path, 10)
    columns = {"target": "text", "image": "", "table": ""}
    run = chiasm.finetune(
        table, out=tmp_path / "run", task="generate", model="scale", column=columns, **BRIEF | TINY
    )
    video, *sounds = (
        tmp_path / name for name in ("videos/00000.mp4", "sounds/00000.wav", "sounds/00001.wav")
    )
    inputs = [{"video": video}, *({"audio": each} for each in sounds), {"video": video, "audio": sounds[1]}]
    assert len({answer["confidence"] for answer in perturb(run).predict_each(inputs)}) == 4


def test_it_is_one_task_among_others(few_scenes, rows, tmp_path):
    tables, settings = (few_scenes.questions, few_scenes.captions), BRIEF | TINY | {"self_critical": 0.5}
    run = chiasm.finetune(*tables, out=tmp_path, task="classify,generate", **settings)
    assert run.metrics["validation"]["generate/perplexity"] > 1
    assert "yak" in run.predict(image=rows[0]["image"], task="generate", require="yak")["output"]


def test_open_questions_are_scored_by_their_answers(few_scenes, tmp_path):
    data = [
        {"image": row["image"], "text": row["text"], "context": "so " * 200, "answers": [row["label"]] * 3}
        for row in read_scene_rows(few_scenes.questions)
    ]
    run = chiasm.finetune(data, out=tmp_path, task="generate", **BRIEF | TINY)
    right = [
        answer["output"] == row["answers"][0] for row, answer in zip(data, run.predict(data), strict=True)
    ]
    assert run.evaluate(data)["accuracy"] == pytest.approx(100 * np.mean(right)) and any(right)
    corpus, [prefix], _ = prepared(run, data[:1])
    asked = corpus.sentences[0][0]
    assert len(prefix.sentences[1]) == 125 and prefix.sentences[1][-len(asked) :].tolist() == asked.tolist()
    with pytest.raises(chiasm.DataError, match="no 'target' column"):
        run.evaluate([{"image": row["image"], "text": row["text"]} for row in data])


@pytest.mark.parametrize("model", ["chiasm", "oscar"])
def test_a_later_stage_keeps_what_it_could_write(model, trained, rows, tmp_path):
    first = trained(model, objectives="captioning,masked-words")
    assert first.metrics["validation"]["captioning_loss"] > 0
    before = first.predict(image=rows[0]["image"], task="generate")
    data = [{"image": row["image"], "target": "A Red circle"} for row in rows[:5]]
    second = chiasm.finetune(
        data, out=tmp_path, task="generate", model=first.path, learning_rate=1e-9, **BRIEF | EXACT
    )
    known = first.config.labels.pieces
    assert [letters for letters, _ in second.config.labels.pieces[len(known) :]] == [" A", " Red"]
    for name, weights in first.model.heads["generate"].state_dict().items():
        assert_close(second.model.heads["generate"].state_dict()[name][: len(weights)], weights)
    assert before["output"]


def test_the_guide(cli, few_scenes, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/generation.md").read_text()
    monkeypatch.chdir(shutil.copytree(few_scenes.captions.parent, tmp_path / "scenes"))
    for line in re.search("```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines():
        _, *arguments = shlex.split(line)
        outcome = cli(*arguments, *["--size", "tiny", "--steps", "2"] * ("--out" in arguments))
        assert outcome.code == 0, outcome.err
    assert "zebra" in json.loads(outcome.out)["output"]
