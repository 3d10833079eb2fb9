import json
import math
import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from feature_files import encode, write_rows
from pytest import approx

from chiasm.data import buildings, photos
from chiasm.data.buildings import View, read_building
from chiasm.data.features import open_features, photo_key
from chiasm.data.routes import write_buildings
from chiasm.data.scenes import COLOURS
from chiasm.errors import DataError


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def corner(**nodes):
    """North from a to b, then east and up to c. No edge reaches d."""
    views = [{"image": "b/north.png", "heading": 0.1}, {"image": "b/east.png", "heading": 1.5}]
    usual = {
        "a": {"position": [0, 0], "image": "a.png"},
        "b": {"position": [0, 2], "views": views},
        "c": {"position": [3, 2, 4], "image": "c.png"},
        "d": {"position": [9, 9], "image": "d.png"},
    }
    return {"nodes": usual | nodes, "edges": [["c", "b"], ["a", "b"]]}


def connectivity():
    """Only b names the edge between a and b, and x is not included."""
    places = {"a": (0, "x"), "b": (3, "ax"), "x": (1, "ab")}
    return [
        {"image_id": name, "pose": [0, 0, 0, at, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 1], "included": name != "x"}
        | {"unobstructed": [other in joined for other in places]}
        for name, (at, joined) in places.items()
    ]


def test_own_graph(tmp_path):
    building = read_building(write(tmp_path / "graph.json", corner()))
    assert building.positions["b"] == (0, 2, 0)
    assert building.neighbours == {"a": ("b",), "b": ("a", "c"), "c": ("b",), "d": ()}
    assert building.views["a"] == (View(tmp_path / "a.png", 0),)
    assert building.distances["a"] == {"a": 0, "b": 2, "c": 7}
    assert building.distances["d"] == {"d": 0}
    assert [math.degrees(building.heading(*move)) for move in ("ab", "bc", "ba", "cb")] == approx(
        [0, 90, 180, 270]
    )
    faced = [building.facing("b", heading).source.stem for heading in (6, 1, 3, -1, 1 + 2 * math.tau)]
    assert faced == ["north", "east", "east", "north", "east"]


def test_the_digest_is_of_the_graph_alone(tmp_path):
    def digest(content, name="graph.json"):
        return read_building(write(tmp_path / name, content)).digest

    respelt = {
        "nodes": dict(reversed(corner(a={"position": [0.0, 0, 0], "image": "z.png"})["nodes"].items())),
        "edges": [["b", "a"], ["a", "b"], ["b", "c"], ["d", "d"]],
    }
    assert digest(respelt, "other.json") == digest(corner())
    moved, cut = corner(a={"position": [0, 1], "image": "a.png"}), corner() | {"edges": [["a", "b"]]}
    assert len({digest(corner()), digest(moved), digest(cut)}) == 3


def test_matterport(tmp_path):
    path = write(tmp_path / "scan_connectivity.json", connectivity())
    building = read_building(path)
    assert building.positions == {"a": (0, 1, 2), "b": (3, 1, 2)}
    assert building.neighbours == {"a": ("b",), "b": ("a",)}
    assert [view.source for view in building.views["a"]] == [
        tmp_path / f"scan_a_{index}.jpg" for index in range(12, 24)
    ]
    east = read_building(path, tmp_path / "views").facing("a", building.heading("a", "b"))
    assert east == (tmp_path / "views/scan_a_15.jpg", approx(math.pi / 2))


def test_real_paths_follow_the_edges(shared):
    folder = shared / "reference/samples/r2r"
    building = read_building(folder / "connectivity/8194nk5LbLH_connectivity.json")
    routes = json.loads((folder / "R2R_val_unseen.json").read_text())
    routes = [route for route in routes if route["scan"] == "8194nk5LbLH"]
    assert routes
    for route in routes:
        assert all(there in building.neighbours[here] for here, there in pairwise(route["path"]))
        assert building.distances[route["path"][0]][route["path"][-1]] == approx(route["distance"], abs=0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (corner() | {"edges": [["a", "z"]]}, "there is no node 'z'"),
        (corner() | {"edges": [["a"]]}, "edges[0]"),
        (corner(a={"position": [0, 0], "views": []}), "node 'a' has no views"),
        (corner(a=corner()["nodes"]["b"] | {"image": "a.png"}), "node 'a' has both"),
        (corner(a={"position": [0], "image": "a.png"}), "nodes.a.position"),
        (corner(a={"position": [0, math.nan], "image": "a.png"}), "finite"),
        (corner(a={"position": [0, 0], "views": [{"image": "a.png", "heading": math.inf}]}), "finite"),
        (corner(e={"position": [0, 0], "image": "e.png"}), "5 nodes; the limit is 4"),
        ({"nodes": {}}, "edges: it is missing"),
        ([], "it has no nodes"),
        (None, "it is neither"),
        ([connectivity()[0]], "viewpoint a: `unobstructed` must cover"),
        ([connectivity()[0]] * 3, "viewpoint a: it is listed twice"),
    ],
)
def test_a_bad_graph_is_named_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(buildings, "MAX_NODES", 4)
    with pytest.raises(DataError, match=re.escape(cause)) as refusal:
        read_building(path := write(tmp_path / "graph.json", content))
    assert str(refusal.value).count(str(path)) == 1


def test_an_absent_graph(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*graph\.json"):
        read_building(tmp_path / "graph.json")


@pytest.mark.parametrize("lineidx", [False, True])
def test_each_stored_view_is_a_photo(tmp_path, lineidx):
    # The second viewpoint's id would pass for a width in bottom-up's layout.
    stored = dict(zip(("7", "a"), np.random.default_rng(0).random((2, 36, 8), np.float32), strict=True))
    rows = [("scan", name, 640, 480, 60, encode(views)) for name, views in stored.items()]
    files = open_features([str(write_rows(tmp_path / "views.tsv", rows, "\r\n", lineidx))])
    assert (files.width, files.has_boxes, files.extractors) == (8, True, {"resnet-152-views"})
    assert "scan_7_35" in files and "scan_7_36" not in files
    building = read_building(write(tmp_path / "scan_connectivity.json", connectivity()))
    for index, view in enumerate(building.views["a"], 12):
        photo = files[photo_key(view.source.name)]
        assert np.array_equal(photo.features, stored["a"][index : index + 1])
        assert (photo.boxes.tolist(), photo.size) == ([[0, 0, 1, 1]], (640, 480))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([encode(np.ones(35))], "do not divide into 36 views"),
        ([encode(np.ones(36))[:-1]], "cut short"),
        ([encode(np.full(36, np.nan))], "NaN"),
        ([], "5 columns, not 6"),
    ],
)
def test_a_bad_viewpoint_spoils_only_its_own_views(tmp_path, cells, cause):
    rows = [("scan", "a", 640, 480, 60, encode(np.ones(36))), ("scan", "b", 640, 480, 60, *cells)]
    files = open_features([str(write_rows(tmp_path / "views.tsv", rows))])
    assert files["scan_a_0"].features.shape == (1, 1)
    with pytest.raises(DataError, match=rf"'scan_b_3' in .*views\.tsv: .*{cause}"):
        files["scan_b_3"]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Each building, with its routes."""
    table, routes = write_buildings(tmp_path_factory.mktemp("buildings"), 10), defaultdict(list)
    for row in map(json.loads, table.read_text().splitlines()):
        routes[row["graph"]].append(row)
    return {read_building(table.parent / graph): rows for graph, rows in routes.items()}


def test_generated_buildings_are_distinct_and_in_one_split(generated):
    splits = [{row["split"] for row in rows} for rows in generated.values()]
    assert splits == [{"train"}] * 8 + [{"val"}, {"test"}]
    assert len({building.digest for building in generated}) == 10
    assert len({row["id"] for rows in generated.values() for row in rows}) == 120
    sources = [view.source for each in generated for views in each.views.values() for view in views]
    assert len(set(map(photos.digest, sources))) == len(sources)


def test_looking_leads_along_each_route(generated):
    names = {rgb: name for name, rgb in COLOURS.items()}
    for building, rows in generated.items():
        exits = defaultdict(dict)
        for here, neighbours in building.neighbours.items():
            for there in neighbours:
                view = photos.decode(building.facing(here, building.heading(here, there)).source)
                exits[here][names[view.getpixel((32, 32))]] = there
                assert building.distances[here][there] > 3
            assert len(exits[here]) == len(neighbours)
        for row in rows:
            walk = row["path"][:1]
            for colour in re.findall(r"the (\w+) room", row["text"]):
                walk.append(exits[walk[-1]][colour])
            assert walk == row["path"] and 2 <= len(walk) <= 4
            length = sum(building.distances[here][there] for here, there in pairwise(walk))
            assert length == approx(building.distances[walk[0]][walk[-1]])


def test_the_seed_decides_the_buildings(tmp_path):
    tables = [write_buildings(tmp_path / str(n), 1, seed).read_text() for n, seed in enumerate((0, 0, 1))]
    assert tables[0] == tables[1] != tables[2]
