"""Tables as people save them give the same rows as clean ones."""

import csv
import io
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from chiasm.config import TableSettings, read_settings
from chiasm.data.columns import Needs
from chiasm.data.output import write_rows
from chiasm.data.rows import read_rows
from chiasm.errors import DataError

NEEDS = Needs(required=("label",), optional=("image", "text", "table"))
HEADER = ["id", "image", "text", "label"]
CELLS = [
    ["007", "照片/a b.png", '一只狗在草地上跑, "很快"; 真的', "NA"],
    ["008", "照片/c.png", "两个孩子\n在海边玩耍", "007"],
    ["009", "照片/c.png", "红色的连衣裙", "None"],
]
EXPECTED = [(id, image.split("/")[1], " ".join(text.split()), label) for id, image, text, label in CELLS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "照片").mkdir()
    for shade, name in enumerate(["a b.png", "c.png"]):
        Image.new("L", (4, 4), shade).save(tmp_path / "照片" / name)
    return tmp_path


def summary(data, **settings):
    rows = read_rows(data, NEEDS, TableSettings(**settings)).all
    assert [row.fault for row in rows if row.fault] == []
    return [(row.id, row.example.pictures[0].source.name, row.example.text, *row.labels) for row in rows]


def delimited(rows=(HEADER, *CELLS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def json_lines(**options):
    return "\n".join(json.dumps(dict(zip(HEADER, row, strict=True)), **options) for row in CELLS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", delimited(lineterminator="\n").encode()),
        ("excel.CSV", delimited().encode("utf-8-sig")),
        ("chinese.csv", delimited().encode("gbk")),
        ("semicolons.csv", delimited(delimiter=";").encode()),
        ("tabs.tsv", delimited(delimiter="\t").encode()),
        ("unicode.txt", delimited(delimiter="\t").encode("utf-16")),
        ("titled.csv", delimited([["Spring catalogue"], [], HEADER, *CELLS]).encode()),
        ("gaps.csv", delimited([HEADER, CELLS[0], [], [""] * 4, *CELLS[1:], []]).encode()),
        ("shouting.csv", delimited([[f" {name.upper()} " for name in HEADER], *CELLS]).encode()),
        ("windows.csv", delimited().replace("/", "\\").encode()),
        ("rows.jsonl", json_lines().encode()),
        (
            "notepad.jsonl",
            (json_lines(ensure_ascii=False) + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        ),
        ("array.json", ("[" + json_lines().replace("\n", ",\n") + "]").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_formats_agree(folder, name, content):
    (folder / name).write_bytes(content)
    assert summary(folder / name) == EXPECTED


def test_binary_formats_and_frames_agree(folder, monkeypatch):
    monkeypatch.chdir(folder)
    frame = pd.DataFrame(CELLS, columns=HEADER)
    frame.to_parquet("rows.parquet")
    book = openpyxl.Workbook()
    for row in (["A title"], HEADER, *CELLS):
        book.active.append(row)
    book.save("rows.xlsx")
    for data in ("rows.parquet", "rows.xlsx", frame, pa.table(frame), frame.to_dict("records")):
        assert summary(data) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Ein Mädchen läuft über die Straße"),
        ("cp1252", "un café près de l’église, déjà fermé"),
        ("gbk", "狗"),
        ("gbk", "男士 Nike 运动鞋"),
        ("utf-8", "é"),
        ("utf-8", "🐕🐕🐕 §§§ ¤¤¤"),
    ],
)
def test_short_files_keep_their_letters(folder, encoding, text):
    (folder / "a.csv").write_bytes(delimited([["text", "label"], [text, "x"]]).encode(encoding))
    assert read_rows(folder / "a.csv", NEEDS, TableSettings()).all[0].example.text == text


def test_a_quote_in_an_unquoted_tsv_is_a_character(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Stop" says the sign\ta\n"open\tb\nplain\tc\n')
    texts = [row.example.text for row in read_rows(tmp_path / "a.tsv", NEEDS, TableSettings()).all]
    assert texts == ['"Stop" says the sign', '"open', "plain"]


def test_numbers_from_a_frame_read_as_typed():
    frame = pd.DataFrame({"text": ["a", "b", "c"], "label": [7, None, 8]})
    rows = read_rows(frame, NEEDS, TableSettings()).all
    assert [("".join(row.labels), row.fault) for row in rows] == [
        ("7", ""),
        ("", "its label is empty"),
        ("8", ""),
    ]


def test_columns_map_by_name_template_and_list(folder):
    (folder / "a.csv").write_text("Name,Title,Brand,Colour,Kind\nc,A shoe,Acme,,shoe\n")
    column = ["image=照片/{name}.png", "text=Title", "table=brand,colour", "label=kind"]
    [row] = read_rows(folder / "a.csv", NEEDS, TableSettings(column=column)).all
    assert row.example.pictures[0].source == folder / "照片" / "c.png"
    assert (row.example.text, row.example.table, *row.labels) == ("A shoe", (("brand", "Acme"),), "shoe")


def test_a_folder_gives_splits_labels_and_captions(tmp_path):
    for name in ("train/cat/1.JPG", "test/dog/2.png", "train/cat/._1.JPG", ".thumbs/3.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "train/cat/1.txt").write_text("one\n\ntwo\n")
    (tmp_path / "train/again").symlink_to(tmp_path)
    assert [
        (r.id, r.split, "".join(r.labels), r.example.text)
        for r in read_rows(tmp_path, NEEDS, TableSettings()).all
    ] == [
        ("test/dog/2.png", "test", "dog", ""),
        ("train/cat/1.JPG#0", "train", "cat", "one"),
        ("train/cat/1.JPG#1", "train", "cat", "two"),
    ]


def test_each_bad_row_has_its_line_and_cause(folder):
    lines = [
        "image,text,label,split",
        '照片/c.png,"two\nlines",a,',
        "照片/c.png,unquoted, comma,a,train",
        "gone.png,x,a,",
        "https://example.com/a.jpg,x,a,",
        "照片/c.png,x,,",
        "照片/c.png,x,a,tset",
        ",,a,",
        f"照片/c.png,{'x' * 100_001},a,",
    ]
    (folder / "a.csv").write_text("\n".join(lines), encoding="utf-8")
    good, *bad = read_rows(folder / "a.csv", NEEDS, TableSettings()).all
    assert not good.fault
    causes = [
        "5 cells",
        "no photo at",
        "img2dataset",
        "label is empty",
        "'tset'",
        "no image or text",
        "limit",
    ]
    for line, (row, cause) in enumerate(zip(bad, causes, strict=True), 4):
        assert f"a.csv, line {line}: " in row.complaint and cause in row.complaint


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\n", "is empty"),
        ("a.jsonl", "\n\n", "is empty"),
        ("a.csv", 'text,label\nfine,a\n"open,b\nswallowed,c\n', "line 3.*quote"),
        ("a.csv", "text,label,Label\nx,a,b\n", "two columns named 'label'"),
        ("a.jsonl", "text,label\n", "line 1: it is not valid JSON"),
        ("a.parquet", "nonsense", "as Parquet"),
        ("a.xlsx", "nonsense", "as a spreadsheet"),
        ("a.docx", "nonsense", "data is a .csv"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=cause):
        read_rows(tmp_path / name, NEEDS, TableSettings())


def test_text_written_for_a_spreadsheet_stays_text(tmp_path):
    write_rows(
        tmp_path / "out.csv", [{"id": "=1+1", "label": "-1", "score": -0.5}, {"id": "@a", "error": "坏"}]
    )
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'=1+1", "-1", "-0.5", ""], ["'@a", "", "", "坏"]]


def test_two_stray_quotes_swallow_no_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('label\ttext\na\t"Stop\nb\tplain\nc\tTV 32"\n')
    assert [row.labels[0] for row in read_rows(tmp_path / "a.tsv", NEEDS, TableSettings()).all] == [
        "a",
        "b",
        "c",
    ]


def test_train_can_be_a_label(tmp_path):
    for name in ("bus", "train"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name / "1.png")
    assert [row.labels[0] for row in read_rows(tmp_path, NEEDS, TableSettings()).all] == ["bus", "train"]


def test_a_column_flag_adds_to_a_recipes_columns(tmp_path):
    (tmp_path / "recipe.toml").write_text('[column]\ntext = "title"\nlabel = "old"')
    settings = read_settings(TableSettings, {"column": ["label=kind"]}, tmp_path / "recipe.toml")
    assert settings.column == {"text": "title", "label": "kind"}
