"""The server's OpenAPI description, with the limits that it runs under."""

from importlib.metadata import version
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from zoo.model.answers import Reply
from zoo.plugins.errors import distribution
from zoo.plugins.questions import MAX_OPTIONS, Noul
from zoo.serving.decisions import Decision, DecisionError, DecisionRequest
from zoo.serving.settings import MAX_BATCH, MB, Limits

Schema = dict[str, Any]
TEXT = {"type": "string"}
MODEL = {
    "type": ["string", "null"],
    "description": "A served name, or name@digest. By default, the first model.",
}
ERRORS = {
    400: "The zstd or the multipart is broken.",
    401: "The key is missing or wrong.",
    404: "The server has no model of that name.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    415: "The content encoding is not zstd.",
    422: "The request is not valid, or does not fit the model's context window.",
    429: "The queue is full. Try again after `Retry-After` seconds.",
    500: "The model failed.",
    503: "The server is stopping.",
}


def description(limits: Limits, has_key: bool) -> Schema:
    """The OpenAPI 3.1 document of a server."""
    errors = {status: _response(cause, _ref("Error")) for status, cause in ERRORS.items()}
    causes = {**ERRORS, 400: ERRORS[422]}
    their_errors = {
        status: _response(cause, _ref("DecisionError")) for status, cause in causes.items() if status != 422
    }
    health = {"anyOf": [_object({"status": {"const": "failing"}}), _ref("Error")]}
    paths = {
        "/v1/systemone": _post("systemOne", "Answer one request.", "Request", "Reply", errors),
        "/v1/systemone/batch": _post("batch", "Answer several requests.", "Batch", "BatchReplies", errors),
        "/v1/decisions": _post(
            "decisions", "Answer in OpenAI's format.", "DecisionRequest", "Decision", their_errors, False
        ),
        "/v1/models": _get("models", _response("The served models.", _ref("Models")), {401: errors[401]}),
        "/metrics": _get("metrics", _response("Prometheus metrics.", TEXT, "text/plain"), {401: errors[401]}),
        "/health": _get(
            "health",
            _response("Every model has answered a question.", _object({"status": {"const": "ok"}})),
            {503: _response("A model fails, or the server is stopping.", health)},
        ),
        "/openapi.json": _get("openapi", _response("This description.", {"type": "object"}), {}),
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "decider-zoo",
            "version": version(distribution()),
            "description": f"A body may be compressed with zstd, and may hold {limits.body_bytes / MB:g} MB. "
            f"A request may hold {limits.text_bytes / MB:g} MB of text and {limits.images} images.",
        },
        "paths": paths,
        "security": [{"key": []}] if has_key else [],
        "components": {
            "schemas": _generated(limits) | _requests(limits) | _responses(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: Schema, optional: Schema | None = None, **keywords: Any) -> Schema:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        **keywords,
    }


def _response(meaning: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {"description": meaning, "content": {media_type: {"schema": schema}}}


def _operation(name: str, summary: str, responses: dict[int, Schema]) -> Schema:
    by_status = {str(status): response for status, response in responses.items()}
    security: Schema = {} if 401 in responses else {"security": []}
    return {"operationId": name, "summary": summary, "responses": by_status, **security}


def _get(name: str, success: Schema, errors: dict[int, Schema]) -> Schema:
    return {"get": _operation(name, success["description"], {200: success, **errors})}


def _post(
    name: str, summary: str, takes: str, gives: str, errors: dict[int, Schema], has_parts: bool = True
) -> Schema:
    content: Schema = {"application/json": {"schema": _ref(takes)}}
    if has_parts:
        image = {"contentMediaType": "application/octet-stream", "description": "An image that `part` names."}
        content["multipart/form-data"] = {
            "schema": _object({"request": _ref(takes)}, additionalProperties=image)
        }
    operation = _operation(name, summary, {200: _response("The answers.", _ref(gives)), **errors})
    return {"post": {**operation, "requestBody": {"required": True, "content": content}}}


class _WholeResponses(GenerateJsonSchema):
    """A generator of schemas that knows that a response always has every field, even one with a default."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return self.mode == "serialization" or super().field_is_required(field, total)


def _generated(limits: Limits) -> Schema:
    """The schemas of the classes that the server itself parses with, or answers with."""
    schemas = models_json_schema(
        [
            (DecisionRequest, "validation"),
            (Decision, "serialization"),
            (DecisionError, "serialization"),
            (Reply, "serialization"),
        ],
        ref_template=_ref("{model}")["$ref"],
        schema_generator=_WholeResponses,
    )[1]["$defs"]
    schemas["DecisionRequest"]["properties"]["questions"]["maxItems"] = limits.questions
    return schemas


def _requests(limits: Limits) -> Schema:
    """The schemas of System One's requests, which `Request.parse` checks without a class for each."""
    content = {"type": ["string", "object", "array"]}
    optional = {"type": ["string", "object", "array", "null"]}
    worded = {"instructions": optional}
    outcomes = _object({}, dict.fromkeys(Noul.NAMES, optional), additionalProperties=False)
    options = {
        "type": "object",
        "additionalProperties": optional,
        "minProperties": 1,
        "maxProperties": MAX_OPTIONS,
    }
    levels = {"type": "array", "items": content, "minItems": 1, "maxItems": MAX_OPTIONS}
    noul = _object(
        {"type": {"const": "noul"}},
        {**worded, "criteria": outcomes | {"type": ["object", "null"]}},
        anyOf=[{"required": ["instructions"]}, {"required": ["criteria"]}],
        description="Yes or no. It needs instructions, or a description of one outcome.",
    )
    choice = _object(
        {"type": {"const": "choice"}, "criteria": options}, worded, description="One named option."
    )
    score = _object(
        {"type": {"const": "score"}, "criteria": levels}, worded, description="Levels, lowest first."
    )
    questions = {"Noul": noul, "Choice": choice, "Score": score}
    image_type = {"type": {"const": "image"}}
    request = {
        "model": MODEL,
        "questions": {
            "type": ["object", "null"],
            "additionalProperties": {"oneOf": list(map(_ref, questions))},
            "minProperties": 1,
            "maxProperties": limits.questions,
            "description": "By name. By default, those that the model was trained on.",
        },
        "images": {"type": ["array", "null"], "items": _ref("Image"), "maxItems": limits.images},
        "assets": {
            "type": ["object", "null"],
            "additionalProperties": _ref("Image"),
            "maxProperties": limits.images,
            "description": "By the placeholder that stands for each in the text.",
        },
    }
    requests = {"type": "array", "items": _ref("Request"), "minItems": 1, "maxItems": MAX_BATCH}
    return {
        **{name: schema | {"additionalProperties": False} for name, schema in questions.items()},
        "Image": {
            "anyOf": [TEXT, _object({"data_base64": TEXT}, image_type), _object({"part": TEXT}, image_type)],
            "description": "Base64, a base64 data URL, or a part of a multipart body. Never a path or another URL.",
        },
        "Request": _object({"state": content}, request),
        "Batch": _object({"requests": requests}, {"model": MODEL}, additionalProperties=False),
    }


def _responses() -> Schema:
    failed = _object(
        {"error": TEXT, "status": {"type": "integer"}}, description="A request that failed alone."
    )
    listing = _object(dict.fromkeys(["name", "description", "release_date", "digest"], TEXT))
    return {
        "Error": _object({"detail": TEXT}),
        "BatchReplies": _object({"replies": {"type": "array", "items": {"oneOf": [_ref("Reply"), failed]}}}),
        "Models": _object({"models": {"type": "array", "items": listing}}),
    }
