"""Writing a network's graph into a folder, once it has given torch's answers."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from zoo.export.fusing import fuse
from zoo.export.grafts import write_graft
from zoo.export.tracing import describe, trace
from zoo.plugins import CheckError
from zoo.plugins.errors import ExportError, first_line, is_out_of_room
from zoo.plugins.graph import MODEL, VISION
from zoo.plugins.head import Head
from zoo.plugins.layout import Prompt
from zoo.plugins.network import Network
from zoo.plugins.questions import Floats
from zoo.plugins.reading import ABSENT

TOLERANCE = 0.001


def write_graph(network: Network, folder: Path) -> None:
    """Trace a network that was loaded in fp32 on a CPU. If it has no graph, `ExportError` says why."""
    head, torso = network.heads[0], network.torso
    if head.reads_tokens or type(head).temper is not Head.temper:
        raise ExportError(f"its head, {head.spec.kind}, runs Python for each question")
    if torso.width == 1:
        raise ExportError(
            "its base scores each option by code of its own, and not by states that a head reads"
        )
    if not torso.packs and (torso.causal or not torso.pads):
        raise ExportError("its torso cannot pack rows, and is not an encoder whose rows can be padded")
    if torso.is_recurrent and not torso.traced_recurrence:
        raise ExportError("its torso is recurrent, and its plugin gives no `traced_recurrence`")
    try:
        with torch.no_grad(), quiet_exporter():
            graph = describe(network)
            model = trace(network, graph)
            fuse(model)
            if graph.embedding_width:
                write_graft(network.image_encoder, folder / VISION)
    except Exception as error:  # whatever in a model's code torch cannot follow
        if is_out_of_room(error) or isinstance(error, MemoryError | ExportError):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ExportError(f"torch cannot trace it ({type(cause).__name__}: {first_line(cause)})") from error
    ir.save(model, folder / MODEL, external_data=f"{MODEL}.data")
    graph.write(folder)


def check_graph(
    network: Network, logits: Callable[[Sequence[Prompt]], Floats], passes: Sequence[Sequence[Prompt]]
) -> None:
    """Each logit must be within `TOLERANCE` of torch's, times the largest logit of its pass if that is over 1."""
    for prompts in passes:
        with torch.inference_mode():
            expected = network(prompts)[..., 0].numpy()
        present, shape = (
            expected != ABSENT,
            f"{len(prompts)} prompts of up to {max(map(len, prompts))} tokens",
        )
        try:
            difference = np.abs(logits(prompts) - expected)[present].max()
        except Exception as error:  # ONNX Runtime's errors share no class
            raise ExportError(f"its graph fails on {shape}: {first_line(error)}") from error
        if not difference <= TOLERANCE * max(1, np.abs(expected[present]).max()):
            raise ExportError(f"on {shape}, its graph's logits differ from torch's by {difference:.4f}")
    if not passes:
        raise CheckError("no request fits the model's context window, so its graph cannot be checked")


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """The exporter's notices are about its own insides, and a user can act on none."""
    loggers = [
        logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir", "root")
    ]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
