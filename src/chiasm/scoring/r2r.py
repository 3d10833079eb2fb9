"""Room-to-Room: where each walk ends, and how far it went to get there."""

from functools import cache
from itertools import pairwise
from pathlib import Path

from pydantic import Field

from chiasm.data.buildings import Building, read_building
from chiasm.data.formats.reading import Record, blaming, load
from chiasm.errors import DataError
from chiasm.metrics.navigation import Walk, navigation_scores
from chiasm.scoring.matching import match

_INSTRUCTIONS = 3  # The evaluator passes over the fourth that a few paths have.


class _Route(Record):
    path_id: str
    scan: str
    path: list[str] = Field(min_length=1)  # In the test split, only the start.
    instructions: list[str]


class _Prediction(Record):
    instr_id: str
    trajectory: list[tuple[str, float, float]] = Field(min_length=1)  # viewpoint, heading, elevation


def score(predictions: Path, references: Path) -> dict[str, float]:
    routes = {
        f"{route.path_id}_{number}": route
        for route in load(references, list[_Route])
        for number in range(min(len(route.instructions), _INSTRUCTIONS))
        if len(route.path) > 1
    }
    # Of an id's several trajectories the evaluator takes the first.
    firsts = {each.instr_id: each.trajectory for each in reversed(load(predictions, list[_Prediction]))}
    trajectories = match(predictions, firsts.items(), routes, allow_others=True)

    @cache
    def building_of(scan: str) -> Building:
        return read_building(_find_graph(scan, references))

    walks = []
    for id, route in routes.items():
        building = building_of(route.scan)
        start, goal, viewpoints = route.path[0], route.path[-1], [step[0] for step in trajectories[id]]
        if goal not in building.distances.get(start, ()):
            raise DataError(f"{references}, path {route.path_id}: its graph has no way from start to goal.")
        with blaming(predictions, f"instruction {id}"):
            _require_walkable(viewpoints, start, building)
        walks.append(Walk(viewpoints, goal, building.distances))
    return navigation_scores(walks)


def _find_graph(scan: str, references: Path) -> Path:
    """The simulator keeps `connectivity` at its root, three folders above the paths."""
    name = f"connectivity/{scan}_connectivity.json"
    for folder in references.absolute().parents[:4]:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"Cannot find {name} beside {references}. Matterport3DSimulator has these graphs.")


def _require_walkable(viewpoints: list[str], start: str, building: Building) -> None:
    if viewpoints[0] != start:
        raise ValueError(f"it starts at {viewpoints[0]}, not at {start}")
    for here, there in pairwise(viewpoints):
        if here != there and there not in building.neighbours[here]:
            raise ValueError(f"it jumps from {here} to {there}, which no edge joins")
