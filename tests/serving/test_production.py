"""What a server in production needs: digests, new models without a gap, batches, and counts of answers."""

import base64
import json
import pickle
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zoo
from tests.serving.support import BATCH, PATH, STATE, Gate, png, same, samples, serving
from tests.support import QUESTIONS, wait_for, write_lines
from zoo.packages.loading import find_model
from zoo.registry import user_registry
from zoo.serving import following, pool
from zoo.serving.pool import ModelPool
from zoo.serving.settings import MAX_BATCH, Limits


@pytest.fixture
def digests(folders):
    return [find_model(folder).digest for folder in folders]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.02)


def ask(server, model=None):
    return server.http.post(PATH, json={"state": STATE, "model": model}).raise_for_status().json()


def gauge(server, name):
    return {(labels["model"], labels["digest"]): value for labels, value in samples(server, name)}


def test_every_interface_names_the_digest(cli, server, local, folders, digests):
    lines = cli("decide", folders[0], write_lines("in.jsonl", [{"state": STATE}]), "--precision", "fp32").out
    in_python = [model.decide(STATE).digest for model in (local[0], pickle.loads(pickle.dumps(local[0])))]
    assert {*in_python, json.loads(lines)["digest"], ask(server)["digest"]} == {digests[0]}
    assert [model["digest"] for model in server.http.get("/v1/models").json()["models"]] == digests
    assert gauge(server, "zoo_model_info") == {(model.name, model.digest): 1 for model in local}
    for name in ("requests_total", "questions_total", "input_tokens_total", "request_seconds_count"):
        assert gauge(server, f"zoo_{name}")[local[0].name, digests[0]] >= 1


def test_a_name_moves_under_load_and_no_request_is_dropped(folders, local, digests):
    expected = {model.digest: model.decide(STATE) for model in local}
    zoo.add(folders[0], "stars")
    done, replies = threading.Event(), [[], [], []]

    def keep_asking(mine):
        while not done.is_set():
            mine.append(ask(server, "stars"))

    with serving("stars") as server, ThreadPoolExecutor(3) as clients:
        old = weakref.ref(server.service.pool.find("stars"))
        asking = [clients.submit(keep_asking, mine) for mine in replies]

        def all_have(digest):
            failed = any(client.done() for client in asking)
            return failed or all(mine and mine[-1]["digest"] == digest for mine in replies)

        try:
            wait_for(lambda: all_have(digests[0]))
            zoo.add(folders[1], "stars", replace=True)
            wait_for(lambda: all_have(digests[1]))
        finally:
            done.set()
        assert [client.result() for client in asking] == [None] * 3
        assert gauge(server, "zoo_model_info") == {("stars", digests[1]): 1}
        assert (
            server.http.post(PATH, json={"state": "", "model": f"stars@{digests[0][:12]}"}).status_code == 404
        )
        wait_for(lambda: old() is None, 60)
    for mine in replies:
        order = [digests.index(reply["digest"]) for reply in mine]
        assert order == sorted(order) and set(order) == {0, 1}
        assert all(same(reply, expected[reply["digest"]]) for reply in mine)


def test_a_request_under_way_keeps_its_model_and_a_pinned_version_stays(folders, local, digests, monkeypatch):
    pinned, expected = zoo.add(folders[0], "stars")["candidate"], local[0].decide(STATE)
    with serving("stars", pinned) as server, ThreadPoolExecutor(1) as clients:
        runtime, entered, release = (
            server.service.pool.find(pinned).runtime,
            threading.Event(),
            threading.Event(),
        )
        logits = runtime.logits
        monkeypatch.setattr(runtime, "logits", lambda *x: (entered.set(), release.wait(60), logits(*x))[-1])
        under_way = clients.submit(ask, server, "stars")
        wait_for(entered.is_set)
        zoo.add(folders[1], "stars", replace=True)
        wait_for(lambda: len(server.service.pool.served) == 2)
        release.set()
        assert same(under_way.result(), expected) and under_way.result()["digest"] == digests[0]
        asked = [ask(server, name)["digest"] for name in ("stars", "stars-latest", None, pinned)]
        assert asked == [digests[1]] * 3 + [digests[0]]
        assert server.http.get("/health").is_success


@pytest.mark.parametrize("fault", ["damaged package", "broken registry", "name removed", "no memory"])
def test_a_model_that_fails_to_load_leaves_the_old_one(folders, digests, monkeypatch, caplog, fault):
    zoo.add(folders[1], "stars")
    moved, package = user_registry().read_text(), find_model("stars").folder / "recipe.json"
    record = package.read_bytes()
    zoo.add(folders[0], "stars", replace=True)
    with serving("stars") as server:
        with monkeypatch.context() as patch:
            if fault == "damaged package":
                package.unlink()
                package.write_text("{}")
            if fault == "no memory":
                patch.setattr(pool, "Decider", lambda *_, **__: bytearray(1 << 62))
            user_registry().write_text({"broken registry": "[", "name removed": ""}.get(fault, moved))
            wait_for(lambda: gauge(server, "zoo_model_stale") == {("stars", digests[0]): 1})
            assert f"Still serving stars@{digests[0][:12]}" in caplog.text
            assert ask(server)["digest"] == digests[0] and server.http.get("/health").is_success
        package.unlink()
        package.write_bytes(record)
        user_registry().write_text(moved)
        monkeypatch.setattr(following, "RETRY_SECONDS", 0)
        wait_for(lambda: gauge(server, "zoo_model_stale") == {("stars", digests[1]): 0})


def test_a_new_model_shares_the_base_of_those_that_stay(folders):
    def storages(name):
        return {p.untyped_storage().data_ptr() for p in models.find(name).torso.model.parameters()}

    zoo.add(folders[0], "moving"), zoo.add(folders[0], "staying")
    models = ModelPool(["moving", "staying"], "cpu", "fp32")
    old, staying = models.find("moving"), models.find("staying")
    assert not models.refresh()
    zoo.add(folders[1], "moving", replace=True)
    assert models.refresh() == {old} and models.find("staying") is staying
    assert storages("moving") == storages("staying")


def test_answers_do_not_depend_on_the_default_dtype_which_a_load_changes_for_all_threads(local):
    def answers():
        return [local[0].decide(STATE), local[2].decide(STATE, images=png("orange"))]

    expected = answers()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert answers() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_batch_answers_in_order_with_an_error_for_each_bad_request(server, local):
    image, many = (
        base64.b64encode(png("red")).decode(),
        dict.fromkeys(map(str, range(257)), QUESTIONS["ball"]),
    )
    good = [
        ({"state": "red"}, local[1].decide("red")),
        ({"state": "blue", "model": local[0].name}, local[0].decide("blue")),
        ({"state": "a", "model": local[2].name, "images": [image]}, local[2].decide("a", images=png("red"))),
        *(({"state": "big ball " * n}, local[1].decide("big ball " * n)) for n in (300, 1, 400, 200)),
    ]
    bad = [
        ("text", 422, "must be an object"),
        ({"state": "a", "model": "other"}, 404, "unknown model"),
        ({"state": "a " * 3000}, 422, "context window is 2048"),
        ({"state": "a " * (1 << 20)}, 422, "bytes of text"),
        ({"state": "a", "questions": many}, 422, "at most 256"),
        ({"state": "a", "images": [f"{server.url}/health"]}, 422, "fetches no URLs"),
        ({"state": "a", "images": [image] * 9}, 422, "at most 8"),
    ]
    requests = [case[0] for pair in zip(bad, good, strict=True) for case in pair]
    replies = server.http.post(BATCH, json={"model": local[1].name, "requests": requests}).json()["replies"]
    for reply, (_, status, message) in zip(replies[::2], bad, strict=True):
        assert reply["status"] == status and message in reply["error"]
    for reply, (_, expected) in zip(replies[1::2], good, strict=True):
        assert same(reply, expected)
        assert (reply["digest"], reply["usage"]) == (expected.digest, expected.usage.model_dump())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([{"state": "a"}], "`requests` is a list"),
        ({"requests": []}, "list of 1 to 256"),
        ({"requests": [{"state": "a"}] * (MAX_BATCH + 1)}, "list of 1 to 256"),
        ({"requests": [{"state": "a"}], "questions": QUESTIONS}, "put 'questions' in each request"),
    ],
)
def test_what_is_no_batch_is_refused_whole(server, body, message):
    reply = server.http.post(BATCH, json=body)
    assert reply.status_code == 422 and message in reply.json()["detail"]


def test_a_batch_takes_one_place_and_its_turn_and_a_failing_request_fails_alone(folders, monkeypatch):
    states = [*(f"{n} red ball" for n in range(100)), "poison", "last"]
    batch = {"requests": [{"state": state} for state in states]}
    with serving(folders[0], limits=Limits(queue=3)) as server, ThreadPoolExecutor(3) as clients:
        gate, waiting = Gate(monkeypatch), lambda: len(server.service.batcher.waiting)
        sent = [clients.submit(server.http.post, BATCH, json=batch)]
        wait_for(lambda: gate.batches)
        sent += [clients.submit(server.http.post, BATCH, json=batch)]
        wait_for(lambda: waiting() == 2)
        small = clients.submit(server.http.post, PATH, json={"state": "longer than each " * 5})
        wait_for(lambda: waiting() == 3)
        assert server.http.post(BATCH, json=batch).status_code == 429
        gate.open(2)
        assert small.result().is_success and not any(future.done() for future in sent)
        gate.open()
        for future in sent:
            assert [reply.get("status") for reply in future.result().json()["replies"]] == [None] * 100 + [
                500,
                None,
            ]
        counts = {labels["status"]: value for labels, value in samples(server, "zoo_requests_total")}
    assert 1 < len(gate.batches[0]) < 100
    assert counts == {"200": 203, "500": 2, "429": 1}


def test_answers_are_counted_by_class_and_flag_under_the_models_own_names_only(folders):
    states, expected = ["red ball", "a blue box", "green", "a small one"], Counter()
    with serving(folders[0]) as server:
        decider = server.service.pool.find(None)
        decider.spec = decider.spec.model_copy(update={"thresholds": {"ball": 0.0}})
        for number, state in enumerate(states):
            options = dict.fromkeys([f"secret {number}", f"secret {number} too"])
            questions = {
                f"secret-{number}": QUESTIONS["ball"],
                "colour": {"type": "choice", "instructions": "secret", "criteria": options},
                "size": QUESTIONS["size"],
            }
            requests = [
                {"state": state},
                {"state": state, "questions": questions},
                {"model": f"secret{number}"},
            ]
            stored, renamed, _ = server.http.post(BATCH, json={"requests": requests}).json()["replies"]
            for name, answer in [
                *stored["answers"].items(),
                *zip(("ball", "", "size"), renamed["answers"].values(), strict=True),
            ]:
                value = str(answer["value"]).lower() if name else ""
                expected[answer["type"], name, value, str(answer["needs_review"]).lower()] += 1
        assert "secret" not in server.http.get("/metrics").text
        found = {
            tuple(labels[key] for key in ("type", "question", "class", "needs_review")): value
            for labels, value in samples(server, "zoo_answers_total")
        }
    assert found == expected and found["choice", "", "", "true"] == 4
    assert {key[-1] for key in found} == {"true", "false"}
