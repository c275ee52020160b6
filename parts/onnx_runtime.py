"""The runtime `onnx`: a model's graph in ONNX Runtime, which is imported when it is used."""

from pathlib import Path
from typing import Any

from zoo.plugins import Device
from zoo.plugins.cpu import cpu_features, thread_count
from zoo.plugins.errors import require_extra
from zoo.plugins.graph import MODEL, Arrays, GraphRuntime
from zoo.plugins.libraries import import_onnxruntime
from zoo.plugins.runtime import Runnable


def open_session(graph: Path | bytes, threads: int | None = None) -> Any:
    library = import_onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or thread_count(), 3
    options.enable_mem_pattern = False  # it would keep a plan for every shape
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # between calls, a server needs the cores
    return library.InferenceSession(graph, options, ["CPUExecutionProvider"])


class OnnxRuntime(GraphRuntime):
    """ONNX Runtime, on a CPU. In fp32 it runs the export as it is."""

    libraries = ("onnxruntime",)
    open_graph = staticmethod(open_session)
    """The reference runtime also runs a graft's graphs."""
    preference = {"fp32": 2, "int8": 1}

    def __init__(self, model: Runnable, device: Device) -> None:
        super().__init__(model, device)
        self.session = self.open()

    def open(self) -> Any:
        return open_session(
            (self.model.export() if self.device.dtype == "fp32" else self.model.compiled) / MODEL
        )

    @classmethod
    def compile(cls, model: Runnable, device: Device) -> None:
        if device.dtype == "int8":
            require_extra("onnx_ir", "Preparing a graph for int8", "onnx")
            from zoo.parts import graph_int8, rounding

            scheme = rounding.WIDE if "AVX512VNNI" in cpu_features() else rounding.NARROW
            graph_int8.save(
                graph_int8.quantised(model, device, scheme, graph_int8.integer_product),
                model.compiled / MODEL,
            )

    def run(self, inputs: Arrays) -> Any:
        return self.session.run(None, inputs)
