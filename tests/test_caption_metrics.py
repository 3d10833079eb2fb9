import json
import math
import os
import subprocess
import sys

import pytest

from chiasm.metrics.caption_words import tokenise
from chiasm.metrics.captions import Cider, caption_scores, translation_scores

OFFICIAL_NAMES = {"cider": "CIDEr", "rouge_l": "ROUGE_L"} | {f"bleu{n}": f"Bleu_{n}" for n in (1, 2, 3, 4)}


@pytest.fixture
def oracle(shared):
    return lambda name: json.loads((shared / "reference/oracles/captions" / f"{name}.json").read_text())


def test_words_are_the_official_tokenisers(oracle):
    cases = oracle("expected_tokeniser")
    assert [" ".join(tokenise(case["input"])) for case in cases] == [case["expected"] for case in cases]


@pytest.mark.parametrize("kind", ["plain", "awkward"])
def test_scores_are_the_official_evaluators(oracle, kind):
    predictions, expected = oracle(f"predictions_{kind}"), oracle(f"expected_{kind}")
    annotations = oracle("references")["annotations"]
    candidates = [entry["caption"] for entry in predictions]
    references = [[a["caption"] for a in annotations if a["image_id"] == p["image_id"]] for p in predictions]
    wanted = {ours: 100 * expected["corpus"][theirs] for ours, theirs in OFFICIAL_NAMES.items()}
    assert caption_scores(candidates, references) == pytest.approx(wanted, abs=1e-6)
    cider = Cider(references)
    each = [cider.score(candidate, item) for item, candidate in enumerate(candidates)]
    assert each == pytest.approx([100 * entry["CIDEr"] for entry in expected["per_image"]], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "She can't see Dr. Who's 2.5-ton truck (No. 7)!",
            "she ca n't see dr. who 's 2.5-ton truck -lrb- no. 7 -rrb-",
        ),
        ("John F. Kennedy holds the letter F.", "john f. kennedy holds the letter f"),
        ("An AT&amp;T sign\r\nat five o’clock", "an at&t sign at five o'clock"),
        ("Ein „großer“ Ba\u0308r überquert die Straße.", "ein großer bär überquert die straße"),
        ("两只狗，穿着T恤（红色）。", "两 只 狗 穿 着 t 恤 红 色"),
        ("犬が走る、ボール！", "犬 が 走 る ボ ー ル"),
        ("แมวดำนั่ง", "แ ม ว ด ำ นั่ ง"),
        ("एक कुत्ता दौड़ता है।", "एक कुत्ता दौड़ता है"),
        ("\0 … 🐕", ""),
    ],
)
def test_words_of_any_script(text, words):
    assert tokenise(text) == words.split()


def test_scores_worked_by_hand():
    scores = caption_scores(["A red bus.", ""], [["a big red bus"], ["two dogs", "dogs"]])
    assert scores["bleu1"] == pytest.approx(100 * math.exp(1 - 5 / 3))
    assert scores["bleu2"] == pytest.approx(100 * math.exp(1 - 5 / 3) * math.sqrt(1 / 2))
    assert scores["rouge_l"] == pytest.approx(100 * 2.44 * 0.75 / (0.75 + 1.44) / 2)
    cosines = 3 / math.sqrt(3 * 4) + 1 / math.sqrt(2 * 3)
    assert scores["cider"] == pytest.approx(1000 * cosines / 4 * math.exp(-1 / 72) / 2)


def test_a_reward_is_the_same_in_every_process():
    code = (
        "from chiasm.metrics.captions import Cider\n"
        "texts = [' '.join(str(k * n % 11) for k in range(20 + n)) for n in range(20)]\n"
        "cider = Cider([[text, text[9:]] for text in texts])\n"
        "print([cider.score(text[4:], item) for item, text in enumerate(texts)])"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


def test_spaces_in_chinese_change_no_score():
    references = [["一只黑狗在草地上奔跑。"], ["两个 孩子 在 海边 玩耍", "孩子在玩"]]
    candidates = ["一只 黑狗 在 草地 上 奔跑。", "两个孩子在海边玩耍"]
    assert caption_scores(candidates, references)["bleu4"] == pytest.approx(100)
    assert translation_scores(candidates, references) == pytest.approx({"sacrebleu": 100, "chrf": 100})


def test_translation_counts_case_and_any_number_of_references():
    references = [["Ein Hund läuft über die Wiese."], ["Zwei Kinder.", "Zwei Kinder spielen am Strand."]]
    right = ["Ein Hund läuft über die Wiese.", "Zwei Kinder spielen am Strand."]
    assert translation_scores(right, references) == pytest.approx({"sacrebleu": 100, "chrf": 100})
    assert translation_scores([text.lower() for text in right], references)["sacrebleu"] < 30
