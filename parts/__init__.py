"""The built-in layouts, heads, methods and runtimes, as one plugin. Each hook imports its own when it is asked."""

from typing import Any

from zoo.plugins import hookimpl


@hookimpl
def zoo_layouts() -> dict[str, Any]:
    from zoo.parts.layouts import Compact, Ptr14, Separate, Strands
    from zoo.parts.untrained import Hypotheses, Lettered, Listed

    trained = {"compact": Compact, "separate": Separate, "strands": Strands, "ptr14": Ptr14}
    return trained | {"listed": Listed, "lettered": Lettered, "hypotheses": Hypotheses}


@hookimpl
def zoo_heads() -> dict[str, Any]:
    from zoo.parts.direct_head import DirectHead
    from zoo.parts.heads import BilinearHead, PointerHead, PrototypeHead, SlotHead

    trained = {"pointer": PointerHead, "bilinear": BilinearHead, "prototype": PrototypeHead}
    return trained | {"slot": SlotHead, "direct": DirectHead}


@hookimpl
def zoo_methods() -> dict[str, Any]:
    from zoo.parts.methods import FullMethod, HeadMethod, LoraMethod

    return {"lora": LoraMethod, "head": HeadMethod, "full": FullMethod}


@hookimpl
def zoo_runtimes() -> dict[str, Any]:
    from zoo.parts.onnx_runtime import OnnxRuntime
    from zoo.parts.openvino_runtime import OpenVinoRuntime
    from zoo.parts.torch_runtime import TorchRuntime

    return {"torch": TorchRuntime, "onnx": OnnxRuntime, "openvino": OpenVinoRuntime}
