"""The server, through the clients that people use. Every server here listens on loopback."""

import base64
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import jevbench
import pytest
import typesafe_sdk as sdk

import zoo
from tests.serving.support import (
    DECISIONS,
    PATH,
    PATIENCE,
    STATE,
    ZSTD,
    Gate,
    is_up,
    png,
    same,
    samples,
    serving,
)
from tests.support import COLOURS, QUESTIONS, wait_for
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model.cache import TorsoCache
from zoo.packages.loading import find_model
from zoo.serving import server as server_module
from zoo.serving.batching import Batcher
from zoo.serving.bodies import zstd
from zoo.serving.pool import ModelPool
from zoo.serving.server import Server, key_for
from zoo.serving.settings import Limits, Refusal


def client(server, key="unused"):
    return sdk.TypeSafeClient(api_key=key, base_url=server.url, timeout=PATIENCE)


def large(state):
    """A request that takes several passes. No two of its questions are alike."""
    wordings = [f"is {number} a " + "big red ball " * (20 + number % 7) for number in range(256)]
    return {
        "state": state,
        "questions": {f"q{n}": {"type": "noul", "instructions": w} for n, w in enumerate(wordings)},
    }


def sending(server, body, missing=0):
    """A connection that has sent a request, but for the body's last `missing` bytes."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), PATIENCE)
    head = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    connection.sendall(head + body[: len(body) - missing])
    return connection


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def test_the_sdk_works_unchanged(server, local):
    questions = {
        "ball": sdk.Noul(instructions="is it a ball"),
        "colour": sdk.Choice(instructions="which colour", criteria=QUESTIONS["colour"]["criteria"]),
        "size": sdk.Score(instructions="how big", criteria=QUESTIONS["size"]["criteria"]),
    }
    with client(server) as api:
        for state in (STATE, {"notes": "a large green box " * 80}):  # the SDK compresses the second
            reply, expected = api.system_one(state, questions), local[0].decide(state).answers
            assert reply.model == local[0].name and reply.request_id
            assert reply.answers["ball"].noul == pytest.approx(expected["ball"].noul, abs=1e-4)
            assert reply.answers["colour"].choice == expected["colour"].choice
            assert reply.answers["size"].score == pytest.approx(expected["size"].score, abs=1e-4)
        assert [model.name for model in api.models.list().models] == [model.name for model in local]
        with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="context window is 2048"):
            api.system_one("a " * 3000, questions)
        with pytest.raises(sdk.TypeSafeNotFoundError, match="unknown model 'other'"):
            api.system_one(STATE, questions, model="other")


def test_images_by_every_route_give_the_answer_of_python(server, local):
    model, asked = local[2], {"ball": QUESTIONS["ball"]}
    expected, blind = (model.decide("a ball", asked, images) for images in ([png("red")], None))
    assert not same(expected, blind)
    encoded, image = base64.b64encode(png("red")).decode(), sdk.Image(png("red"))
    entry = {"type": "image", "format": "png", "data_base64": encoded}
    for body in ({"state": "a ball", "images": [encoded]}, {"state": "P a ball", "assets": {"P": entry}}):
        assert same(
            server.http.post(PATH, json={"model": model.name, "questions": asked, **body}).json(), expected
        )
    with client(server) as api:
        for state in (f"a ball {image}", [image, "a ball"]):
            reply = api.system_one(
                state, asked, model=model.name, assets={str(image): image} if isinstance(state, str) else None
            )
            assert reply.answers["ball"].noul == pytest.approx(expected.answers["ball"].noul, abs=1e-4)
        with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="text-only"):
            api.system_one([image], asked)


def test_a_request_cannot_name_a_file_or_a_url(server, local):
    for name in ("photo.png", "AAAA"):  # the second is also valid base64
        Path(name).write_bytes(png("red"))
        assert local[2].decide("a", images=[name]).answers
    for name in ("photo.png", "AAAA", str(Path("photo.png").absolute()), f"{server.url}/health"):
        for body in (
            {"images": [name]},
            {"images": name},
            {"assets": {"P": name}},
            {"assets": {"P": {"path": name}}},
        ):
            assert (
                server.http.post(PATH, json={"model": local[2].name, "state": "P", **body}).status_code == 422
            )


def test_the_coherence_kit_finds_no_dependence_on_other_questions(server):
    backend = jevbench.systemone(server.url + PATH, model="jev-latest", api_key_env=None)
    report = jevbench.evaluate(
        backend, suite="examples", dimensions=["BAT"], cache=None, bootstrap=10, tolerance=0.001
    )
    assert report.dimensions["BAT"] == 1


MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="request"\r\n\r\n%s\r\n'


def choice(count):
    return json.dumps(
        {"state": "", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(range(count))}}}
    )


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ('{"state": "\\ud800"}', {}, 422, "lone surrogate"),
        ('{"state": "a", "model": "\\ud800"}', {}, 404, "unknown model"),
        ('{"state": ' + "[" * 2000 + "]" * 2000 + "}", {}, 422, "nested more than 64"),
        (choice(256), {}, 422, "options per choice"),
        ('{"state": "a", "state": "b"}', {}, 422, "'state' is given twice"),
        ("[]", {}, 422, "must be an object"),
        (b"\xff\x00{", {}, 422, "not valid JSON"),
        ('{"state": "a", "model": 3}', {}, 422, "`model` must be text"),
        (json.dumps({"state": "a", "images": ["AAAA"] * 9}), {}, 422, "at most 8"),
        (lambda: json.dumps({"state": "a " * (2 << 20)}), {}, 422, "context window"),
        (lambda: b" " * (50 << 20), {}, 413, "limit of 20 MB"),
        (lambda: zstd.compress(b" " * (50 << 20)), ZSTD, 413, "limit of 20 MB"),
        (zstd.compress(b'{"state": "a"}')[:-3], ZSTD, 400, "not valid zstd"),
        ("{}", {"content-encoding": "br"}, 415, "is not zstd"),
        (PART % b'{"state": "a"}', MULTIPART, 400, "last boundary"),
        ("--b\r\nno header\r\n\r\n", MULTIPART, 400, "not valid multipart"),
        (
            PART % b'{"state": "P", "assets": {"P": {"part": "x"}}}' + b"--b--",
            MULTIPART,
            422,
            "no part named 'x'",
        ),
    ],
    ids=range(17),
)
def test_bad_bodies_get_one_clear_refusal(server, body, headers, status, message):
    reply = server.http.post(PATH, content=body() if callable(body) else body, headers=headers)
    assert reply.status_code == status and message in reply.json()["detail"]
    assert server.service.queued == 0


def test_sixteen_clients_get_their_serial_answers(server, local):
    requests = [{"model": local[n % 2].name, "state": f"{n} " + "red ball " * (n % 23)} for n in range(96)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda request: server.http.post(PATH, json=request).json(), requests))
    for number, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        assert same(reply, local[number % 2].decide(request["state"]))
    assert not same(local[0].decide(STATE), local[1].decide(STATE))


def test_waiting_requests_are_batched_and_a_failing_one_fails_alone(server, local, monkeypatch):
    states = ["first", "red", "poison", "blue"]
    expected = {state: local[0].decide(state) for state in states}
    gate = Gate(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(server.http.post, PATH, json={"state": "first"})]
        wait_for(lambda: gate.batches)
        sent += [pool.submit(server.http.post, PATH, json={"state": state}) for state in states[1:]]
        wait_for(lambda: len(server.service.batcher.waiting) == 4)
        gate.open()
    replies = dict(zip(states, (future.result() for future in sent), strict=True))
    assert sorted(gate.batches[1]) == ["blue", "poison", "red"]
    assert replies.pop("poison").status_code == 500
    assert all(same(reply.json(), expected[state]) for state, reply in replies.items())


def test_small_requests_and_health_wait_for_one_pass_of_the_large_ones(server, local, monkeypatch):
    expected, gate = local[0].decide(**large("one")), Gate(monkeypatch)
    with ThreadPoolExecutor(5) as pool:
        sent = [pool.submit(server.http.post, PATH, json=large("one"))]
        wait_for(lambda: gate.batches)
        sent += [pool.submit(server.http.post, PATH, json=large("two"))]
        wait_for(lambda: len(server.service.batcher.waiting) == 2)
        small = pool.submit(server.http.post, PATH, json={"state": "small"})
        health = pool.submit(server.http.get, "/health")
        wait_for(lambda: len(server.service.batcher.waiting) == 6)
        gate.open(4)  # the pass under way, and one for each model
        assert small.result().is_success and health.result().is_success
        gate.open()
    assert gate.batches[0] == ["one"]
    assert sorted(map(sorted, gate.batches[1:4])) == [["health"], ["health"], ["health", "small"]]
    assert gate.batches[4:8] == [["two"], ["one"], ["two"], ["one"]]
    assert same(sent[0].result().json(), expected)
    assert sent[0].result().json()["usage"] == expected.usage.model_dump()


def test_small_requests_cannot_starve_a_large_one(local, monkeypatch):
    gate, batcher = Gate(monkeypatch), Batcher(lambda *_: None)
    reply = batcher.submit(local[0], local[0].prepare(large("large")))
    for passes in range(1, 7):  # another small request arrives during every pass
        wait_for(lambda passes=passes: len(gate.batches) == passes)
        batcher.submit(local[0], local[0].prepare({"state": "small"}))
        gate.open(1)
    gate.open()
    assert len(reply.result(PATIENCE)[0].answers) == 256
    batcher.close()
    assert gate.batches[:6] == [["large"], ["small"]] * 3


def test_a_pass_waits_for_clients_that_were_just_answered_but_never_for_a_lone_one(local, monkeypatch):
    monkeypatch.setattr("zoo.serving.batching.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("zoo.serving.batching.PAUSE_SECONDS", 2 * PATIENCE)
    gate, batcher = Gate(monkeypatch), Batcher(lambda *_: None)

    def ask(state):
        return batcher.submit(local[0], local[0].prepare({"state": state}))

    gate.open(1)
    ask("alone").result(PATIENCE)
    ask("a")
    wait_for(lambda: len(gate.batches) == 2)
    ask("b")
    gate.open()
    wait_for(lambda: len(batcher.waiting) == 1)
    ask("a again").result(PATIENCE)
    monkeypatch.setattr("zoo.serving.batching.PAUSE_SECONDS", 0.001)
    ask("the last").result(PATIENCE)
    batcher.close()
    assert list(map(sorted, gate.batches)) == [["alone"], ["a"], ["a again", "b"], ["the last"]]


def test_work_stops_when_its_client_leaves(server, monkeypatch):
    gate, batcher = Gate(monkeypatch), server.service.batcher
    with sending(server, json.dumps(large("begun")).encode()):
        wait_for(lambda: gate.batches)
        with sending(server, b'{"state": "not begun"}'):
            wait_for(lambda: len(batcher.waiting) == 2)
    wait_for(lambda: all(request.future.cancelled() for request in batcher.waiting))
    gate.open()
    assert server.http.post(PATH, json={"state": "last"}).is_success
    wait_for(lambda: not batcher.waiting)
    assert gate.batches == [["begun"], ["last"]]


def test_stalled_uploads_hold_no_place_and_bounded_memory(folders):
    body = json.dumps({"state": STATE}).encode().ljust(1000)
    with serving(folders[0], limits=Limits(queue=2, body_bytes=1000)) as server, ExitStack() as stack:
        uploads = server.service.uploads
        silent = [stack.enter_context(sending(server, body, missing=1000)) for _ in range(128)]
        wait_for(lambda: len(uploads) == 128)
        stalled = []
        for held in (900, 1800):
            stalled.append(stack.enter_context(sending(server, body, missing=100)))
            wait_for(lambda held=held: uploads.held_bytes == held)
        assert server.http.post(PATH, content=body).is_success
        assert status_of(stalled[0]) == 408 and uploads.held_bytes == 900
        for connection, rest in ((stalled[1], body[-100:]), (silent[0], body)):
            connection.sendall(rest)
            assert status_of(connection) == 200
        assert (len(uploads), uploads.held_bytes, server.service.queued) == (127, 0, 0)


@pytest.mark.parametrize("recipe", ["quick", "probe"])
def test_a_tables_model_answers_over_http_as_in_python(checkpoint, recipe):
    lines = [f"{n} ball,a {colour} one,{stars}" for n in range(30) for stars, colour in enumerate(COLOURS, 1)]
    Path("t.csv").write_text("\n".join(["subject,body,stars", *lines]))
    zoo.train(
        checkpoint("llama"),
        "t.csv",
        "m",
        text="subject,body",
        label="stars",
        recipe=recipe,
        set={"max_steps": 2},
    )
    expected = zoo.load("m", precision="fp32").decide({"subject": "a ball", "body": "red"})
    with serving("m") as server, client(server) as api:
        state = {"body": "red", "subject": "a ball"}  # not in the order of training
        reply = server.http.post(PATH, json={"state": state}).json()
        assert api.system_one(state, zoo.load("m").spec.questions).answers.keys() == {"stars"}
        stored = zoo.load("m").spec.questions["stars"]
        levels = [{"label": level} for level in stored["criteria"]]
        question = {"type": "score", "instructions": stored.get("instructions", ""), "levels": levels}
        message = {"role": "user", "content": [{"type": "input_json", "data": state}]}
        body = {"model": "m", "input": [message], "questions": [question]}
        (answer,) = server.http.post(DECISIONS, json=body).json()["answers"]
        counted = {
            (labels["question"], labels["class"]): n for labels, n in samples(server, "zoo_answers_total")
        }
    assert answer["score"] == pytest.approx(expected.answers["stars"].score, abs=1e-4)
    assert counted == {("stars", str(expected.answers["stars"].value)): 3}
    assert same(reply, expected) and reply["usage"] == expected.usage.model_dump()
    for key in ("value", "needs_review"):
        assert reply["answers"]["stars"][key] == getattr(expected.answers["stars"], key)


def test_an_unknown_runtime_is_refused(cli, folders):
    assert "nonesuch" in cli("serve", folders[0], "--port", 0, "--runtime", "nonesuch", code=2).err


def test_each_name_reaches_its_own_model(server, local):
    def asked(name):
        reply = server.http.post(PATH, json={"state": STATE, "model": name})
        return reply.json().get("model", reply.status_code)

    first, second = (model.name for model in local[:2])
    assert [asked(name) for name in (second, f"{second}-latest", f"{first}-latest")] == [
        second,
        second,
        first,
    ]
    assert [asked(name) for name in ("jev-latest", "default", None)] == [first] * 3
    assert [asked(name) for name in ("other", "other-latest", "-latest")] == [404] * 3


def test_among_versions_a_name_means_the_one_that_the_registry_gives_it(folders):
    old, new = (zoo.add(folder, "stars", replace=True)["candidate"] for folder in folders[:2])
    pool = ModelPool([old, "stars"], "cpu", "fp32")
    assert [pool.find(name).name for name in ("stars", "stars-latest", old, "jev-latest")] == [
        new,
        new,
        old,
        old,
    ]
    with pytest.raises(Refusal, match="unknown model"):
        pool.find(f"{old}-latest")


def test_health_means_that_the_models_answer(server, monkeypatch):
    head = list(server.service.pool.served.values())[1].decider.runtime.network.heads[0]
    with monkeypatch.context() as patch:
        patch.setattr(head.q.bias, "data", head.q.bias.data * float("nan"))
        assert server.http.get("/health").status_code == 503
    assert server.http.get("/health").json() == {"status": "ok"}


def test_a_key_a_full_queue_and_the_metrics(folders, monkeypatch):
    monkeypatch.setenv("ZOO_API_KEY", "sesame")
    with serving(folders[0], limits=Limits(queue=1, questions=2)) as server:
        http, request = server.http, {"state": STATE, "questions": {"ball": QUESTIONS["ball"]}}
        assert [http.get(path).status_code for path in ("/v1/models", "/metrics", "/health")] == [
            401,
            401,
            200,
        ]
        with client(server, "wrong") as api, pytest.raises(sdk.TypeSafeAuthenticationError):
            api.system_one(**request)
        http.headers["Authorization"] = "Bearer sesame"
        assert "at most 2" in http.post(PATH, json={"state": "", "questions": QUESTIONS}).text
        gate = Gate(monkeypatch)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(http.post, PATH, json=request)
            wait_for(lambda: gate.batches)
            second = http.post(PATH, json=request)
            gate.open()
        assert (first.result().status_code, second.status_code, second.headers["Retry-After"]) == (
            200,
            429,
            "1",
        )
        counts = {labels["status"]: value for labels, value in samples(server, "zoo_requests_total")}
    assert counts == {"200": 1, "401": 1, "422": 1, "429": 1}


def test_any_other_host_needs_a_key_or_a_waiver(cli, monkeypatch):
    monkeypatch.delenv("ZOO_API_KEY", raising=False)
    monkeypatch.setattr(server_module, "_bind", lambda *_: pytest.fail("nothing may be bound"))
    for host in ("0.0.0.0", "::", "", "localhost.example"):
        assert "ZOO_API_KEY" in cli("serve", "any", "--host", host, code=2).err
    assert key_for("0.0.0.0", True) is key_for("::1", False) is key_for("localhost", False) is None
    monkeypatch.setenv("ZOO_API_KEY", "sesame")
    assert key_for("0.0.0.0", False) == key_for("0.0.0.0", True) == "sesame"


def test_a_port_in_use_is_named(cli, server):
    port = httpx.URL(server.url).port
    assert f"port {port}" in cli("serve", "any", "--port", port, code=2).err


@pytest.mark.parametrize("pass_ends", [True, False])
def test_sigterm_answers_what_it_can_and_waits_for_nothing_else(cli, folders, monkeypatch, pass_ends):
    """Where the pass never ends, and an upload never does, only the deadlines let the command return."""
    assert server_module.DRAIN_SECONDS + 2 * server_module.CLOSE_SECONDS <= 7  # which leaves 3 s to exit
    servers, gates, exits, run = [], [], [], Server.run
    monkeypatch.setattr(Server, "run", lambda self: servers.append(self) or run(self))
    monkeypatch.setattr(server_module, "DRAIN_SECONDS", PATIENCE if pass_ends else 0)
    monkeypatch.setattr(server_module, "CLOSE_SECONDS", PATIENCE if pass_ends else 0.5)
    monkeypatch.setattr("zoo.cli.serving.os", SimpleNamespace(_exit=exits.append))

    def interrupt():
        server = wait_for(lambda: servers)[0]
        with httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as http:
            wait_for(lambda: is_up(http))
        gates.append(gate := Gate(monkeypatch))
        with sending(server, b'{"state": "a"}') as running, sending(server, b'{"state": "b"}', 1) as arriving:
            wait_for(lambda: gate.batches and len(server.service.uploads))
            signal.raise_signal(signal.SIGTERM)
            wait_for(lambda: is_closed(server))
            if pass_ends:
                arriving.sendall(b"}")
                gate.open()
            return [status_of(running), status_of(arriving)]

    def is_closed(server):
        with socket.socket() as knocking:
            return knocking.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0

    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(interrupt)
        assert "Stopped" in cli("serve", folders[0], "--port", 0, "--precision", "fp32").err
    gates[0].open()
    assert (statuses.result(), exits) == (([200, 200], []) if pass_ends else ([503, 503], [0]))


def storages(decider):
    return {parameter.untyped_storage().data_ptr() for parameter in decider.torso.model.parameters()}


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_models_on_one_base_share_its_weights_even_at_other_depths(trained, family):
    whole, device, cache = find_model(trained(family)).weights, choose_device("cpu", "fp32"), TorsoCache()
    first_layers = {
        name: pair for name, pair in whole.adapter.factors.items() if name.startswith("layers.0.")
    }
    cut = replace(whole, adapter=whole.adapter.only(list(first_layers))).with_spec(layers=2)
    variants = [whole.with_spec(final_norm=False), whole, cut]
    shared = [Decider(weights, device, cache=cache) for weights in variants]
    assert storages(shared[0]) < storages(shared[1]) > storages(shared[2])
    for weights, decider in zip(variants, shared, strict=True):
        assert same(decider.decide(STATE), Decider(weights, device).decide(STATE))
    assert len({id(decider.prompt_encoder.tokens) for decider in shared}) == 1
    assert len({id(decider.image_encoder and decider.image_encoder.eyes.tower) for decider in shared}) == 1


def test_the_server_shares_a_base_and_a_model_alone_stays_merged(server, local, folders):
    first, second, alone = (model.decider for model in server.service.pool.served.values())
    assert storages(first) == storages(second)
    assert alone.decide(STATE) == local[2].decide(STATE)
    assert not any(module._forward_hooks for module in alone.torso.layers[0].mlp.modules())
    assert list(ModelPool([folders[0], folders[0]], "cpu", "fp32").served) == [first.name]
