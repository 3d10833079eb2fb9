"""Which reader a path needs."""

from pathlib import Path

from chiasm.data.features.bottom_up import BottomUpFile, is_bottom_up
from chiasm.data.features.databases import Database
from chiasm.data.features.mmf import NpyFolder
from chiasm.data.features.oscar import OscarFiles, is_oscar
from chiasm.data.features.panoramas import PanoramaFile, is_panoramas
from chiasm.data.features.records import Store, UnknownLayout
from chiasm.data.features.rows import first_cells

KNOWN_LAYOUTS = (
    "a bottom-up TSV (6 columns), an LXMERT TSV (10 columns), an Oscar or VinVL feature TSV or its YAML, "
    "a ViLBERT LMDB, an MMF LMDB, a folder of MMF .npy files, and Room-to-Room's TSV of views"
)


def open_store(path: Path) -> Store:
    if path.is_dir():
        for name in ("data.mdb", "features.tsv"):
            if (path / name).is_file():
                return open_store(path / name)
        return NpyFolder(path)
    if not path.is_file():
        raise ValueError("there is no such file or folder")
    match path.suffix.lower():
        case ".mdb" | ".lmdb":
            return Database(path)
        case ".yaml" | ".yml":
            return OscarFiles.from_yaml(path)
        case ".pt" | ".pth":
            raise UnknownLayout("it is a torch file, which could only be loaded whole")
        case ".npy":
            raise UnknownLayout("it is a single .npy file, so pass the folder that holds it")
    # TSVs go by content: bottom-up's own come in parts named .tsv.0, .tsv.1 and so on.
    cells = first_cells(path)
    if is_panoramas(cells):
        return PanoramaFile(path)
    if is_bottom_up(cells):
        return BottomUpFile(path, columns=len(cells) + 1)
    if is_oscar(cells):
        return OscarFiles.with_siblings(path)
    raise UnknownLayout("it does not begin with a row of region features")
