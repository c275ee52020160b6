"""The programs that run `strands-decider`. Nothing of it is imported here."""

import json
from importlib.util import find_spec
from pathlib import Path

from zoo.data.rows import Row
from zoo.plugins.layout import spelt_descriptions

COMMAND = "from strands_decider.cli import app; app()"

ANSWERING = """
import json, sys
answers, sys.stdout = sys.stdout, sys.stderr
from strands_decider.infer import load_engine
from strands_decider.schema import SystemOneRequest
engine = load_engine(sys.argv[1], device=sys.argv[2])
for line in sys.stdin:
    replies = [engine.evaluate(SystemOneRequest(**own)).model_dump() for own in json.loads(line)["requests"]]
    print(json.dumps(replies), file=answers, flush=True)
"""

# Its own `train`, held after each optimiser step until its next turn.
TRAINING = """
import json, sys
from functools import partial
answers, sys.stdout = sys.stdout, sys.stderr
sys.path.insert(0, sys.argv[1])
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import train
train.StrandsDeciderConfig = partial(train.StrandsDeciderConfig, torch_dtype=sys.argv[2], lora_dropout=0.0)
forward, tokens = train.StrandsDeciderModel.forward, []
def counted(model, **batch):
    tokens.append(int(batch["attention_mask"].sum()))
    return forward(model, **batch)
def wait(*_):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_reserved() / 2**20 if torch.cuda.is_available() else None
    print(json.dumps({"tokens": sum(tokens), "gpu_peak_mb": peak}), file=answers, flush=True)
    tokens.clear()
    sys.stdin.readline()
train.StrandsDeciderModel.forward = counted
register_optimizer_step_post_hook(wait)
sys.stdin.readline()
train.train(train.TrainConfig(**json.loads(sys.argv[3])))
"""


def is_installed() -> bool:
    return find_spec("strands_decider") is not None


def write_examples(rows: list[Row], path: Path) -> None:
    """Rows as its trainer reads them."""
    examples = (
        {
            "kind": row.question.type,
            "state": row.state,
            "instructions": row.question.instructions,
            "options": list(zip(row.question.names, spelt_descriptions(row.question), strict=True)),
            "label": row.gold,
        }
        for row in rows
    )
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
