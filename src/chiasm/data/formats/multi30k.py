"""Multi30k (Elliott et al., 2016): translations (task 1) and independent descriptions (task 2).

A part's files hold one line for each photo in its list.
"""

import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

from chiasm.data.formats.finding import CocoPhotos, FlickrPhotos, names_in
from chiasm.data.formats.reading import Row, blaming, tidy
from chiasm.data.tables import read_text
from chiasm.errors import DataError

_NAME = re.compile(
    r"(?P<part>(?P<split>train|val|test)\w*)(?P<tokenised>\.lc\.norm\.tok)?"
    r"(\.(?P<description>[1-5]))?\.(?P<language>en|de|fr|cs)(\.gz)?"
)
_FOLDERS = (".", "raw", "task1/raw", "data/task1/raw")


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """A folder gives every part, in German. One file gives its own part, in its own language."""
    folder, files = _text_files(source)
    chosen = _NAME.fullmatch(source.name) if source.is_file() else None
    language = chosen["language"] if chosen else "de"
    flickr, coco = FlickrPhotos(source, images), CocoPhotos(source, images)
    for part in [chosen["part"]] if chosen else dict.fromkeys(file["part"] for file in files):
        own = [file for file in files if file["part"] == part]
        ending = "_images.txt" if own[0]["description"] else ".txt"
        names = _photo_names(photo_list := folder.parent / "image_splits" / f"{part}{ending}")
        texts: dict[str | None, dict[str, list[str]]] = {}
        for file in own:
            lines = read_lines(folder / file.string, len(names), f"the photos in {photo_list}")
            texts.setdefault(file["description"], {})[file["language"]] = lines
        split = {"split": own[0]["split"], "subset": None if part == own[0]["split"] else part}
        for at, name in enumerate(names):
            photo = coco.named(name, name.split("_")[1]) if name.startswith("COCO_") else flickr.named(name)
            for description, languages in texts.items():
                said = {each: lines[at] or None for each, lines in languages.items()}
                if description:
                    cells = {"id": f"{Path(name).stem}#{int(description) - 1}", "text": said.get(language)}
                else:
                    text = said.get("de" if language == "en" else "en")
                    cells = {"id": f"{part}-{at + 1}", "text": text, "target": said.get(language)}
                yield cells | {"image": photo} | said | split


def read_lines(file: Path, count: int | None = None, counted: str = "") -> list[str]:
    """A blank line keeps its place, unless it comes after the last that is wanted."""
    with blaming(file):
        text = (
            gzip.decompress(file.read_bytes()).decode("utf-8-sig")
            if file.suffix == ".gz"
            else read_text(file)
        )
    lines = [tidy(line) for line in io.StringIO(text, newline=None)]
    while len(lines) > (count or 0) and not lines[-1]:
        lines.pop()
    if count not in (None, len(lines)):
        raise DataError(f"{file} has {len(lines):,} lines, but needs one for each of {counted}: {count:,}.")
    return lines


def parse_name(file: Path) -> dict[str, str | None]:
    """Its `part`, `language`, `description` (task 2) and `tokenised`. Empty for a name of another form."""
    return name.groupdict() if (name := _NAME.fullmatch(file.name)) else {}


def _text_files(source: Path) -> tuple[Path, list[re.Match[str]]]:
    for folder in [source / below for below in _FOLDERS] if source.is_dir() else [source.parent]:
        names = map(_NAME.fullmatch, sorted(names_in(folder)))
        files = [name for name in names if name and not name["tokenised"]]
        if files and (source.is_dir() or source.name in (file.string for file in files)):
            return folder, files
    raise DataError(f"{source} is not Multi30k's folder, nor a file such as task1/raw/val.de.gz.")


def _photo_names(file: Path) -> list[str]:
    """COCO's are followed by `#` and a caption's id."""
    names = [line.partition("#")[0] for line in read_lines(file)]
    if "" in names:
        raise DataError(f"{file}, line {names.index('') + 1}: it names no photo.")
    return names
