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

    def split(self, value: ir.Value, widths: list[int]) -> Sequence[ir.Value]:
        if len(widths) == 1:
            return [value]
        node = ir.node("Split", [value, self._constant(widths)], {"axis": -1}, num_outputs=len(widths))
        self.place.graph.insert_before(self.place, node)
        return node.outputs

    def _constant(self, given: Any) -> ir.Value:
        graph = self.place.graph
        value = ir.Value(
            name=f"int8_{len(graph.initializers)}", const_value=ir.tensor(np.array(given, order="C"))
        )
        graph.register_initializer(value)
        return value


Product = Callable[[Builder, ir.Value, Rounded], ir.Value]
"""Writes the product of a prepared input with a layer."""


def integer_product(build: Builder, inputs: ir.Value, layer: Rounded) -> ir.Value:
    """For ONNX Runtime, whose integer product takes one scale: each row is divided by its own first."""
    step, zero = np.float32(1 / INPUT_LEVELS), np.uint8(ZERO)
    sizes = build("ReduceMax", build("Abs", inputs), [-1])
    codes = build("QuantizeLinear", build("Div", inputs, sizes), step, zero)
    product = build("MatMulIntegerToFloat", codes, layer.codes.T, step, layer.steps, zero, domain=MICROSOFT)
    return build("Mul", product, sizes)


def compressed_product(build: Builder, inputs: ir.Value, layer: Rounded) -> ir.Value:
    """For OpenVINO, which knows this pattern, and rounds each group of a token's channels itself."""
    codes, zeros = layer.codes.view(np.uint8) ^ ZERO, np.full((len(layer.steps), 1), ZERO, np.uint8)
    centred = build("Sub", *(build("Cast", array, to=ir.DataType.FLOAT) for array in (codes, zeros)))
    return build("MatMul", inputs, build("Transpose", build("Mul", centred, layer.steps[:, None])))


def quantised(model: Runnable, device: Device, scheme: Scheme, product: Product) -> ir.Model:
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
        outputs, biases = zip(*map(_with_bias, nodes), strict=True)
        layer = preparation.rounded(np.concatenate(matrices))  # layers that share an input are one product
        joined = build("Add", product(build, prepared, layer), layer.bias + np.concatenate(biases))
        for output, part in zip(outputs, build.split(joined, list(map(len, matrices))), strict=True):
            output.replace_all_uses_with(part)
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
    return product.outputs[0], np.zeros(_constant(product.inputs[1]).shape[1], np.float32)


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
