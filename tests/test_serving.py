"""The HTTP service, over real connections. benchmarks/serve.py puts it under load."""

import base64
import io
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from serving import ODD_KIND, ODD_NAME, client, running, served  # noqa: F401

from chiasm.serving import limits
from chiasm.serving.batching import Batcher
from chiasm.serving.service import Service

# ruff: noqa: F811
VQA = {"run": "mixed", "task": "vqa"}


def encoded(content):
    return base64.b64encode(content if isinstance(content, bytes) else content.read_bytes()).decode()


def close_to(value):
    if isinstance(value, dict):
        return {name: close_to(each) for name, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return [close_to(each) for each in value]
    return pytest.approx(value, abs=1e-4, rel=1e-3) if isinstance(value, float | np.floating) else value


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("It never came about.")


@contextmanager
def held(client):
    """The models' thread is kept busy, so that requests gather."""
    batcher, begun, release = client.service.batcher, threading.Event(), threading.Event()
    batcher.submit(None, lambda _: [(begun.set(), release.wait())], None)
    begun.wait()
    try:
        yield lambda count: wait_until(lambda: len(batcher._jobs) == count)
    finally:
        release.set()


def at_once(client, path, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool, held(client) as wait_for:
        replies = [pool.submit(client.post, path, json=body) for body in bodies]
        wait_for(len(bodies))
    return [reply.result() for reply in replies]


def spied(monkeypatch, owner, method):
    """The size of each batch."""
    sizes, real = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda each, **more: (sizes.append(len(each)), real(each, **more))[1])
    return sizes


def test_it_says_what_is_served(client, served):
    info = client.get("/info").json()
    tasks = {run["name"]: {each["task"]: each for each in run["tasks"]} for run in info["runs"]}
    assert list(tasks["mixed"]) == ["vqa", "grounding", "choice", "generate"]
    assert tasks["mixed"]["grounding"]["required"] == ["image", "text"]
    assert list(tasks[served["zero"].path.name]) == ["classify", "retrieval"]
    assert [(each["name"], each["items"]) for each in info["indexes"]] == [("gallery", 7)]


def test_the_reference_and_the_schema_stand_alone(client):
    schema, reference = client.get("/openapi.json"), client.get("/docs").text
    assert set(re.findall(r'#/components/schemas/(\w+)"', schema.text)) <= {
        *schema.json()["components"]["schemas"]
    }
    assert all(path in reference for path in schema.json()["paths"]) and "<code>rerank</code>" in reference
    assert not re.search(r"https?://", reference + client.get("/").text)
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]


@pytest.mark.parametrize(
    ("task", "inputs"),
    [
        ("vqa", {"text": "什么颜色? what colour is the cross?", "context": "a fact"}),
        ("grounding", {"text": "a red circle", "span": [6, 12]}),
        ("choice", {"text": "what shape is it?", "choices": ["a circle, or two", "[a cross]"]}),
        ("generate", {"beams": 2, "max_tokens": 6, "require": ["cross"]}),
    ],
)
def test_json_and_forms_get_the_python_apis_answer(client, served, task, inputs):
    photo, asked = served["photos"][0], {"run": "mixed", "task": task, **inputs}
    expected = close_to(served["mixed"].predict(image=photo, task=task, **inputs))
    assert client.post("/predict", json=asked | {"image": encoded(photo)}).json() == expected
    form = {name: str(value) if name == "span" else value for name, value in asked.items()}
    assert client.post("/predict", data=form, files={"image": photo.read_bytes()}).json() == expected


def test_zero_shot_labels_vectors_and_pictures(client, served):
    photo, zero = served["photos"][1], served["zero"]
    name, files = {"run": zero.path.name}, {"image": photo.read_bytes()}
    found = client.post("/predict", data=name | {"labels": "猫,dog"}, files=files).json()
    assert found == close_to(zero.predict(image=photo, labels=["猫", "dog"]))
    found = client.post("/embed", json=name | {"image": f"data:image/png;base64,{encoded(photo)}"}).json()
    assert found == close_to({"vector": zero.embed(image=photo)})
    asked = {"task": "grounding", "text": "a red circle", "word": "circle"}
    drawn = Image.open(io.BytesIO(client.post("/draw", data=asked | {"run": "mixed"}, files=files).content))
    assert np.abs(np.asarray(drawn, float) - served["mixed"].draw(photo, **asked)).mean() < 2  # JPEG's loss


def test_like_requests_share_a_batch_and_a_bad_one_fails_alone(client, served, monkeypatch):
    run, photos = served["mixed"], served["photos"]
    good = [{"image": each, "text": f"what shape is thing {n}?"} for n, each in enumerate(photos[:4])]
    expected = [run.predict(**each, task="vqa") for each in good]
    assert len({each["confidence"] for each in expected}) == 4
    bad = [{"image": photos[5].read_bytes()[:200], "text": "what?"}, {"image": photos[5]}]
    bodies = [VQA | each | {"image": encoded(each["image"])} for each in good + bad]
    sizes = spied(monkeypatch, run, "predict_each")
    *replies, other = at_once(client, "/predict", [*bodies, bodies[0] | {"task": "grounding"}])
    assert sorted(sizes) == [1, 6] and "box" in other.json()
    assert [each.json() for each in replies[:4]] == close_to(expected)
    assert [each.status_code for each in replies[4:]] == [422, 422]
    assert "cannot read the photo" in replies[4].text and "got no text" in replies[5].text


def test_a_seed_gives_one_sample_whoever_else_asks(client, served):
    asked = {"task": "generate", "temperature": 2, "sampling_seed": 1, "max_tokens": 6}
    expected = close_to(served["mixed"].predict(image=(photo := served["photos"][0]), **asked))
    replies = at_once(client, "/predict", [asked | {"run": "mixed", "image": encoded(photo)}] * 2)
    assert [each.json() for each in replies] == [expected] * 2


def test_a_crash_in_a_batch_is_only_its_causes(client, served, monkeypatch):
    def crashing(each, **options):
        if {"text": "crash"} in each:
            raise OSError(f"Cannot read {Path.home()}")
        return real(each, **options)

    real = served["mixed"].embed_each
    monkeypatch.setattr(served["mixed"], "embed_each", crashing)
    replies = at_once(client, "/embed", [{"run": "mixed", "text": text} for text in ("a", "crash", "b")])
    assert [each.status_code for each in replies] == [200, 500, 200]
    assert str(Path.home()) not in replies[1].text


def test_batches_keep_to_their_size_and_no_kind_waits_for_ever():
    batcher, batches = Batcher(2), []
    for job in ("a1", "b1", "a2", "a3", "x1", "x2", "b2"):
        batcher.submit(None if job[0] == "x" else job[0], lambda each: batches.append(each) or each, job)
    batcher.submit(None, lambda _: [batcher.close()], None)
    batcher.run()
    assert batches == [["a1", "a2"], ["b1", "b2"], ["a3"], ["x1"], ["x2"]]


def test_uploads_are_not_cached(client, served, monkeypatch, tmp_path):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path))
    body = {"image": encoded(served["photos"][7]), "text": "never seen before"}
    for path, fields in ("/predict", VQA), ("/embed", {"run": "mixed"}), ("/search", {}):
        assert client.post(path, json=body | fields).status_code == 200
    assert not list(tmp_path.iterdir())


def test_search_is_the_indexs_own_with_addresses_for_paths(client, served):
    index, photo = served["gallery"], served["photos"][2]
    bodies = [{"image": encoded(photo), "k": 3}, {"text": "红色"}, {"image": encoded(b"no photo")}, {}]
    replies = at_once(client, "/search", bodies)
    assert [each.status_code for each in replies] == [200, 200, 422, 422]
    for reply, expected in zip(replies, (index.search(image=photo, k=3), index.search("红色")), strict=False):
        found, paths = reply.json()["results"], {"image": None, "file": None}
        assert [each | paths for each in found] == close_to([each | paths for each in expected])
    best = Image.open(io.BytesIO(client.get(replies[0].json()["results"][0]["image"]).content))
    assert np.abs(np.asarray(best, float) - Image.open(photo)).mean() < 2
    told = replies[0].text + client.get("/items").text + client.get("/info").text
    assert str(photo.parents[2]) not in told


def test_names_and_filters_stay_text(client):
    [found] = client.post("/search", json={"text": "a", "where": {"kind": ODD_KIND}}).json()["results"]
    assert found["id"] == ODD_NAME
    assert Image.open(io.BytesIO(client.get(found["image"] + "&size=32").content)).size == (32, 32)
    assert len(client.get("/items", params={"where": "kind=plain"}).json()["items"]) == 6
    assert client.post("/search", json={"text": "a", "where": "kind='a' OR 1=1"}).status_code == 422
    assert client.post("/search", json={"text": "a", "where": {"1=1 OR kind": "a"}}).status_code == 422


def test_only_indexed_photos_are_served(client, served):
    outside = served["photos"][8]
    for name in (str(outside), outside.name, f"../images/{outside.name}", "' OR '1'='1", ""):
        assert client.get("/photo", params={"id": name}).status_code == 404
    assert client.get("/%2e%2e/app.py").status_code == client.get("/docs.html").status_code == 404
    inside = served["photos"][3]
    content = inside.read_bytes()
    try:
        inside.write_text("a secret, in its place")
        reply = client.get("/photo", params={"id": inside.name})
    finally:
        inside.write_bytes(content)
    assert reply.status_code == 404 and "secret" not in reply.text and str(inside) not in reply.text


def test_no_field_names_a_file_on_the_server(client, served):
    """Each of these paths would work in Python."""
    path, run = str(served["photos"][0]), str(served["mixed"].path)
    asked, choice = VQA | {"text": "what?"}, {"run": "mixed", "task": "choice", "text": "which?"}
    refused = [asked | {"image": each} for each in (path, [path], {"path": path}, f"['{path}']")]
    refused += [asked | {"image": f"{client.base_url}/photo?id=00000.png"}]
    refused += [asked | {name: path} for name in ("video", "data", "facts", "features", "graph", "column")]
    refused += [
        choice | {"choices": [{"image": path}] * 2},
        choice | {"choices": f'[{{"image": "{path}"}}, "b"]'},
    ]
    for body in refused:
        reply = client.post("/predict", json=body)
        assert reply.status_code == 422 and "Cannot use" in reply.json()["error"], body
    assert client.post("/predict", data=asked | {"image": path}).status_code == 422
    assert client.post("/predict", json=asked | {"run": run}).status_code == 404
    assert client.post("/search", json={"text": "a", "rerank": run}).status_code == 404


def test_messages_name_runs_and_not_their_folders(client, served):
    zero = served["zero"]
    reply = client.post("/predict", json={"run": zero.path.name, "task": "grounding", "text": "a"})
    assert reply.status_code == 422 and reply.json()["error"].startswith(f"{zero.path.name} never trained")
    said = client.service.catalogue.for_clients(
        "cannot read /data/a.jpg: 1/2 of C:\\b.png. See --task or `chiasm --help`."
    )
    assert said == "cannot read a file: 1/2 of a file. See task or `chiasm --help`."


@pytest.mark.parametrize(
    ("content", "kind", "status"),
    [
        (b"{", "application/json", 400),
        (b"[" * 5000, "application/json", 400),
        (b'{"text": "\\ud83d"}', "application/json", 400),
        (b"[" + b"[]," * limits.VALUES + b"0]", "application/json", 400),
        (b"[]", "application/json", 422),
        (b'{"text": "a"}', "application/json", 422),  # Which run?
        (b'{"run": "mixed", "text": "' + b"a" * (limits.CHARACTERS + 1) + b'"}', "application/json", 422),
        (b"junk", "multipart/form-data; boundary=x", 400),
        (b'{"text": "a"}', "text/plain", 415),
    ],
    ids=range(9),
)
def test_a_bad_body_gets_one_short_message(client, content, kind, status):
    reply = client.post("/embed", content=content, headers={"content-type": kind})
    assert reply.status_code == status and 0 < len(reply.json()["error"]) < 200


def answer_to_unfinished(client, headers, sent=b""):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    connection.putrequest("POST", "/embed")
    for name, value in ({"Content-Type": "application/json"} | headers).items():
        connection.putheader(name, value)
    connection.endheaders(sent)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_a_body_is_refused_without_waiting_for_its_end(client, monkeypatch):
    status, message = answer_to_unfinished(client, {"Content-Length": limits.BODY_BYTES + 1})
    assert status == 413 and "32 MiB" in message
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    chunks = (b"100\r\n" + b" " * 256 + b"\r\n") * 4
    assert answer_to_unfinished(client, {"Transfer-Encoding": "chunked"}, chunks)[0] == 413
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert answer_to_unfinished(client, {"Content-Length": 10})[0] == 408


def test_too_many_pixels_are_refused_before_the_queue(client):
    Image.new("1", (6000, 6000)).save(half := io.BytesIO(), "PNG")
    choices = [{"image": encoded(half.getvalue())}] * 2
    with held(client):
        reply = client.post("/predict", json={"run": "mixed", "task": "choice", "choices": choices})
    assert reply.status_code == 413 and f"{limits.PIXELS:,}" in reply.text


@pytest.mark.parametrize(("limit", "value"), [("WAITING_REQUESTS", 2), ("WAITING_BYTES", 2500)])
def test_a_full_queue_refuses_at_once_and_recovers(client, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    body = {"run": "mixed", "text": "a" * 1000}
    with ThreadPoolExecutor(2) as pool, held(client) as wait_for:
        waiting = [pool.submit(client.post, "/embed", json=body) for _ in range(2)]
        wait_for(2)
        refused = client.post("/embed", json=body)
        assert client.get("/health").status_code == 200
    assert refused.status_code == 503 and refused.headers["retry-after"]
    assert [each.result().status_code for each in waiting] == [200, 200]
    assert client.post("/embed", json=body).status_code == 200


def test_another_sites_page_cannot_use_it(client):
    for headers in (
        {"host": "shop.example"},
        {"host": "localhost.example:80"},
        {"host": "[::1"},
        {"origin": "https://shop.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert client.get("/info", headers=headers).status_code == 403, headers
    for host in ("localhost:9", "[::1]:9"):  # as through a tunnel
        assert client.get("/info", headers={"host": host, "origin": f"http://{host}"}).status_code == 200
    assert client.get("/", headers={"sec-fetch-site": "cross-site"}).status_code == 200  # A link works.


def test_a_token_guards_all_but_the_pages(served, monkeypatch):
    monkeypatch.setenv("CHIASM_TOKEN", token := "s3cret-token")
    with running(served["gallery"]) as client:
        for path in client.get("/openapi.json").json()["paths"]:
            assert client.get(path).status_code == client.post(path).status_code == 401
        for wrong in (token, f"Bearer {token}x", "Bearer", "Bearer é".encode()):
            assert client.get("/info", headers={"authorization": wrong}).status_code == 401
        assert client.get("/info", headers={"authorization": f"Bearer {token}"}).status_code == 200
        assert client.get("/").status_code == 200


def test_what_cannot_be_served_is_refused_at_the_start(cli, towers, monkeypatch, tmp_path):
    monkeypatch.delenv("CHIASM_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([towers, "--port", taken.getsockname()[1]], "Cannot listen"),
            ([towers, "--host", "0.0.0.0"], "needs a token"),
            ([towers, "--token", ""], "A token is"),
            ([tmp_path, "--port", 0], "run folder"),
        ):
            outcome = cli("serve", *arguments)
            assert outcome.code == 2 and cause in outcome.err and "Traceback" not in outcome.err


def test_ctrl_c_lets_a_request_finish_and_the_token_is_never_shown(cli, towers, monkeypatch):
    def run_with_a_client(service):
        headers = {"authorization": "Bearer s3cret"}
        with httpx.Client(trust_env=False, headers=headers) as client, ThreadPoolExecutor(1) as pool:
            service.batcher.submit(None, lambda _: [interrupt(service)], None)
            replies.append(pool.submit(client.post, f"{service.url}/embed", json={"text": "a"}))
            run(service)

    def interrupt(service):
        try:
            wait_until(lambda: service.batcher._jobs)
        finally:
            signal.raise_signal(signal.SIGINT)

    run, replies = Service.run, []
    monkeypatch.setattr(Service, "run", run_with_a_client)
    outcome = cli("serve", towers, "--port", 0, "--token", "s3cret")
    assert outcome.code == 0 and "Serving" in outcome.err and "s3cret" not in outcome.out + outcome.err
    assert replies[0].result().status_code == 200
    socket.create_server(("127.0.0.1", replies[0].result().url.port)).close()


def test_the_guide_states_the_limits():
    guide = (Path(__file__).parents[1] / "docs/serving.md").read_text("utf-8")
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        assert (f"{value >> 20} MiB" if name.endswith("BYTES") else f" {value:,} ") in guide, name
