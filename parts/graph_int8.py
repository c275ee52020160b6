"""Rewriting an exported graph's linear layers for 8-bit integers, as `rounding` prepares them.

Each token's input is rounded on a scale of its own. ONNX Runtime's quantiser takes one scale for a whole pass, so that
an answer moves with its batch; docs/speed.md has its errors.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from zoo.parts.onnx_runtime import OnnxRuntime, open_session
from zoo.parts.rounding import (
    FEWEST_OUTPUTS,
    INPUT_LEVELS,
    ZERO,
    Channels,
    Preparation,
    Rounded,
    Scheme,
)
from zoo.plugins import CheckError, Device
from zoo.plugins.graph import MODEL, Arrays
from zoo.plugins.runtime import Runnable

MICROSOFT = "com.microsoft"


class Builder:
    """Inserts nodes before one node of a graph. An input that is not a value becomes a constant."""

    def __init__(self, place: ir.Node) -> None:
        self.place: Any = place

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [given if isinstance(given, ir.Value) else self._constant(given) for given in inputs]
        node = ir.node(operator, values, attributes, domain=domain)
        self.place.graph.insert_before(self.place, node)
        return node.outputs[0]

    def _constant(self, given: Any) -> ir.Value:
        graph = self.place.graph
        value = ir.Value(
            name=f"int8_{len(graph.initializers)}", const_value=ir.tensor(np.array(given, order="C"))
        )
        graph.register_initializer(value)
        return value


Products = Callable[[Builder, ir.Value, Sequence[Rounded]], list[ir.Value]]
"""Writes the products of one prepared input with each of its layers."""


def integer_products(build: Builder, inputs: ir.Value, layers: Sequence[Rounded]) -> list[ir.Value]:
    """For ONNX Runtime, whose integer product takes one scale: rows are divided by theirs first."""
    step, zero = np.float32(1 / INPUT_LEVELS), np.uint8(ZERO)
    lowest = build("Neg", build("ReduceMin", inputs, [-1]))
    sizes = build("Max", build("ReduceMax", inputs, [-1]), lowest, np.float32(1e-20))
    codes = build("QuantizeLinear", build("Mul", inputs, build("Reciprocal", sizes)), step, zero)
    products = (
        build("MatMulIntegerToFloat", codes, layer.codes.T, step, layer.steps, zero, domain=MICROSOFT)
        for layer in layers
    )
    return [build("Mul", product, sizes) for product in products]


def compressed_products(build: Builder, inputs: ir.Value, layers: Sequence[Rounded]) -> list[ir.Value]:
    """For OpenVINO, which knows this pattern, and rounds each group of a token's channels itself."""

    def weights(layer: Rounded) -> ir.Value:
        codes, zeros = layer.codes.view(np.uint8) ^ ZERO, np.full((len(layer.steps), 1), ZERO, np.uint8)
        centred = build("Sub", *(build("Cast", array, to=ir.DataType.FLOAT) for array in (codes, zeros)))
        return build("Transpose", build("Mul", centred, layer.steps[:, None]))

    return [build("MatMul", inputs, weights(layer)) for layer in layers]


def quantised(model: Runnable, device: Device, scheme: Scheme, products: Products) -> ir.Model:
    """The model's graph, with the uneven channels learned from its sample."""
    graph_model = ir.load(model.export() / MODEL)
    ir.external_data.load_to_model(graph_model)
    graph_model.opset_imports[MICROSOFT] = 1
    readers = _linear_layers(graph_model.graph)
    samples = _sampled(graph_model, list(readers), model, device)
    for (inputs, nodes), rows in zip(readers.items(), samples, strict=True):
        matrices = [_constant(node.inputs[1]).T for node in nodes]
        preparation, build = Preparation(Channels(rows), matrices, scheme), Builder(nodes[0])
        prepared = build("Mul", build("Sub", inputs, preparation.centre), preparation.gain)
        if (size := len(preparation.mixer)) > 1:
            mixed = build("MatMul", build("Reshape", prepared, [-1, size]), preparation.mixer)
            shape = [1, -1, rows.shape[1]] if inputs.shape[0] == 1 else build("Shape", inputs)  # type: ignore[index]
            prepared = build("Reshape", mixed, shape)
        layers = [preparation.rounded(matrix) for matrix in matrices]
        for node, layer, product in zip(nodes, layers, products(build, prepared, layers), strict=True):
            output, bias = _with_bias(node)
            output.replace_all_uses_with(build("Add", product, layer.bias + bias))
    for step in (RemoveUnusedNodesPass, NameFixPass):
        step()(graph_model)
    return graph_model


def _constant(value: ir.Value | None) -> Any:
    return value.const_value.numpy() if value is not None and value.const_value is not None else None


def _linear_layers(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """The torso's products with a constant matrix, by their input. A head's inputs have two axes."""
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        if node.op_type == "MatMul" and (matrix := _constant(node.inputs[1])) is not None:
            inputs: Any = node.inputs[0]
            if len(inputs.shape or ()) == 3 and matrix.ndim == 2 and matrix.shape[1] >= FEWEST_OUTPUTS:
                readers.setdefault(inputs, []).append(node)
    return readers


def _with_bias(product: ir.Node) -> tuple[ir.Value, Any]:
    """A linear layer's output after its bias, and that bias."""
    after, *others = product.outputs[0].consumers()
    if after.op_type == "Add" and not others and np.ndim(bias := _constant(after.inputs[1])) == 1:
        return after.outputs[0], bias
    return product.outputs[0], 0


def _sampled(graph_model: ir.Model, values: list[ir.Value], model: Runnable, device: Device) -> list[Any]:
    """What these values hold on the model's sample, each as [tokens, width]."""
    if not (sample := model.sample()):
        raise CheckError(f"the context window of {model.name} is too short to prepare it for int8")
    outputs, passes = graph_model.graph.outputs, []
    count, path = len(outputs), model.compiled / "sampling.onnx"

    class Sampling(OnnxRuntime):
        def open(self) -> Any:
            return open_session(path)

        def run(self, inputs: Arrays) -> Any:
            passes.append(super().run(inputs))
            return passes[-1]

    outputs.extend(values)
    save(graph_model, path)
    Sampling(model, replace(device, dtype="fp32")).logits(sample)
    for _ in values:
        outputs.pop()
    for file in model.compiled.glob(f"{path.name}*"):
        file.unlink()
    of_values = list(zip(*passes, strict=True))[count:]
    return [np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts]) for parts in of_values]


def save(graph_model: ir.Model, path: Path) -> None:
    ir.save(graph_model, path, external_data=f"{path.name}.data")
