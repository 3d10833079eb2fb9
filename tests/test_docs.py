"""The training guide's commands and snippet run as written."""

import re
import shlex
import shutil
from pathlib import Path

from chiasm.config import Settings, read_settings
from chiasm.models import MODELS
from chiasm.tasks.pretraining import require_fit
from chiasm.training.verbs import tasks_for

ROOT = Path(__file__).parents[1]


def block(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1]


def test_the_training_guide(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(scenes.captions.parent, tmp_path / "scenes"))
    for line in block("sh").splitlines():
        _, *arguments = shlex.split(line)
        short = ["--size", "tiny", "--steps", "2"] if "--out" in arguments else []
        outcome = cli(*arguments, *short)
        assert outcome.code == 0, outcome.err
    assert Path("answers.csv").is_file()
    exec(block("python"), names := {})
    assert names["answer"]["label"] in names["run"].config.labels.names


def test_every_recipe_has_valid_settings():
    recipes = list((ROOT / "recipes").rglob("*.toml"))
    assert recipes
    for recipe in recipes:
        settings = read_settings(Settings, {}, recipe)
        require_fit(settings.objectives or (), settings.model)
        assert list(tasks_for(settings, MODELS[settings.model].offers)) == [settings.task or "pretrain"]


def test_ci_runs_the_readmes_test_command():
    [command] = [
        line for line in (ROOT / "README.md").read_text().splitlines() if line.endswith("bin/pytest")
    ]
    assert command in (ROOT / ".ci/run").read_text()
