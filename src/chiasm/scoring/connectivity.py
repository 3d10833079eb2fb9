"""A Matterport3D building's viewpoint graph."""

import math
from pathlib import Path

import networkx as nx
from pydantic import Field

from chiasm.data.formats.reading import Record, blaming, load


class _Viewpoint(Record):
    image_id: str
    pose: list[float] = Field(min_length=16)  # a 4 x 4 matrix, by rows
    included: bool
    unobstructed: list[bool]

    @property
    def position(self) -> list[float]:
        return self.pose[3:12:4]


def read_graph(path: Path) -> nx.Graph:
    """An edge's `weight` is its length in metres."""
    viewpoints, graph = load(path, list[_Viewpoint]), nx.Graph()
    for here in filter(lambda each: each.included, viewpoints):
        graph.add_node(here.image_id)
        with blaming(path, f"viewpoint {here.image_id}"):
            if len(here.unobstructed) != len(viewpoints):
                raise ValueError(f"`unobstructed` must cover all {len(viewpoints)} viewpoints")
        for there, unobstructed in zip(viewpoints, here.unobstructed, strict=True):
            if unobstructed and there.included:
                graph.add_edge(here.image_id, there.image_id, weight=math.dist(here.position, there.position))
    return graph
