"""The runtime `openvino`: a model's torso in OpenVINO, which is imported when it is used.

The head runs in ONNX Runtime, because OpenVINO has no lasting way to keep a part of a bf16 graph in fp32.
"""

from functools import cached_property
from typing import Any

import numpy as np

from zoo.parts.onnx_runtime import open_session
from zoo.plugins import Device
from zoo.plugins.cpu import thread_count
from zoo.plugins.errors import ExportError, first_line, require_extra
from zoo.plugins.graph import MODEL, Arrays, GraphRuntime
from zoo.plugins.libraries import import_openvino
from zoo.plugins.runtime import Runnable

TORSO, HEAD, STATES = "torso.xml", "head.onnx", "states"
ATTENTION = "ScaledDotProductAttention"
BY_TOKEN = {"ids", "positions", "places", "kept", "added"}
LONGEST = 4096
"""A longer tree runs in ONNX Runtime, block by block and in fp32, so that its mask need not be a square."""


class OpenVinoRuntime(GraphRuntime):
    """OpenVINO, on a CPU."""

    libraries = ("openvino", "onnxruntime")
    preference = {"fp32": 1, "bf16": 2, "int8": 2}

    def __init__(self, model: Runnable, device: Device) -> None:
        super().__init__(model, device)
        self.graph = self.graph.model_copy(update={"longest_whole": LONGEST})
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": thread_count(), "ENABLE_CPU_PINNING": False}
        if device.dtype == "int8":  # the rest runs in the CPU's quickest floats
            settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 64
        else:
            settings["INFERENCE_PRECISION_HINT"] = device.dtype.replace("fp", "f")
        self._openvino = import_openvino()
        torso = self._openvino.Core().compile_model(model.compiled / TORSO, "CPU", settings)
        self._request = torso.create_infer_request()
        self._torso_inputs = [port.any_name for port in torso.inputs]
        self._head = open_session(model.compiled / HEAD, threads=1)
        self._head_inputs = [value.name for value in self._head.get_inputs()]

    @classmethod
    def compile(cls, model: Runnable, device: Device) -> None:
        openvino, ir = import_openvino(), require_extra("onnx_ir", "The runtime openvino", "openvino")
        from zoo.parts import graph_int8, rounding

        if device.dtype == "int8":
            whole = graph_int8.quantised(
                model, device, rounding.Scheme(127, 1), graph_int8.compressed_product
            )
        else:
            whole = ir.external_data.load_to_model(ir.load(model.export() / MODEL))
        graph, unconverted = whole.graph, model.compiled / "torso.onnx"
        _without_blocks(graph)
        (pooling,) = next(value for value in graph.inputs if value.name == "pooling").consumers()
        states: Any = pooling.inputs[1]
        states.name = STATES
        for path, inputs, outputs in (
            (unconverted, graph.inputs, [states]),
            (model.compiled / HEAD, [states, *graph.inputs], graph.outputs),
        ):
            part = ir.convenience.extract(graph, inputs, outputs)
            for unused in [value for value in part.inputs if not value.uses()]:
                part.inputs.remove(unused)
            graph_int8.save(ir.Model(part, ir_version=whole.ir_version), path)
        try:
            torso = openvino.Core().read_model(unconverted)
        except Exception as error:  # its reader has errors of many classes
            raise ExportError(f"its reader refuses the graph: {_cause(error)}") from error
        _drop_nan_guards(torso)
        openvino.save_model(torso, model.compiled / TORSO, compress_to_fp16=False)
        del torso  # it maps the files
        for file in model.compiled.glob(f"{unconverted.name}*"):
            file.unlink()

    @cached_property
    def _by_blocks(self) -> Any:
        return open_session(self.model.export() / MODEL)

    def run(self, inputs: Arrays) -> Any:
        if "queries" in inputs and len(inputs["queries"]) > 1:
            return self._by_blocks.run(None, inputs)
        # Each new number of tokens costs milliseconds of code generation, so there are 16 for each doubling.
        tokens = len(inputs["ids"])
        if spare := -tokens % max(1, 2 ** tokens.bit_length() // 32):
            repeated = np.arange(tokens + spare) % tokens
            inputs = inputs | {name: inputs[name][repeated] for name in BY_TOKEN & inputs.keys()}
        # Arrays that are passed to `infer` take a tenth of a millisecond to be inspected.
        arrays, tensor = (
            [np.ascontiguousarray(inputs[name]) for name in self._torso_inputs],
            self._openvino.Tensor,
        )
        self._request.set_input_tensors(
            {n: tensor(array, shared_memory=True) for n, array in enumerate(arrays)}
        )
        inputs[STATES] = self._request.infer(share_outputs=True)[0][:tokens]
        return self._head.run(None, {name: inputs[name] for name in self._head_inputs})


def _cause(error: Exception) -> str:
    return next(
        (line.strip("- ") for line in str(error).splitlines() if "No conversion" in line), first_line(error)
    )


def _without_blocks(graph: Any) -> None:
    """Keep only attention's branch for one block. Around `If`, OpenVINO 2026.5 reuses memory that is still needed."""
    for node in [node for node in graph if node.op_type == "If"]:
        branch = node.attributes["then_branch"].as_graph()
        nodes, output = list(branch), branch.outputs.pop()
        branch.remove(nodes)
        graph.insert_before(node, nodes)
        node.outputs[0].replace_all_uses_with(output)
        graph.remove(node)


def _drop_nan_guards(torso: Any) -> None:
    """Its reader guards attention against a query that sees no key, and every query sees itself."""
    for node in torso.get_ops():
        if node.get_type_name() == "Select" and node.input_value(2).get_node().get_type_name() == ATTENTION:
            node.output(0).replace(node.input_value(2))
