"""Making an index, keeping it up to date, and searching it."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import EXACT, TINY, perturb, read_scene_rows
from PIL import Image

import chiasm
from chiasm.data import photos
from chiasm.data.products import write_products
from chiasm.data.rows import read_rows
from chiasm.encoders import extractor
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.models.sizes import TOWERS_PRESETS
from chiasm.objectives.popularity import popularity_of
from chiasm.searching import indexing, snapshot, updating
from chiasm.searching.embedding import Embedder
from chiasm.searching.writing import Writer
from chiasm.tasks.retrieval import Retrieval

SHOP = """\
id,image,Base Colour,price,sku,score,vector,颜色,sizes,taken,title
a,0.png,Red,9.5,007,5,x,红,"['S', 'M']",2023-12-31,Men's shirt
b,1.png,red,19.90,7,4,y,红,['L'],2024-01-01,Salt and pepper
c,2.png,Navy Blue,100,08,3,x,蓝,[],2024-06-01T10:00,x' OR '1'='1
d,3.png,,20,9,,y,蓝,['M'],soon,100% \\ "cotton"
"""


@pytest.fixture(scope="module")
def model(towers):
    return chiasm.load(towers, **EXACT)


@pytest.fixture
def album(few_scenes, tmp_path):
    return copy_photos(few_scenes, tmp_path / "album", 6)


@pytest.fixture(scope="module")
def shop(few_scenes, model, tmp_path_factory):
    folder = copy_photos(few_scenes, tmp_path_factory.mktemp("shop") / "data", 4)
    (folder / "shop.csv").write_text(
        SHOP.replace('100% \\ "cotton"', '"100% \\ ""cotton"""'), encoding="utf-8"
    )
    return chiasm.index(folder / "shop.csv", out=folder.parent / "index", model=model)


def copy_photos(scenes, folder, count):
    folder.mkdir()
    for number, scene in enumerate(scenes.scenes[:count]):
        shutil.copy(scenes.captions.parent / scene.image, folder / f"{number}.png")
    return folder


def ids(results):
    return [result["id"] for result in results]


def changes(index):
    return {name: count for name, count in asdict(index.changes).items() if count}


def finds_itself(index):
    """Every item has the vector of its own photo."""
    names = ids(index.items())
    found = index.search_many([{"image": index.photo(name)} for name in names], k=len(names))
    scores = [
        next(r["score"] for r in results if r["id"] == n) for n, results in zip(names, found, strict=True)
    ]
    return scores == pytest.approx([1] * len(names), abs=1e-5)


def python(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def tuned(trained, towers, tmp_path_factory):
    """With trained towers, handicaps and fusion layers, all of which count."""
    first = trained("chiasm", "retrieval", towers=towers)
    run = perturb(chiasm.load(shutil.copytree(first.path, tmp_path_factory.mktemp("tuned") / "run"), **EXACT))
    run.model.body.space.share.fill_(0.7)
    popularity_of(run.model).weight.fill_(0.4)
    run.model.blend.set(towers=1, fusion=2, shift=0)
    run.folder.write_weights(run.model)
    return run


def test_scores_and_ranks_are_those_of_the_runs_own_retrieval(tuned, few_scenes, tmp_path):
    index = chiasm.index(few_scenes.captions, out=tmp_path, model=tuned)
    assert len(index) == 20 < index.changes.rows and index.changes.embedded == 20
    rows, store = (
        read_rows(few_scenes.captions, Retrieval.needs, tuned.config.settings).all,
        Store(tuned.extractor),
    )
    corpus = Corpus(store.fill(rows), tuned.tokenizer, store).extracted()
    own = tuned.config.new_task()._shortlists(tuned.model, corpus)[0]
    space, queries = tuned.model.body.space, [{"text": row.example.text} for row in rows[:4]]
    plain, reranked = index.search_many(queries, k=16), index.search_many(queries, k=5, rerank=tuned)
    for number in range(4):
        shortlist = [str(rows[row].example.pictures[0].source) for row in own.photos[number]]
        assert [result["image"] for result in plain[number]] == shortlist
        scores = np.array([result["score"] for result in plain[number]])
        logits = space.logit_scale.exp().item() * scores + space.logit_bias.item()
        assert logits == pytest.approx(own.by_vectors[number], abs=1e-3)
        blended = own.scores(1, 2)[number]
        best = np.argsort(-blended)[:5]
        assert [result["image"] for result in reranked[number]] == [shortlist[place] for place in best]
        chances = [result["score"] for result in reranked[number]]
        assert chances == pytest.approx(1 / (1 + np.exp(-blended[best])), rel=1e-3)
    assert any(ids(before[:5]) != ids(after) for before, after in zip(plain, reranked, strict=True))
    assert finds_itself(index)  # No handicap counts between two photos.


def test_texts_are_found_by_a_photo_and_reranked(tuned, captions, tmp_path):
    texts = [{"text": text} for text in dict.fromkeys(row["text"] for row in captions[:8])]
    index = chiasm.index(texts, out=tmp_path, model=tuned)
    [best] = index.search(image=captions[0]["image"], k=1, rerank=tuned)
    chances = tuned.predict([each | {"image": captions[0]["image"]} for each in texts])
    assert best["score"] == pytest.approx(max(each["score"] for each in chances), rel=1e-4)
    assert best["image"] is None
    with pytest.raises(chiasm.SettingsError, match="matches texts with photos"):
        index.search("a circle", rerank=tuned)
    with pytest.raises(KeyError, match="no photo"):
        index.photo("1")


def test_products_are_found_by_any_of_their_modalities(tmp_path):
    table = write_products(tmp_path, 12)
    run = chiasm.pretrain(table, out=tmp_path / "run", model="scale", steps=1, batch_size=4, **TINY)
    index = chiasm.index(table, out=tmp_path / "index", model=run)
    assert index.of == ("text", "table", "image", "video", "audio")
    row = read_scene_rows(table)[0]
    query = {"text": row["text"], "video": tmp_path / row["video"]}
    items = {each["id"]: each["vector"] for each in run.embed(table, of=index.of)}
    vector = run.embed(**query, of="text,video,audio")
    results = index.search(**query, k=12)
    assert {r["id"]: r["score"] for r in results} == pytest.approx(
        {n: v @ vector for n, v in items.items()}, abs=1e-4
    )
    assert Path(results[0]["video"]).is_file()
    assert row["id"] in ids(index.items(where={"material": row["table"]["material"]}))
    assert index.count("material=wood") + index.count("material=metal") == 12


def test_results_carry_the_rows_own_fields(shop):
    [result] = shop.search(image=shop.photo("a"), k=1)
    assert result == {
        "id": "a",
        "image": str(shop.path.parent / "data/0.png"),
        "score": pytest.approx(1, abs=1e-5),
        "Base Colour": "Red",
        "price": 9.5,
        "sku": "007",
        "row_score": 5,
        "vector": "x",
        "颜色": "红",
        "sizes": "['S', 'M']",
        "taken": "2023-12-31",
        "title": "Men's shirt",
    }
    assert shop.columns == SHOP.splitlines()[0].split(",")
    assert ids(shop.items(2, 1)) == ["b", "c"]
    for name in "e", "0.png", str(shop.photo("a")), "a' OR '1'='1":
        with pytest.raises(KeyError, match="no photo"):
            shop.photo(name)


@pytest.mark.parametrize(
    ("where", "passing"),
    [
        ("base colour=RED", "ab"),
        ("\"Base Colour\" = 'navy blue'", "c"),
        ("Base Colour != red", "cd"),
        ("Base Colour=", "d"),
        ("price<20", "ab"),
        ("price=19.9", "b"),
        ("sku=007", "a"),
        ("sku == 7", "b"),
        ("score>=4 AND vector=y", "b"),
        ("颜色=蓝 or price<10 and sku=7", "cd"),
        (["颜色=蓝 or sku=7", "price<=20"], "bd"),
        ("id IN (a, 'c')", "ac"),
        ("id not in [a,b]", "cd"),
        ("sizes=m", "ad"),
        ("sizes != M", "bc"),
        ("taken>=2024", "bc"),
        ("taken > 2024-01-01", "c"),
        ("title=Men's shirt", "a"),
        ("title='Men''s shirt'", "a"),
        ("title=Salt and pepper", "b"),
        ("title~%", "d"),
        ({"title": "x' OR '1'='1"}, "c"),
        ({"title": '100% \\ "cotton"'}, "d"),
        ({"title": "'; DROP TABLE items; --"}, ""),
        ({"price": {">": 10, "<": 100}, "颜色": ["红", "蓝"]}, "bd"),
        ({"score": None}, "d"),
        ({"id": []}, ""),
        ({"sizes": [*map(str, range(1000)), "L"]}, "b"),
    ],
)
def test_filters(shop, where, passing):
    assert sorted(ids(shop.search("a circle", where=where))) == list(passing)
    assert shop.count(where) == len(passing)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"where": "prise<20"}, "no column 'prise'. Did you mean 'price'"),
        ({"where": "sku='7' OR 1=1"}, "no column '1'"),
        ({"where": "sku='7'; DROP TABLE items"}, "Cannot read the filter"),
        ({"where": "price BETWEEN 1 AND 2"}, "Cannot read the filter"),
        ({"where": "price<19,99"}, "takes a number"),
        ({"where": "title<5"}, "no numbers"),
        ({"where": {"price": {"lt": 5}}}, "no operator"),
        ({"where": ["price<1"] * 101}, "the limit is 100"),
        ({"k": 0}, "from 1 to 10,000"),
        ({"text": " "}, "Give words"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_loads(shop, options, cause):
    index = chiasm.Index(shop.path)
    with pytest.raises(chiasm.SettingsError, match=cause):
        index.search(**{"text": "a circle"} | options)
    assert "run" not in vars(index)


def test_numbers_and_dates_as_people_type_them(album, model, tmp_path, messages):
    cells = [
        "$19.50;2024/1/15",
        "1,250.75;2023-12-31 23:59",
        "１９;2024-01-15T08:00Z",
        "19,5;01/02/2024",
        "1.200;",
    ]
    rows = "".join(f"{number}.png;{each}\n" for number, each in enumerate(cells))
    (album / "rows.csv").write_text(f"image;price;day\n{rows}", encoding="utf-8")
    index = chiasm.index(album / "rows.csv", out=tmp_path / "index", model=model)
    assert "has 19,5 and 1.200" in messages[0]
    assert ids(index.items(where="price>=19")) == ["1", "2", "3"] and "such as '19,5'" in messages[1]
    assert ids(index.items(where="day>=2024-01-15")) == ["1", "3"]


def test_a_filter_tells_of_what_it_cannot_compare_or_find(shop, messages):
    chiasm.Index(shop.path).count("taken<2030")
    shop.search("a circle", where="base colour=navy bleu")
    assert "such as 'soon'" in messages[0] and "Did you mean 'navy blue'?" in messages[1]


def test_a_bad_query_in_a_batch_fails_alone(shop):
    queries = [{"text": "a circle", "k": 2}, {"image": b"no photo"}, {"txt": "a"}, {"image": shop.photo("b")}]
    first, undecodable, misspelt, last = shop.search_many(queries, where="price>10", return_exceptions=True)
    assert ids(first) == ids(shop.search("a circle", k=2, where="price>10"))
    assert isinstance(undecodable, chiasm.DataError) and "Did you mean 'text'" in str(misspelt)
    assert ids(last)[0] == "b" and len(last) == 3
    with pytest.raises(chiasm.DataError, match="not an image"):
        shop.search_many(queries[:2])


def test_an_update_reads_and_embeds_only_what_changed(album, model, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(cache := tmp_path / "cache"))
    reader = chiasm.index(album, out=(out := tmp_path / "index"), model=model)
    assert changes(reader) == {"rows": 6, "added": 6, "embedded": 6} and len(reader) == 6
    (album / "0.png").unlink()
    (album / "1.png").rename(album / "renamed.png")
    before = (album / "2.png").stat()
    for name, scene in ("2.png", 30), ("new.png", 31):
        shutil.copyfile(scenes.captions.parent / scenes.scenes[scene].image, album / name)
    os.utime(album / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (album / "3.txt").write_text("a caption")
    (album / "broken.png").write_text("no photo")
    hashed, digest = [], photos.digest
    monkeypatch.setattr(photos, "digest", lambda photo: hashed.append(photo.name) or digest(photo))
    again = chiasm.index(album, out=out, **EXACT)
    assert changes(again) == {"rows": 6, "added": 2, "updated": 4, "dropped": 2, "skipped": 1, "embedded": 2}
    assert sorted(hashed) == ["2.png", "broken.png", "new.png", "renamed.png"]
    assert sorted(ids(reader.items())) == ["2.png", "3.png", "4.png", "5.png", "new.png", "renamed.png"]
    assert ids(reader.items(where="text~caption")) == ["3.png"] and finds_itself(reader)
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "read_table", None)
        assert changes(chiasm.index(album, out=out)) == {"rows": 6, "skipped": 1}
    (album / "3.txt").write_text("another")
    assert changes(chiasm.index(album, out=out, **EXACT)) == {"rows": 6, "updated": 1, "skipped": 1}
    assert changes(chiasm.index(album.rename(tmp_path / "moved"), out=out, **EXACT)).get("embedded") is None
    assert reader.photo("4.png") == tmp_path / "moved/4.png"
    assert len(list(out.glob("*/_versions/*.manifest"))) == 1 and not cache.exists()


def test_it_uses_the_features_that_are_cached(album, model, tmp_path, monkeypatch):
    model.embed(album)
    monkeypatch.setattr(model.extractor, "prepare", None)
    assert len(chiasm.index(album, out=tmp_path / "index", model=model)) == 6


def test_columns_may_come_go_and_change_their_kind(album, model, tmp_path):
    def update(*cells):
        rows = [{"photo": album / f"{number}.png", **each} for number, each in enumerate(cells)]
        return chiasm.index(rows, out=tmp_path / "index", model=model, column={"image": "photo"})

    assert update({"size": "S", "old": 1}, {"size": "M"}, {"size": "M"}).count("size=M") == 2
    index = update({"size": ["S", "M"], "new": 2}, {"size": "M"}, {"size": 40})
    assert changes(index) == {"rows": 3, "updated": 3} and sorted(index.columns) == ["new", "photo", "size"]
    assert [index.count(each) for each in ("size=M", "size>30", "new!=2")] == [2, 1, 2]


def test_photos_in_memory_and_repeated_ids(album, model, tmp_path):
    picture = Image.open(album / "0.png")
    rows = [{"id": 1, "image": picture}, {"id": 1, "image": {"bytes": (album / "1.png").read_bytes()}}]
    index = chiasm.index(rows, out=tmp_path / "index", model=model)
    assert index.items() == [{"id": "1", "image": None}, {"id": "1#2", "image": None}]
    assert index.photo("1#2") == (album / "1.png").read_bytes() and finds_itself(index)
    assert changes(chiasm.index(rows, out=tmp_path / "index")) == {"rows": 2}


def test_nothing_is_lost_by_surprise(album, model, scenes, tmp_path):
    (table := tmp_path / "rows.csv").write_text("image\n" + "".join(f"album/{n}.png\n" for n in range(6)))
    index = chiasm.index(table, out=(out := tmp_path / "index"), model=model)
    other = [{"image": scenes.captions.parent / scene.image} for scene in scenes.scenes[30:36]]
    with pytest.raises(chiasm.DataError, match=r"would drop 6 of the 6 rows.*other data.*--allow-drop"):
        chiasm.index(other, out=out, model=model)
    album.rename(tmp_path / "unmounted")
    with pytest.raises(chiasm.DataError, match="None of the 6 rows"):
        chiasm.index(table, out=out, allow_drop=True)
    album.mkdir()
    with pytest.raises(chiasm.DataError, match="is empty"):
        chiasm.index(album, out=out)
    shutil.copy(tmp_path / "unmounted/0.png", album)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(chiasm.DataError, match="5 rows cannot be used"),
    ):
        patch.setattr(updating, "_FEW_ROWS", 5)
        chiasm.index(table, out=out)
    assert len(index) == 6
    assert len(chiasm.index(other[:2], out=out, model=model, allow_drop=True)) == len(index) == 2
    with pytest.raises(chiasm.DataError, match="exists and is not an index"):
        chiasm.index(table, out=album, model=model, overwrite=True)
    with pytest.raises(chiasm.DataError, match="no file or folder"):
        chiasm.index(tmp_path / "typo.csv", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_index_is_pinned_to_its_models_content(album, model, trained, tmp_path):
    run = shutil.copytree(trained("siglip", "retrieval").path, tmp_path / "work/run")
    chiasm.index(album, out=tmp_path / "work/index", model=run, **EXACT)
    out = (tmp_path / "work").rename(tmp_path / "both") / "index"
    expected = chiasm.search(out, "a circle", **EXACT)
    assert chiasm.search(out, "a circle", precision="bf16")[0]["score"] == pytest.approx(
        expected[0]["score"], abs=0.05
    )
    with pytest.raises(chiasm.RunError, match="another model"):
        chiasm.index(album, out=out, model=model)
    with pytest.raises(chiasm.SettingsError, match="--of image"):
        chiasm.index(album, out=out, of="text")
    run = (tmp_path / "both/run").rename(tmp_path / "elsewhere")
    with pytest.raises(chiasm.RunError, match=r"no longer there.*--model"):
        chiasm.search(out, "a circle")
    assert chiasm.search(out, "a circle", model=run, **EXACT) == expected
    reader = chiasm.index(album, out=out, model=run, **EXACT)
    assert changes(reader) == {"rows": 6}
    retrained = perturb(chiasm.load(run, **EXACT))
    retrained.folder.write_weights(retrained.model)
    for use in lambda: chiasm.search(out, "a circle"), lambda: chiasm.index(album, out=out):
        with pytest.raises(chiasm.RunError, match="retrained"):
            use()
    assert finds_itself(chiasm.index(album, out=out, model=model, overwrite=True))
    assert len(list(out.glob("*.lance"))) == 1
    with pytest.raises(chiasm.RunError, match="made anew"):
        reader.search("a circle")


def test_a_damaged_or_newer_index_is_named(shop, tmp_path):
    out = shutil.copytree(shop.path, tmp_path / "index")
    for data in out.glob("*/data/*"):
        data.write_bytes(b"cut")
    with pytest.raises(chiasm.DataError, match="Cannot read the index"):
        len(chiasm.Index(out))
    for content, cause in ('{"format_version": 99}', "newer Chiasm"), ("{", "damaged"):
        (out / "index.json").write_text(content)
        with pytest.raises(chiasm.DataError, match=cause):
            chiasm.Index(out)


def test_a_read_outlives_the_version_that_it_began_on(album, model, tmp_path):
    reader = chiasm.index(album, out=(out := tmp_path / "index"), model=model)
    old = reader._newest()
    (album / "0.txt").write_text("every row gets a new column")
    chiasm.index(album, out=out, model=model)
    reader._newest()
    reader._opened = reader._opened[0], old
    assert len(reader.search("a circle")) == 6


# It searches, and then stops for good in the midst of an update.
_STALLED = """
import sys, chiasm
from chiasm.searching import updating, writing
album, out = sys.argv[1:]
index = chiasm.Index(out, precision="fp32")
index.search("a circle")
print(*{"vision", "text"} & set(vars(index.run.extractor)), *{"transformers", "timm"} & set(sys.modules))
updating._ITEMS_AT_ONCE, updating._SECONDS_BETWEEN_COMMITS = 2, 0
put = writing.Writer.put
writing.Writer.put = lambda *given, **named: (put(*given, **named), print(flush=True), input())
chiasm.index(album, out=out, precision="fp32")
"""


def test_one_tower_a_second_writer_and_a_kill(few_scenes, model, tmp_path):
    album, out = copy_photos(few_scenes, tmp_path / "album", 3), tmp_path / "index"
    index = chiasm.index(album, out=out, model=model)
    for number in range(3, 10):
        shutil.copy(few_scenes.captions.parent / few_scenes.scenes[number].image, album / f"{number}.png")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _STALLED, album, out], **pipes) as writer:
        try:
            assert [writer.stdout.readline() for _ in range(2)] == ["text\n", "\n"]
            with pytest.raises(chiasm.DataError, match="Another `chiasm index`"):
                chiasm.index(album, out=out)
            assert finds_itself(index)
        finally:
            writer.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    assert len(chiasm.Index(out)) == 5
    assert changes(chiasm.index(album, out=out, **EXACT)) == {"rows": 10, "added": 5, "embedded": 5}
    assert len(index) == 10 and finds_itself(index)
    unchanged = "import sys, chiasm; chiasm.index(sys.argv[1], out=sys.argv[2]); print(*sys.modules)"
    loaded = set(python(unchanged, album, out).stdout.split())
    assert "chiasm.searching.indexing" in loaded and not loaded & {"torch", "lancedb"}


def test_a_search_by_photo_loads_no_text_tower(shop):
    index = chiasm.Index(shop.path)
    index.search(image=shop.photo("a"))
    assert {"vision", "text"} & set(vars(index.run.extractor)) == {"vision"}


def test_a_crash_between_two_sets_of_columns_spoils_neither(album, model, tmp_path, monkeypatch):
    def update(name):
        rows = [{"image": album / f"{number}.png", name: number} for number in range(4)]
        return chiasm.index(rows, out=tmp_path / "index", model=model)

    update("old")
    put = Writer.put
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(updating, "ROWS_IN_FILE", 2)
        patch.setattr(Writer, "put", lambda *given, **named: (put(*given, **named), 1 / 0))
        update("new")
    index = update("old")
    assert (
        changes(index) == {"rows": 4, "updated": 2}
        and index.count("old>=0") == 4
        and "new" not in index.columns
    )


def test_the_approximate_index_keeps_filters_and_updates_right(model, album, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_EXACT_ROWS", 500)
    rng = np.random.default_rng(0)
    vectors = (3 * rng.normal(size=(40, 32)).repeat(30, 0) + rng.normal(size=(1200, 32))).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    monkeypatch.setattr(Embedder, "items", lambda _, rows: (rows, vectors[[int(row.id) for row in rows]]))
    monkeypatch.setattr(
        Embedder, "queries", lambda _, queries: [vectors[int(each["text"])] for each in queries]
    )
    rows = [{"id": number, "text": f"item {number}", "cluster": number // 30} for number in range(1200)]
    for held in range(1100), range(50, 1200):
        index = chiasm.index([rows[number] for number in held], out=tmp_path / "index", model=model)
        assert "vector" in [each.columns[0] for each in index._newest().table.list_indices()]
        # The clusters that pass lie far from most queries.
        for where, passing in (None, held), ("cluster IN (2, 3)", range(60, 120)), ("id=70", [70]):
            for query in 0, 500, 1150:
                scores = vectors[passing] @ vectors[query]
                best, results = np.argsort(-scores)[:10], index.search(str(query), where=where)
                assert ids(results) == [str(passing[place]) for place in best]
                assert [result["score"] for result in results] == pytest.approx(scores[best], abs=1e-5)


def test_odd_names_of_files_and_folders(few_scenes, model, tmp_path):
    album = copy_photos(few_scenes, tmp_path / "相册 100%", 2)
    odd = (album / "0.png").rename(
        album / os.fsdecode(b"caf\xe9 'x'#1.png" if sys.platform == "linux" else b"#.png")
    )
    index = chiasm.index(album, out=tmp_path / "索引 #1 %41?a=b", model=model)
    assert odd in map(index.photo, ids(index.items())) and finds_itself(index)
    assert len(list(index.path.glob("*.lance/data/*"))) == 1


def test_the_guide(cli, album, towers, monkeypatch):
    monkeypatch.setitem(TOWERS_PRESETS, "small", replace(TOWERS_PRESETS["small"], towers=towers))
    monkeypatch.chdir(album)
    Path("shop.csv").write_text("image,colour,price\n0.png,red,25\n1.png,red,5\n2.png,blue,5\n")
    guide = (Path(__file__).parents[1] / "docs/search.md").read_text()
    commands, snippet = re.findall("```(?:sh|python)\n(.*?)```", guide, re.DOTALL)
    outcomes = [cli(*shlex.split(line)[1:]) for line in commands.splitlines()]
    exec(snippet, names := {})
    assert [each.code for each in outcomes] == [0, 0, 0]
    assert ids(json.loads(outcomes[-1].out)["results"]) == ids(names["results"]) == ["2"]


def test_the_commands(cli, shop, towers, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shop.path.parent / "data", tmp_path / "data"))
    made = cli("index", "shop.csv", "--out", "index", "--model", towers, "--json")
    assert json.loads(made.out)["added"] == 4
    assert "nothing has changed" in cli("index", "shop.csv", "--out", "index").out
    found = cli("search", "index", "a circle", "-k", 2, "--where", "price<50", "--where", "颜色=红", "--json")
    assert sorted(ids(json.loads(found.out)["results"])) == ["a", "b"]
    lines = cli("search", "index", "--image", "2.png").out.splitlines()
    assert len(lines) == 4 and lines[0].startswith("1.000") and "Navy Blue" in lines[0]
    assert cli("search", "index", "a", "circle", "--rerank", tuned.path).code == 0
    refused = cli("search", "index", "a circle", "--rerank", towers)
    assert refused.code == 2 and "no fusion layers" in refused.err and not refused.out


def test_large_weights_are_hashed_again_only_once_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(extractor, "_LARGE_FILE_BYTES", 0)
    (weights := tmp_path / "weights").write_bytes(b"first")
    first = extractor.digest_files([weights])
    with monkeypatch.context() as patch:
        patch.setattr(extractor, "blake3", SimpleNamespace(digest_size=32))
        assert extractor.digest_files([weights]) == first
    weights.write_bytes(b"second")
    assert extractor.digest_files([weights]) != first
