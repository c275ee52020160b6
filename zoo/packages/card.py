"""The model card."""

import json
from typing import Any

from zoo.markdown import number, table, text
from zoo.model.spec import Spec

SCORES = ("n", "accuracy", "nll", "brier", "ece", "intelligence")


def model_card(spec: Spec, record: dict[str, Any]) -> str:
    # A base that travels inside the package no longer says where it came from; the record does.
    origin = {"source": spec.base.source, "revision": spec.base.revision} | record.get("base", {})
    is_adapter = spec.method == "lora" and not spec.merged
    metadata: dict[str, Any] = {
        "library_name": "decider-zoo",
        "pipeline_tag": "zero-shot-classification",
        "tags": ["decision-model", *(["lora"] if is_adapter else [])],
    }
    if origin["revision"]:
        metadata["base_model"] = origin["source"]
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    if record.get("license"):
        metadata["license"] = record["license"].lower()
    facts: list[list[Any]] = [
        ["Base", origin["source"] if origin["revision"] else spec.base.name],
        ["Revision", origin["revision"] or f"SHA-256 {spec.base.sha256}"],
        ["Images", f"yes, through {spec.vision.name}" if spec.vision else "no"],
        ["Method", "none: the base answers untrained" if spec.untrained else spec.method],
        *([["ONNX export of", record["exported_from"]]] if "exported_from" in record else []),
        ["Layers kept", spec.layers],
        ["Layout", spec.prompt.layout + (", order-free" if spec.prompt.order_free else "")],
        ["Context window", spec.prompt.window],
        [
            "Temperatures",
            ", ".join(f"{kind} {value:.3f}" for kind, value in spec.temperatures.items()) or "1",
        ],
        *(
            [f"Check of {dtype}", f"{'passed' if check.passes(dtype) else 'failed'}: {check.finding(dtype)}"]
            for dtype, check in spec.precisions.items()
        ),
    ]
    scores = [[split, *(number(found[name]) for name in SCORES)] for split, found in record["scores"].items()]
    calibration = (
        "Its probabilities are not calibrated, so it flags every answer for review."
        if spec.is_uncalibrated
        else "Probabilities are calibrated only for rows like its calibration rows."
    )
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# A decision model on {text(spec.base.name)}",
        "It answers yes/no, choice and score questions about a state, with probabilities, in one pass.",
        '```python\nimport zoo\n\nreply = zoo.load("path/to/this/package").decide(state, questions)\n```',
        table(["Part", "Value"], facts),
        table(["Rows", *SCORES], scores) if scores else "It has not been scored on held-out rows.",
        f"{calibration} The base's licence applies. `recipe.json` says how the model was made.",
    ]
    return "\n\n".join(sections) + "\n"
