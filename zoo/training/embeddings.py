"""A frozen torso's embedding of each row's state, computed once and stored."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from zoo.chunking import chunks
from zoo.data.rows import Row
from zoo.hardware import token_budget
from zoo.model.passes import Budget, in_passes
from zoo.model.prompts import PromptEncoder, prompt_spec
from zoo.model.states import storing_states
from zoo.model.tokens import Tokens
from zoo.model.torsos import load_torso
from zoo.plugins import Device, WindowError
from zoo.plugins.errors import error_context
from zoo.plugins.layout import OrderedQuestion
from zoo.plugins.manager import part
from zoo.plugins.network import Network
from zoo.plugins.questions import Floats
from zoo.plugins.runtime import Runnable
from zoo.progress import progress
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings

ROWS_AT_ONCE = 4096
NO_CLASSES = np.zeros(0, np.int64)
WINDOW = 256
"""That of the recipes `probe` and `classify`, so that their states serve here too."""


def as_in_answering(network: Network, device: Device) -> None:
    """Give a frozen torso the kernels that answer, so that its stored states are those of a request, to the bit."""
    network.pass_tokens = token_budget(device)
    part("runtime", "torch")(Runnable("a frozen torso", lambda: network, list), device)


def query_states(
    network: Network, encoder: PromptEncoder, rows: Sequence[Row]
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Indices of rows, and their queries [rows, width], a pass at a time. A row past the window is left out."""
    device = str(network.torso.device)
    budget = Budget(min(network.pass_tokens, token_budget(Device(device, "fp32", 0))))
    read = torch.no_grad()(lambda prompts: network.states(prompts)[0])
    with progress("reading the rows", len(rows)) as advance:
        for chunk in chunks(enumerate(rows), ROWS_AT_ONCE):
            indices, prompts = [], []
            for index, row in chunk:
                asked = OrderedQuestion(row.question, classes=NO_CLASSES)
                try:
                    with error_context(f"row {row.id}"):
                        (prompt,) = encoder.prompts(row.state, [asked], row.images)
                except WindowError:
                    continue
                indices.append(index)
                prompts.append(prompt)
            for group, queries in in_passes(prompts, read, device, budget):
                advance(len(group))
                yield [indices[place] for place in group], queries


def embed(base: Pinned, layers: int | Sequence[int], rows: Sequence[Row], device: Device) -> Floats:
    """Each text row's state under the layout `separate`: [rows, width], or for several depths [rows, depths, width]."""
    depths = [layers] if isinstance(layers, int) else list(layers)
    torso = load_torso(base, max(depths), device)
    spec = prompt_spec(base, torso, Settings.model_validate({"layout": "separate", "window": WINDOW}))
    encoder = PromptEncoder(spec, Tokens(torso.tokenizer.backend_tokenizer.to_str()))
    network = Network(torso, depths=depths if len(depths) > 1 else ())
    as_in_answering(network, device)
    found = np.zeros((len(rows), len(depths) * torso.width), np.float32)
    with storing_states(network, base, final_norm=True, dtype=device.dtype):
        for indices, queries in query_states(network, encoder, rows):
            found[indices] = queries.cpu().numpy()
    return found if isinstance(layers, int) else found.reshape(len(rows), len(depths), torso.width)
