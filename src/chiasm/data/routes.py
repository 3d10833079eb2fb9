"""Generated buildings of coloured rooms, and routes through them. For tests and benchmarks.

An instruction names rooms and never a direction, so it cannot be followed without looking.
"""

import json
import math
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from PIL import Image

from chiasm.data.buildings import heading_between
from chiasm.data.output import write_rows
from chiasm.data.scenes import COLOURS, split_of

VIEW_SIDE = 64
ROUTES_IN_BUILDING = 12

_ROOMS_ON_SIDE = 3
_METRES_APART = 4  # Stopping next door to the goal must fail, and within 3 m counts as arriving.
_METRES_ASKEW = 0.2  # So that no two buildings are one graph, and one way is always the shortest.
_WALLS = 3
_MOST_ROOMS_IN_ROUTE = 4
_FLOOR = VIEW_SIDE // 8


def write_buildings(folder: Path, count: int, seed: int = 0) -> Path:
    """`buildings/`, and a table of routes. A tenth of the buildings are for val, and a tenth for test."""
    rows: list[dict[str, Any]] = []
    for number in range(count):
        rng, graph = np.random.default_rng([seed, number]), f"buildings/{number:05}/graph.json"
        _save(plan := _invent_plan(rng), folder / graph, rng)
        rows += [
            {
                "id": f"{number:05}-{rank}",
                "text": _instruction([plan.nodes[room]["colour"] for room in route[1:]]),
                "graph": graph,
                "path": route,
                "heading": round(rng.uniform(0, math.tau), 3),
                "split": split_of(number),
            }
            for rank, route in enumerate(_routes(plan, rng))
        ]
    write_rows(path := folder / "routes.jsonl", rows)
    return path


def _invent_plan(rng: np.random.Generator) -> nx.Graph:
    plan, palette = nx.grid_2d_graph(_ROOMS_ON_SIDE, _ROOMS_ON_SIDE), rng.permutation(list(COLOURS)).tolist()
    for (x, y), room in plan.nodes(data=True):
        position = np.array([x, y]) * _METRES_APART + rng.uniform(-_METRES_ASKEW, _METRES_ASKEW, 2)
        # This pattern gives a room and its four neighbours five different colours.
        room.update(position=tuple(position.round(3).tolist()), colour=palette[(x + 2 * y) % 5])
    for _ in range(_WALLS):
        needed = set(map(frozenset, nx.bridges(plan)))
        spare = [door for door in plan.edges if frozenset(door) not in needed]
        plan.remove_edge(*spare[rng.integers(len(spare))])
    for here, there, door in plan.edges(data=True):
        door["weight"] = math.dist(plan.nodes[here]["position"], plan.nodes[there]["position"])
    return nx.relabel_nodes(plan, {(x, y): f"x{x}y{y}" for x, y in plan})


def _routes(plan: nx.Graph, rng: np.random.Generator) -> list[list[str]]:
    shortest = [route for _, routes in nx.all_pairs_dijkstra_path(plan) for route in routes.values()]
    fitting = [route for route in shortest if 1 < len(route) <= _MOST_ROOMS_IN_ROUTE]
    return [fitting[index] for index in rng.permutation(len(fitting))[:ROUTES_IN_BUILDING]]


def _instruction(colours: list[str]) -> str:
    return f"walk to {', then '.join(f'the {colour} room' for colour in colours)}, and stop"


def _save(plan: nx.Graph, path: Path, rng: np.random.Generator) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nodes = {}
    for name, here in plan.nodes(data=True):
        views = []
        for neighbour in plan[name]:
            there, image = plan.nodes[neighbour], f"{name}-{neighbour}.png"
            _view(here["colour"], there["colour"], rng).save(path.parent / image, compress_level=1)
            views.append({"image": image, "heading": heading_between(here["position"], there["position"])})
        nodes[name] = {"position": here["position"], "views": views}
    path.write_text(json.dumps({"nodes": nodes, "edges": list(plan.edges)}), encoding="utf-8")


def _view(here: str, there: str, rng: np.random.Generator) -> Image.Image:
    """The next room, over a strip of this room's floor by which an agent can tell that it has arrived."""
    pixels = np.full((VIEW_SIDE, VIEW_SIDE, 3), COLOURS[there], np.uint8)
    pixels[-_FLOOR:] = COLOURS[here]
    pixels[:2] -= rng.integers(0, 8, pixels[:2].shape, np.uint8)  # Grain, lest two views be equal.
    return Image.fromarray(pixels)
