"""The README's spreadsheet example, exported, answers the same where there is no torch: in lite, and in Node.

`.ci/run` installs the lite distribution's libraries afresh beside this environment, and Node's beside its example.
"""

import csv
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import openpyxl
import pytest
from packaging.requirements import Requirement

import zoo
from tests.support import ROOT, probabilities
from zoo.data import starter

LITE, NODE = Path(f"{sys.prefix}-lite"), ROOT / "examples" / "node"
ABSENT = ["torch", "transformers", "scipy", "sklearn", "matplotlib"]


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=alone(), **options)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
    return done


def alone():
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "ZOO_API_KEY")}


def tickets(count, seed):
    """The stars follow nothing, so that those answers need review."""
    rng = random.Random(seed)
    for number in range(count):
        intent, is_urgent = rng.choice(list(starter.PROBLEMS)), rng.randrange(2)
        yield {
            "subject": f"{intent} {seed}-{number}",
            "body": f"{rng.choice(starter.PROBLEMS[intent])} {rng.choice(starter.DEADLINES[is_urgent])}",
            **{"intent": intent, "urgent": ["no", "yes"][is_urgent], "stars": rng.randint(1, 5)},
        }


NEW = [{"subject": row["subject"], "body": row["body"]} for row in tickets(12, seed=1)]
NEW.append({"subject": "Größe [SEP] 好", "body": "=1+1, and <b>more</b>"})


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The model in torch, and the folder that holds it as `package` and as `exported`."""
    folder = tmp_path_factory.mktemp("example")
    table = write_table(folder / "tickets.csv", list(tickets(500, seed=0)))
    columns = {"text": "subject,body", "label": "intent,urgent,stars"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_HOME", str(folder / "home"))
        zoo.train("minilm-l6", table, "support", layers=1, set={"max_steps": 20}, accuracy=0.8, **columns)
        zoo.pack("support", folder / "package")
        zoo.pack("support", folder / "exported", format="onnx")
        return zoo.load("support", runtime="torch", precision="fp32"), folder


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    """The programs of the lite environment, with this checkout built from only what the Dockerfile is given."""
    if not LITE.is_dir():
        pytest.skip(f"`.ci/run` makes {LITE}")
    context = tmp_path_factory.mktemp("context")
    for name in re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text()):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=context / "lite")
    (wheel,) = (context / "lite" / "dist").iterdir()
    run(
        LITE / "bin" / "python", "-m", "pip", "install", "--no-deps", "--no-index", "--force-reinstall", wheel
    )
    return LITE / "bin"


def verdicts(answers):
    return {name: (answer["value"], answer["needs_review"]) for name, answer in answers.items()}


def check_same(replies, model):
    expected = [model.decide(state).model_dump() for state in NEW]
    assert {flag for reply in expected for _, flag in verdicts(reply["answers"]).values()} == {True, False}
    for reply, right in zip(replies, expected, strict=True):
        assert verdicts(reply["answers"]) == verdicts(right["answers"]) and reply["usage"] == right["usage"]
        assert probabilities(reply) == pytest.approx(probabilities(right), abs=1e-4)


def test_lite_requires_nothing_that_the_full_distribution_does_not():
    def required(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        lists = [project["dependencies"], *project["optional-dependencies"].values()]
        return {line for lines in lists for line in lines if "decider-zoo" not in Requirement(line).name}

    assert required(ROOT / "lite") - required(ROOT) == set()


def test_lite_is_small(lite):
    found = run(lite / "python", "-c", f"import importlib.util as u; print(*map(u.find_spec, {ABSENT}))")
    assert found.stdout.split() == ["None"] * len(ABSENT)
    assert sum(path.lstat().st_size for path in LITE.rglob("*")) < 300e6


def test_lite_serves_the_same_answers_and_flags(lite, example):
    model, folder = example
    command = [lite / "zoo", "serve", folder / "exported", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=alone()) as server:
        try:
            said = []
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", "".join(said))):
                said.append(server.stderr.readline())
                assert said[-1], said
            with httpx.Client(base_url=address[0], timeout=120, trust_env=False) as http:
                check_same([http.post("/v1/systemone", json={"state": state}).json() for state in NEW], model)
                batch = http.post("/v1/systemone/batch", json={"requests": [{"state": s} for s in NEW]})
                check_same(batch.json()["replies"], model)
                assert http.post("/v1/systemone", json={"state": "a", "images": ["AAAA"]}).status_code == 422
                for path in ("/health", "/metrics", "/v1/models", "/openapi.json"):
                    assert http.get(path).is_success
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0


def test_lite_scores_tables_and_requests(lite, example):
    model, folder = example
    expected = model.decide_table(write_table(Path("new.csv"), NEW))
    model.decide_table("new.csv", out="new.xlsx")
    for name in ("new.csv", "new.xlsx"):
        run(lite / "zoo", "decide", folder / "exported", name, "--out", "scored.xlsx")
        rows = list(openpyxl.load_workbook("scored.xlsx").active.values)[1:]
        for row, right in zip(rows, expected, strict=True):
            assert row[-10:] == pytest.approx(tuple(right.values())[-10:], abs=2e-4)
    lines = "".join(json.dumps({"state": state}) + "\n" for state in NEW)
    answered = run(lite / "zoo", "decide", folder / "exported", input=lines).stdout
    check_same(map(json.loads, answered.splitlines()), model)


def test_a_first_answer_imports_nothing_that_it_does_not_need(lite, example):
    program = "import sys, zoo; zoo.load(sys.argv[1]).decide('a'); print(*sys.modules)"
    imported = run(lite / "python", "-c", program, example[1] / "exported").stdout.split()
    assert "onnxruntime" in imported
    assert not {"huggingface_hub", "httpx", "tomlkit", "ssl", "asyncio", "typer", "zoo.bases.qwen"} & {
        *imported
    }


def test_lite_says_what_it_lacks_in_every_command(lite, example):
    write_table(Path("t.csv"), list(tickets(60, seed=2)))
    package, exported, table = (
        example[1] / "package",
        example[1] / "exported",
        "t.csv --text body --label intent",
    )
    lacking = [
        "bakeoff",
        "bench",
        "doctor",
        f"train --base minilm-l6 --data {table} --name m",
        f"rank {table}",
    ]
    lacking += [f"decide {package} t.csv", f"serve {package} --port 0", f"serve {package} minilm-l6 --port 0"]
    lacking += [
        f"calibrate {exported} t.csv",
        f"pack {package} --format onnx --out new",
        "plugin check qwen3.5-2b",
    ]
    hints = dict.fromkeys(lacking, "install decider-zoo in another environment")
    hints[f"decide {exported} t.csv --precision int8"] = "decider-zoo-lite[onnx]"
    hints[f"decide {exported} t.csv --runtime openvino"] = "decider-zoo-lite[openvino]"
    hints[f"decide {exported} t.csv --out t.parquet"] = "decider-zoo-lite[tables]"
    working = [
        "--help",
        "list",
        "plugin list",
        f"verify {exported}",
        f"add {exported} --name m",
        "show m",
        "history m",
    ]
    program = """
import contextlib, io, json, sys
from zoo.cli import main
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    print(json.dumps([code, errors.getvalue()]))
"""
    outcomes = map(json.loads, run(lite / "python", "-c", program, *hints, *working).stdout.splitlines())
    wrong = {
        line: message
        for line, (code, message) in zip([*hints, *working], outcomes, strict=True)
        if code != (2 if line in hints else 0) or hints.get(line, "") not in message
    }
    assert wrong == {}
    program = "import zoo\ntry: zoo.train\nexcept zoo.InputError as error: print(error)"
    assert "decider-zoo-lite leaves out" in run(lite / "python", "-c", program).stdout


@pytest.mark.skipif(not (NODE / "node_modules").is_dir(), reason="run `npm install` in examples/node")
def test_node_gives_the_same_answers_and_flags(example):
    model, folder = example
    texts = ["subject: {subject}\nbody: {body}".format(**state) for state in NEW]
    lines = run(shutil.which("node"), NODE / "decide.js", folder / "exported", *texts).stdout.splitlines()
    for line, state in zip(lines, NEW, strict=True):
        found, right = json.loads(line), model.decide(state).answers
        assert found.keys() == right.keys()
        for name, answer in right.items():
            assert (found[name]["value"], found[name]["needs_review"]) == (
                str(answer.value),
                answer.needs_review,
            )
            odds = [found[name]["probabilities"][option] for option in model.questions[name].names]
            assert odds == pytest.approx(answer.distribution, abs=1e-4)
