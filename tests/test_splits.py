import pytest

from chiasm.config import SplitSettings
from chiasm.data.examples import Example, Picture, Row
from chiasm.data.splits import OVERLAP, assign_splits, select_split
from chiasm.errors import DataError


def row(*digests, **fields):
    return Row("", "", Example(tuple(Picture(b"", str(digest)) for digest in digests)), **fields)


def digests_in(rows, split):
    return {picture.digest for each in rows if each.split == split for picture in each.example.pictures}


def test_a_photo_stays_on_one_side_whatever_the_order():
    rows = [row(number % 100) for number in range(500)]
    split = assign_splits(rows, SplitSettings())
    val = digests_in(split, "val")
    assert len(val) == 10 and not val & digests_in(split, "train")
    assert digests_in(assign_splits(rows[::-1][:250], SplitSettings()), "val") == val
    assert digests_in(assign_splits(rows, SplitSettings(seed=1)), "val") != val


@pytest.mark.parametrize("seed", range(5))
def test_rows_tied_by_photos_or_groups_stay_together(seed):
    rows = [
        each
        for n in range(20)
        for each in (row(f"{n}a", f"{n}b"), row(f"{n}d", group=str(n)), row(f"{n}b", f"{n}c", group=str(n)))
    ]
    splits = [each.split for each in assign_splits(rows, SplitSettings(seed=seed, val_fraction=0.3))]
    assert splits[0::3] == splits[1::3] == splits[2::3] and splits.count("val") == 18


def test_a_rare_label_stays_in_training():
    rows = [row(n, labels=(f"rare {n}",)) for n in range(30)] + [
        row(n, labels=("common",)) for n in range(30, 40)
    ]
    assert {each.labels[0] for each in assign_splits(rows, SplitSettings()) if each.split == "val"} == {
        "common"
    }


def test_a_test_photo_is_not_trained_on():
    rows = [row(1, split="train"), row(2, split="train"), row(2, split="test"), row(3, split="val")]
    assert [each.split for each in assign_splits(rows, SplitSettings())] == ["train", OVERLAP, "test", "val"]
    assert assign_splits(rows, SplitSettings(allow_overlap=True)) == rows
    assert select_split(rows, "train", lambda: assign_splits(rows, SplitSettings())) == rows[:1]


def test_one_photo_cannot_be_split():
    with pytest.raises(DataError, match="Cannot hold out"):
        assign_splits([row(1)] * 5, SplitSettings())
