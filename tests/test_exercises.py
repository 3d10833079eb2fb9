import json
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from chiasm.data.exercises import write_exercises


class Shown(NamedTuple):
    colour: str
    shape: str
    box: list[int]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_exercises(tmp_path_factory.mktemp("exercises"), 100)


@pytest.fixture(scope="module")
def tables(paths):
    return {name: read(path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def scene_rows(paths):
    return {row["image"]: row for row in read(paths["vqa"].with_name("captions.jsonl"))}


@pytest.fixture(scope="module")
def shown(scene_rows):
    """What each image holds, by the scenes' own table."""
    return {
        image: [Shown(*tag.split(), box) for tag, box in zip(row["tags"], row["boxes"], strict=True)]
        for image, row in scene_rows.items()
    }


def named(text, things):
    words = set(re.findall(r"\w+", text))
    (thing,) = (thing for thing in things if words & {thing.colour, thing.shape})
    return thing


def trait(question, thing):
    return getattr(thing, question.split()[1])


def commonest(row):
    ((answer, count),) = Counter(row["answers"]).most_common(1)
    assert len(row["answers"]) == 10 and count >= 8
    return answer


def test_rows_have_their_scenes_split(tables, scene_rows):
    for rows in (rows for name, rows in tables.items() if name != "facts"):
        assert len({row["id"] for row in rows}) == len(rows)
        assert {row["split"] for row in rows} == {"train", "val", "test"}
        for row in rows:
            images = row["image"] if isinstance(row["image"], list) else [row["image"]]
            assert {scene_rows[image]["split"] for image in images} == {row["split"]}
            assert "tags" not in row


def test_the_seed_decides_the_tables_of_however_few_scenes(tmp_path):
    def written(name, seed):
        return [path.read_text() for path in write_exercises(tmp_path / name, 1, seed).values()]

    assert written("a", 0) == written("b", 0) != written("c", 1)


def test_vqa(tables, shown):
    for row in tables["vqa"]:
        text, things = row["text"], shown[row["image"]]
        assert commonest(row) == (
            str(len(things)) if "how many" in text else trait(text, named(text, things))
        )
    assert any(len(set(row["answers"])) > 1 for row in tables["vqa"])


def test_answers_need_the_picture_and_a_fact(tables, shown):
    meanings, places = defaultdict(dict), defaultdict(set)
    for row in tables["facts"]:
        place, colour, meaning = re.fullmatch(r"in (\w+), (\w+) stands for (\w+)", row["fact"]).groups()
        meanings[place][colour] = meaning
    assert len(tables["facts"]) == 3 * len(meanings)
    assert all(len(set(each.values())) == 3 for each in meanings.values())
    assert len(set(Counter(pair for each in meanings.values() for pair in each.items()).values())) == 1
    for row in tables["facts_vqa"]:
        places[row["split"]].add(place := row["text"].split()[-1].rstrip("?"))
        assert commonest(row) == meanings[place][named(row["text"], shown[row["image"]]).colour]
    assert places["train"].isdisjoint(places["val"] | places["test"])


def test_a_sentence_on_pairs_is_true_as_often_as_false(tables, shown):
    sets = defaultdict(list)
    for row in tables["pairs"]:
        sets[row["set"]].append(row)
        colour = row["text"].split()[-1]
        left, right = (any(thing.colour == colour for thing in shown[image]) for image in row["image"])
        truth = {"left": left, "right": right, "pictures": left and right}[row["text"].split()[1]]
        assert row["label"] == str(truth)
    for rows in sets.values():
        assert len(rows) in (2, 4) and len({row["text"] for row in rows}) == 1
        assert 2 * sum(row["label"] == "True" for row in rows) == len(rows)


@pytest.mark.parametrize("name", ["choice", "mentions"])
def test_choices(tables, shown, name):
    for row in tables[name]:
        text, things = row["text"], shown[row["image"]]
        if name == "choice":
            thing = named(text, things)
        else:
            (mention,) = row["mentions"]
            assert mention["in"] == "text" and re.fullmatch(r"thing \d", text[slice(*mention["span"])])
            (thing,) = (thing for thing in things if thing.box == row["boxes"][mention["box"]])
        assert row["choices"][row["label"]] == trait(text, thing)
        assert len(set(row["choices"])) == 4 and {trait(text, each) for each in things} <= set(row["choices"])
    assert max(Counter(row["label"] for row in tables[name]).values()) < len(tables[name]) / 3


def test_phrases_name_their_boxes(tables, shown):
    assert len(tables["grounding"]) == len(tables["referring"]) == sum(map(len, shown.values()))
    assert len({(row["image"], row["text"]) for row in tables["grounding"]}) == len(shown)
    for row in tables["grounding"] + tables["referring"]:
        phrase = row["text"][slice(*row["span"])] if "span" in row else row["text"]
        assert row["target_boxes"] == [named(phrase, shown[row["image"]]).box]
    assert {row["boxes"].index(row["target_boxes"][0]) for row in tables["referring"]} == {0, 1, 2}


def test_relations(tables, shown):
    for row, bare in zip(tables["relation"], tables["relation_detection"], strict=True):
        boxes = {thing.shape: thing.box for thing in shown[row["image"]]}
        assert sorted(row["boxes"]) == sorted(boxes.values())
        assert bare == {name: cell for name, cell in row.items() if name != "boxes"}
        assert len(row["relations"]) == len(boxes) * (len(boxes) - 1)
        for each in row["relations"]:
            subject, other = boxes[each["subject"]], boxes[each["object"]]
            assert (each["subject_box"], each["object_box"]) == (subject, other)
            right, down = (round((subject[axis] - other[axis]) / 32) for axis in (0, 1))
            beside = "right of" if right > 0 else "left of"
            assert each["predicate"] == ("below" if down > 0 else "above" if down < 0 else beside)
