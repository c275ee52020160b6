"""Rewriting a traced graph with the fused operators of standard ONNX: attention, norms and rotary positions."""

from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter import onnx_fusions

# `zoo.plugins.graph` explains the inputs. One block needs no loop, which would cost a short request a tenth more.
TREE_ATTENTION = """
<ir_version: 10, opset_import: ["" : 23]>
unused () => () {}
<domain: "zoo", opset_import: ["" : 23]>
TreeAttention <heads, key_heads, scale> (
    q, k, v, queries, keys, blocks, places, mask, count, is_one, first, flat) => (y) {
    padded = If (is_one) <
        then_branch = whole () => (float[?, ?] all_rows) {
            all_q = Gather(q, first)
            all_k = Gather(k, keys)
            all_v = Gather(v, keys)
            all = Attention <q_num_heads: int = @heads, kv_num_heads: int = @key_heads, scale: float = @scale> (
                all_q, all_k, all_v, mask)
            all_rows = Reshape(all, flat)
        },
        else_branch = by_blocks () => (float[?, ?] block_rows) {
            yes = Constant <value = bool {1}> ()
            stacked = Loop (count, yes) <body = block (int64 index, bool goes) => (bool goes_on, float[?, ?, ?] part) {
                zero = Constant <value_ints = [0]> ()
                one = Constant <value_ints = [1]> ()
                last = Constant <value_ints = [-1]> ()
                this = Unsqueeze(index, zero)
                next = Add(this, one)
                start = Gather(blocks, this)
                stop = Gather(blocks, next)
                attending = Gather(queries, index)
                seen = Slice(keys, start, stop, last)
                part_mask = Slice(mask, start, stop, last)
                part_q = Gather(q, attending)
                part_k = Gather(k, seen)
                part_v = Gather(v, seen)
                part = Attention <q_num_heads: int = @heads, kv_num_heads: int = @key_heads, scale: float = @scale> (
                    part_q, part_k, part_v, part_mask)
                goes_on = Identity(goes)
            }>
            block_rows = Reshape(stacked, flat)
        }>
    y = Gather(padded, places)
}
"""
SWAP = [0, 2, 1, 3]


def _attention(
    op: Any, q: Any, k: Any, v: Any, queries: Any, keys: Any, blocks: Any, places: Any, mask: Any
) -> Any:
    inputs = q, k, v, queries, keys, blocks, places, mask
    return op.TreeAttention(*inputs, _domain="zoo", _allow_other_attributes=True, _outputs=["output"])


def _with_shared_inputs(op: Any, output: ir.Value, queries: ir.Value, **_: Any) -> Any:
    """What is the same in every layer is computed outside the function, where it can be merged."""
    node: Any = output.producer()
    zero = op.Constant(value_int=0)
    count = op.Gather(op.Shape(queries), zero)
    flat = op.Constant(value_ints=[-1, output.shape[1]])  # type: ignore[index]
    shared = count, op.Equal(count, op.Constant(value_int=1)), op.Gather(queries, zero), flat
    return op.TreeAttention(*node.inputs, *shared, _domain="zoo", **node.attributes)


def _rotary_by_heads(op: Any, x: Any, cos: Any, sin: Any) -> Any:
    rotated = op.RotaryEmbedding(op.Transpose(x, perm=SWAP), cos, sin, _outputs=["rotated"])
    return op.Transpose(rotated, perm=SWAP)


def _rotary_in_place(op: Any, x: ir.Value, cos: Any, sin: Any, rotated: ir.Value) -> Any:
    """The operator also takes heads side by side, which saves two copies."""
    heads, size = x.shape[2:]  # type: ignore[index]
    flat = op.Reshape(x, op.Constant(value_ints=[1, -1, heads * size]))
    turned = op.RotaryEmbedding(flat, cos, sin, **rotated.producer().attributes)  # type: ignore[union-attr]
    return op.Reshape(turned, op.Constant(value_ints=[1, -1, heads, size]))


def _is_packed(_context: Any, x: ir.Value, **_: Any) -> bool:
    return x.shape is not None and x.shape[0] == 1 and all(isinstance(size, int) for size in x.shape[2:])


def fuse(model: ir.Model) -> None:
    optimizer.optimize_ir(model)
    onnx_fusions.fuse(model)
    rules = [
        rewriter.RewriteRule(_rotary_by_heads, _rotary_in_place, _is_packed),
        rewriter.RewriteRule(_attention, _with_shared_inputs),
    ]
    rewriter.rewrite(model, rules)
    optimizer.optimize_ir(model, inline=False)
    model.functions.update(ir.from_onnx_text(TREE_ATTENTION).functions)
    for step in (passes.InlinePass, passes.RemoveUnusedOpsetsPass, passes.NameFixPass):
        step()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # they hold the paths of this machine's source files
