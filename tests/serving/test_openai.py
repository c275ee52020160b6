"""OpenAI's decisions API, through its own client, and the OpenAPI description, through independent validators."""

import base64
import json
from dataclasses import replace

import openai
import openapi_spec_validator
import pytest
from jsonschema import Draft202012Validator
from openai.types import Decision

from tests.serving.support import BATCH, DECISIONS, PATH, PATIENCE, STATE, png, samples, serving
from tests.support import COLOURS, QUESTIONS, SIZES
from zoo.plugins.questions import Question
from zoo.serving import decisions
from zoo.serving.settings import Limits

BALL = {"type": "predicate", "name": "ball", "instructions": "is it a ball"}
COLOUR = {"type": "choice", "instructions": "which colour", "choices": [{"value": name} for name in COLOURS]}
SIZE = {
    "type": "score",
    "name": "ball",
    "instructions": "how big",
    "levels": [{"label": size} for size in SIZES],
}
ENCODED = base64.b64encode(png("red")).decode()
TEXT = {"type": "input_text", "text": "a ball"}
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{ENCODED}", "detail": "low"}


def client(server, key="unused"):
    return openai.OpenAI(
        api_key=key,
        base_url=f"{server.url}/v1",
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def api(server):
    with client(server) as opened:
        yield opened


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def near(value):
    return pytest.approx(value, abs=1e-4)


def test_the_client_gets_the_answers_of_python(api, server, local):
    found = api.decisions.create(
        model="gpt-6-luna", input=STATE, questions=[BALL, COLOUR, SIZE], safety_identifier="u"
    )
    expected = local[0].decide(STATE)
    (ball, colour, size), ours = found.answers, expected.answers
    assert isinstance(found, Decision) and found._request_id
    assert (found.model, found.digest) == (expected.model, expected.digest)
    assert [(a.type, a.name) for a in found.answers] == [
        ("predicate", "ball"),
        ("choice", None),
        ("score", "ball"),
    ]
    assert [a.needs_review for a in found.answers] == [a.needs_review for a in ours.values()]
    assert ball.probability == near(ours["ball"].noul)
    assert (colour.choice, colour.confidence) == (ours["colour"].choice, near(ours["colour"].confidence))
    assert {p.value: p.probability for p in colour.probabilities} == near(ours["colour"].probabilities)
    assert (size.score, size.confidence) == near((ours["size"].score, ours["size"].confidence))
    assert [(p.value, p.label) for p in size.probabilities] == list(enumerate(SIZES))
    assert [p.probability for p in size.probabilities] == near(list(ours["size"].probabilities.values()))
    assert found.usage.total_tokens == expected.usage.input_tokens + 3
    assert {labels["question"] for labels, _ in samples(server, "zoo_answers_total")} >= set(QUESTIONS)


def test_a_boolean_and_its_text_are_two_choices(api):
    values = [True, "true", False, "true (boolean)"]
    question = {
        **COLOUR,
        "choices": [{"value": v, "description": d} for v, d in zip(values, [*COLOURS, "box"], strict=True)],
    }
    (answer,) = api.decisions.create(model="default", input=STATE, questions=[question]).answers
    assert [repr(p.value) for p in answer.probabilities] == list(map(repr, values))
    assert sum(p.probability for p in answer.probabilities) == near(1)
    assert answer.choice == max(answer.probabilities, key=lambda p: p.probability).value


CONVERSATION = [
    {"role": "system", "content": [TEXT]},
    {"type": "function_call", "call_id": "x9", "name": "look", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "y7", "name": "feel", "input": "it"},
    {"type": "custom_tool_call_output", "call_id": "y7", "output": [TEXT]},
    {"type": "function_call_output", "call_id": "x9", "output": "red"},
    {
        "role": "assistant",
        "content": [{"type": "output_text", "text": "a"}, {"type": "refusal", "refusal": "no"}],
    },
]
AS_STATE = [
    {"role": "system", "content": "a ball"},
    {"role": "assistant", "call": 1, "tool": "look", "arguments": "{}"},
    {"role": "assistant", "call": 2, "tool": "feel", "arguments": "it"},
    {"role": "tool", "call": 2, "content": "a ball"},
    {"role": "tool", "call": 1, "content": "red"},
    {"role": "assistant", "content": "a\nno"},
]


@pytest.mark.parametrize(
    ("given", "state", "has_image"),
    [
        ([{"role": "user", "content": STATE}], STATE, False),
        (user({"type": "input_json", "data": {"item": "ball"}}), {"item": "ball"}, False),
        (user(TEXT, {"type": "input_json", "data": {"a": 1}}), ["a ball", {"a": 1}], False),
        (user(TEXT, IMAGE), "a ball", True),
        (user(IMAGE), "", True),
        (user(TEXT, IMAGE, TEXT), "a ball\n[image 1]\na ball", True),
        (CONVERSATION, AS_STATE, False),
    ],
)
def test_each_form_of_input_is_a_state(api, local, given, state, has_image):
    found = api.decisions.create(model=local[2].name, input=given, questions=[BALL])
    expected = local[2].decide(state, {"ball": QUESTIONS["ball"]}, png("red") if has_image else None)
    assert found.answers[0].probability == near(expected.answers["ball"].noul)
    assert found.usage.input_tokens == expected.usage.input_tokens


def test_a_predicate_reaches_the_stored_noul_whose_outcomes_it_cannot_describe():
    stored = Question("noul", "is it a ball", {"true": "round"})
    asked = decisions.parse(
        {"model": "", "input": "", "questions": [BALL, {**BALL, "name": "b", "instructions": "x"}]}
    )
    plain = {"type": "noul", "instructions": "x"}
    assert asked.as_system_one({"other": stored})["questions"] == {"ball": stored.dump(), "b": plain}
    twins = {"other": replace(stored, criteria={"true": "bouncy"}), "ball": stored}
    assert asked.as_system_one(twins)["questions"]["ball"] == stored.dump()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": "a " * 3000}, "context window"),
        ({"input": user(IMAGE)}, "text-only"),
        ({"input": user({"type": "input_text"})}, r"input\[0\].content\[0\].text: Field required"),
        ({"input": [{"type": "other"}]}, r"input\[0\]: it must be a message"),
        ({"input": CONVERSATION[3:]}, "no call before its output"),
        ({"questions": []}, "questions: List should have at least 1"),
        ({"questions": [BALL] * 257}, "at most 256"),
        ({"questions": [{**BALL, "criteria": {}}]}, r"questions\[0\].criteria: Extra"),
        ({"questions": [{**COLOUR, "choices": [{"value": "a"}] * 2}]}, "'a' is given twice"),
        ({"questions": [{**COLOUR, "choices": [{"value": 1}]}]}, r"questions\[0\].choices\[0\].value: "),
    ],
)
def test_a_bad_request_is_the_clients_own_error(api, change, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        api.decisions.create(**{"model": "default", "input": STATE, "questions": [BALL], **change})
    assert caught.value.code == ("context_length_exceeded" if message == "context window" else None)


def test_no_image_url_is_fetched(api, server, local, monkeypatch):
    checks = []
    monkeypatch.setattr(server.service, "faults", lambda: checks.append(1))
    image = {**IMAGE, "image_url": f"{server.url}/health"}
    for change in ({"input": user(image)}, {"questions": [{**BALL, "instructions": [TEXT, image]}]}):
        with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
            api.decisions.create(**{"model": local[2].name, "input": STATE, "questions": [BALL], **change})
    assert not checks


def validator(document, schema):
    return Draft202012Validator({**schema, "components": document["components"]})


def check_response(document, response):
    operation = document["paths"][response.request.url.path][response.request.method.lower()]
    media_type = response.headers["content-type"].partition(";")[0]
    schema = operation["responses"][str(response.status_code)]["content"][media_type]["schema"]
    validator(document, schema).validate(response.json() if "json" in media_type else response.text)


def test_the_key_and_the_limits_are_described_as_they_are_enforced(folders, monkeypatch):
    monkeypatch.setenv("ZOO_API_KEY", "sesame")
    with serving(folders[0], limits=Limits(questions=2)) as server:
        document = server.http.get("/openapi.json").json()
        for path, operations in document["paths"].items():
            ((method, operation),) = operations.items()
            check_response(document, response := server.http.request(method, path))
            assert response.status_code == (401 if operation.get("security", document["security"]) else 200)
        with client(server, "wrong") as api, pytest.raises(openai.AuthenticationError):
            api.decisions.create(model="default", input=STATE, questions=[BALL])
        with client(server, "sesame") as api, pytest.raises(openai.NotFoundError) as caught:
            api.decisions.create(model="other", input=STATE, questions=[BALL])
    assert caught.value.code == "model_not_found"
    schemas = document["components"]["schemas"]
    assert schemas["Request"]["properties"]["questions"]["maxProperties"] == 2
    assert schemas["DecisionRequest"]["properties"]["questions"]["maxItems"] == 2


def test_the_description_is_valid_and_lists_every_route(server):
    document = server.http.get("/openapi.json").json()
    openapi_spec_validator.validate(document)
    routes = {(route.path, *route.methods - {"HEAD"}) for route in server._uvicorn.config.app.routes}
    assert routes == {(path, method.upper()) for path, found in document["paths"].items() for method in found}
    for path, operations in document["paths"].items():
        if "get" in operations:
            check_response(document, server.http.get(path))


def test_the_description_accepts_what_the_server_accepts_and_fits_what_it_returns(server, local):
    def asking(**question):
        return {"state": "a", "questions": {"q": question}}

    seeing, theirs = {"model": local[2].name}, {"model": local[2].name, "input": STATE, "questions": [BALL]}
    bodies = {
        PATH: [
            *({"state": state, "other": 1} for state in ("a", {"a": None}, [1], None, 3)),
            *({"state": "a", "questions": asked} for asked in (None, QUESTIONS, {}, [])),
            *({"state": "a", "model": model} for model in (None, 3)),
            *(asking(type="noul", criteria={key: "a"}) for key in ("true", "maybe")),
            *(asking(type="choice", criteria=dict.fromkeys(map(str, range(count)))) for count in (0, 1, 256)),
            *(asking(type="score", criteria=levels) for levels in (["a", {"b": 1}], ["a", None], [])),
            *(asking(type=kind) for kind in ("noul", "choice", "box")),
            asking(type="noul", instructions="a", other=1),
            *({"state": "a", **seeing, "images": images} for images in ([ENCODED], [ENCODED] * 9, [3])),
            *({"state": "P", **seeing, "assets": {"P": {key: ENCODED}}} for key in ("data_base64", "path")),
        ],
        BATCH: [{"requests": [{"state": "a"}, {"state": "a", "model": "other"}]}, {"requests": []}, {}],
        DECISIONS: [
            {**theirs, "input": CONVERSATION, "questions": [BALL, COLOUR, SIZE]},
            *(
                {**theirs, "input": user({**IMAGE, "image_url": url})}
                for url in (IMAGE["image_url"], server.url)
            ),
            *({**theirs, key: value} for key in theirs for value in (None, [])),
            {**theirs, "questions": [{**BALL, "other": 1}]},
        ],
    }
    document = server.http.get("/openapi.json").json()
    for path, cases in bodies.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for body in cases:
            check_response(document, response := server.http.post(path, json=body))
            assert validator(document, schema).is_valid(body) == response.is_success, json.dumps(body)[:300]
