"""The rival of a whole request: transformers' own torso, exported plainly, in each runtime with its defaults."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from zoo.plugins.cpu import thread_count
from zoo.plugins.libraries import import_onnxruntime, import_openvino

FILES = {"fp32": "bare.onnx", "bf16": "bare.onnx", "int8": "bare-int8.onnx"}


def write_bare(source: str, revision: str | None, folder: Path) -> None:
    """Write the graph, whose inputs are ids, positions and a mask, and ONNX Runtime's own int8 form of it."""
    import onnx
    import torch
    from transformers import AutoModel

    from zoo.export.writing import quiet_exporter
    from zoo.plugins.checkpoint import quiet_transformers

    class Bare(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.torso = AutoModel.from_pretrained(source, revision=revision, dtype=torch.float32)
            self.torso.config.use_cache = False

        def forward(self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.torso(input_ids=ids, position_ids=positions, attention_mask=mask).last_hidden_state

    import_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic

    example, free = _inputs(np.arange(7), True), torch.export.Dim.DYNAMIC
    with quiet_transformers(), quiet_exporter(), torch.no_grad():
        torch.onnx.export(
            Bare().eval(),
            tuple(map(torch.from_numpy, example.values())),
            folder / FILES["fp32"],
            input_names=list(example),
            dynamic_shapes=({1: free}, {1: free}, {2: free, 3: free}),
            verbose=False,
        )
        graph = onnx.load(folder / FILES["fp32"])
        del graph.graph.value_info[:]  # the quantiser infers the shapes anew, and refuses any that differ
        quantize_dynamic(graph, folder / FILES["int8"], ["MatMul"], per_channel=True)


def _inputs(ids: np.ndarray, causal: bool) -> dict[str, Any]:
    count = len(ids)
    mask = np.triu(np.full((1, 1, count, count), -1e30 * causal, np.float32), 1)
    return {"ids": ids[None], "positions": np.arange(count)[None], "mask": mask}


def bare_torso(folder: Path, runtime: str, dtype: str, causal: bool) -> Callable[[int], Callable[[], object]]:
    """Load the torso. The result makes the inputs of a length, which are not timed, and gives the call to time."""
    path = folder / FILES[dtype]
    if runtime == "onnx":
        options = import_onnxruntime().SessionOptions()
        options.intra_op_num_threads = thread_count()
        session = import_onnxruntime().InferenceSession(path, options)

        def run(inputs: dict[str, Any]) -> object:
            return session.run(None, inputs)
    else:
        settings = {
            "INFERENCE_PRECISION_HINT": dtype.replace("fp", "f"),
            "INFERENCE_NUM_THREADS": thread_count(),
        }
        run = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request().infer

    def of_length(tokens: int) -> Callable[[], object]:
        inputs = _inputs(np.arange(tokens) % 100, causal)
        return lambda: run(inputs)

    return of_length
