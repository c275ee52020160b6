"""Importing ONNX Runtime and OpenVINO with their telemetry off. Both report to their makers by default."""

import os
import sys
from typing import Any

from zoo.plugins.errors import require_extra


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read once, when the library starts
    library = require_extra("onnxruntime", "Running an ONNX graph", "onnx")
    library.disable_telemetry_events()  # for the builds that report through Windows
    return library


def import_openvino() -> Any:
    """Import it without its model converter, whose import reports to its makers. Others may still import that."""
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules or converter in sys.modules:
        return require_extra("openvino", "The runtime openvino", "openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return require_extra("openvino", "The runtime openvino", "openvino")
    finally:
        del sys.modules[converter]
