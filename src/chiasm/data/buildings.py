"""Viewpoint graphs: where an agent can stand in a building, where it can go from there, and what it sees."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from chiasm.data.formats.reading import Record, blaming, load, read_json

MAX_NODES = 2_000  # Distances are kept for every pair.

_HEADINGS = 12  # Matterport's 36 views are this many looking down, as many level, and as many up.
_Position = tuple[float, float, float]


class View(NamedTuple):
    source: Path  # a photo, or a mere name that is the key into stored features
    heading: float  # radians from the y axis, turning right positive, as in Room-to-Room


@dataclass(frozen=True, eq=False)
class Building:
    path: Path
    digest: str  # of the nodes, positions and edges, whatever the file's name and order
    positions: Mapping[str, _Position]  # in metres, with z up
    neighbours: Mapping[str, tuple[str, ...]]  # sorted
    views: Mapping[str, tuple[View, ...]]  # at least one for each node

    @cached_property
    def distances(self) -> Mapping[str, Mapping[str, float]]:
        """The shortest ways through the graph. A node that cannot be reached has no key."""
        import networkx as nx

        graph = nx.from_dict_of_lists(self.neighbours)
        for here, there, edge in graph.edges(data=True):
            edge["weight"] = math.dist(self.positions[here], self.positions[there])
        return dict(nx.all_pairs_dijkstra_path_length(graph))

    def heading(self, here: str, there: str) -> float:
        return heading_between(self.positions[here], self.positions[there])

    def facing(self, node: str, heading: float) -> View:
        """The view nearest to that heading."""
        return min(self.views[node], key=lambda view: abs(math.remainder(view.heading - heading, math.tau)))


def heading_between(here: tuple[float, ...], there: tuple[float, ...]) -> float:
    """From 0 to 2 pi."""
    return math.atan2(there[0] - here[0], there[1] - here[1]) % math.tau


class _View(Record):
    image: str = Field(min_length=1)
    heading: float


class _Node(Record):
    position: list[float] = Field(min_length=2, max_length=3)
    views: list[_View] = Field(default_factory=list)
    image: str | None = None


class _Graph(Record):
    nodes: dict[str, _Node]
    edges: list[tuple[str, str]]


class _Viewpoint(Record):
    image_id: str
    pose: list[float] = Field(min_length=16)  # a 4 x 4 matrix, by rows
    included: bool
    unobstructed: list[bool]


def read_building(path: Path, views: Path | None = None) -> Building:
    """Our own JSON, or Matterport's `<scan>_connectivity.json`, whose photos lie in `views` or beside it."""
    with blaming(path):
        content = read_json(path)
        if isinstance(content, list):
            return _from_matterport(path, load(path, list[_Viewpoint], content), views or path.parent)
        if isinstance(content, dict):
            return _from_graph(path, load(path, _Graph, content))
        raise ValueError(
            "it is neither an object with `nodes` and `edges` nor Matterport's list of viewpoints"
        )


def _from_graph(path: Path, graph: _Graph) -> Building:
    positions, views = {}, {}
    for name, node in graph.nodes.items():
        if node.views and node.image:
            raise ValueError(f"node {name!r} has both `views` and `image`; give one of them")
        listed = [_View(image=node.image, heading=0)] if node.image else node.views
        if not listed:
            raise ValueError(f"node {name!r} has no views; give it `views` or an `image`")
        x, y, z = [*node.position, 0.0][:3]
        positions[name] = x, y, z
        views[name] = tuple(
            View(path.parent / each.image.replace("\\", "/"), each.heading) for each in listed
        )
    return _assemble(path, positions, graph.edges, views)


def _from_matterport(path: Path, viewpoints: list[_Viewpoint], folder: Path) -> Building:
    scan, positions, edges, views = path.stem.removesuffix("_connectivity"), {}, [], {}
    for here in filter(lambda each: each.included, viewpoints):
        name = here.image_id
        with blaming(path, f"viewpoint {name}"):
            if name in positions:
                raise ValueError("it is listed twice")
            if len(here.unobstructed) != len(viewpoints):
                raise ValueError(f"`unobstructed` must cover all {len(viewpoints)} viewpoints")
        positions[name] = here.pose[3], here.pose[7], here.pose[11]
        others = zip(viewpoints, here.unobstructed, strict=True)
        edges += [(name, there.image_id) for there, unobstructed in others if unobstructed and there.included]
        views[name] = tuple(
            View(folder / f"{scan}_{name}_{_HEADINGS + step}.jpg", step * math.tau / _HEADINGS)
            for step in range(_HEADINGS)
        )
    return _assemble(path, positions, edges, views)


def _assemble(
    path: Path,
    positions: Mapping[str, _Position],
    edges: Iterable[tuple[str, str]],
    views: Mapping[str, tuple[View, ...]],
) -> Building:
    if not positions:
        raise ValueError("it has no nodes")
    if len(positions) > MAX_NODES:
        raise ValueError(f"it has {len(positions):,} nodes; the limit is {MAX_NODES:,}")
    joined: dict[str, set[str]] = {node: set() for node in positions}
    for here, there in edges:
        if unknown := [node for node in (here, there) if node not in joined]:
            raise ValueError(f"an edge joins {here!r} and {there!r}, but there is no node {unknown[0]!r}")
        joined[here].add(there)
        joined[there].add(here)
    # Staying in place is no move, so an edge from a node to itself says nothing.
    neighbours = {node: tuple(sorted(others - {node})) for node, others in joined.items()}
    digest = hashlib.sha256(json.dumps([positions, neighbours], sort_keys=True).encode()).hexdigest()[:32]
    return Building(path, digest, positions, neighbours, views)
