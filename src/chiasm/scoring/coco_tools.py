"""METEOR and SPICE by the official Java programs, which the pycocoevalcap package carries.

Its Python wrappers are passed over: they download unasked, write into the package and print to our output.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from chiasm.errors import SettingsError
from chiasm.metrics.caption_words import tokenise

_SPICE_PARSER = "lib/stanford-corenlp-3.6.0-models.jar"


def meteor(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Version 1.5, for English."""
    jar = _jar("METEOR", "meteor/meteor-1.5.jar")
    # Each item needs equally many references. Only the best counts, so a repeat changes nothing.
    most = max(map(len, references))
    padded = [texts[k % len(texts)] for texts in references for k in range(most)]
    with TemporaryDirectory() as folder:
        for name, texts in ("candidates", candidates), ("references", padded):
            Path(folder, name).write_text("".join(f"{_words(text)}\n" for text in texts), encoding="utf-8")
        printed = _run(jar, "2G", folder, "candidates", "references", "-r", str(most), "-l", "en", "-norm")
    if not (final := re.search(r"^Final score:\s*(\S+)", printed, re.MULTILINE)):
        raise SettingsError(f"{jar} gave no score: {printed.strip()[-200:]}")
    return {"meteor": 100 * float(final[1])}


def spice(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    jar = _jar("SPICE", "spice/spice-1.0.jar")
    if not (jar.parent / _SPICE_PARSER).is_file():
        raise SettingsError(
            "SPICE needs Stanford CoreNLP 3.6.0. "
            "To download it: python -m pycocoevalcap.spice.get_stanford_models"
        )
    items = [
        {"image_id": number, "test": _words(candidate), "refs": [*map(_words, texts)]}
        for number, (candidate, texts) in enumerate(zip(candidates, references, strict=True))
    ]
    with TemporaryDirectory() as folder:
        Path(folder, "items.json").write_text(json.dumps(items))
        _run(jar, "8G", folder, "items.json", "-out", "scores.json", "-subset", "-silent")
        scores = json.loads(Path(folder, "scores.json").read_bytes())
    return {"spice": 100 * fmean(each["scores"]["All"]["f"] or 0 for each in scores)}


def _words(text: str) -> str:
    return " ".join(tokenise(text))


def _jar(metric: str, name: str) -> Path:
    package = find_spec("pycocoevalcap")
    jars = [Path(folder, name) for folder in (package and package.submodule_search_locations) or ()]
    if not (jar := next(filter(Path.is_file, jars), None)):
        raise SettingsError(f"{metric} needs the official program: pip install pycocoevalcap")
    if not shutil.which("java"):
        raise SettingsError(f"{metric}'s official program needs Java, and there is no `java` on the PATH.")
    return jar.absolute()


def _run(jar: Path, memory: str, folder: str, *arguments: str) -> str:
    command = ["java", f"-Xmx{memory}", "-Dfile.encoding=UTF-8", "-jar", str(jar), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        causes = re.findall(r".*(?:Exception|Error).*", done.stderr) or [f"exit status {done.returncode}"]
        raise SettingsError(f"{jar} failed: {causes[0].strip()}")
    return done.stdout
