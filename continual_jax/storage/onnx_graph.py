"""Converts two JAX functions to one ONNX graph. It is the only module that needs the `onnx` extra."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx
import onnx_ir
import onnxruntime
from jax.extend.core import jaxpr_as_fun

_INPUT, _FEATURES, _OPSET = "inputs", "features", 21

# It logs a traceback for each of its plugins that does not import, though none of those is used here.
logging.getLogger("jax2onnx.plugins.plugin_system").setLevel(logging.ERROR)


def convert(
    backbone: Callable, head: Callable, sample: np.ndarray, outputs: Sequence[str], metadata: dict[str, str]
) -> bytes:
    """The graph of `head(backbone(x))`, for any number of inputs like `sample`.

    The backbone takes one sample at a time, in a loop, which bounds its memory. It also keeps its shapes
    fixed, without which the converter fails on padding. The head takes the whole batch, so that its large
    matrices are read once.
    """
    one_backbone, (features,) = _for_one_sample(backbone, sample)
    one_head, _ = _for_one_sample(head, features)
    body = _to_onnx(one_backbone, sample.shape, sample.dtype, ["output"]).graph
    model = _to_onnx(jax.vmap(one_head), ("N", *features.shape), features.dtype, outputs)
    onnx.compose.add_prefix_graph(body, "backbone/", inplace=True)
    loop = onnx.helper.make_node("Scan", [_INPUT], [_FEATURES], body=body, num_scan_inputs=1)
    model.graph.node.insert(0, loop)
    kind = body.input[0].type.tensor_type.elem_type
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info(_INPUT, kind, ["N", *sample.shape]))
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def run(content: bytes, x: np.ndarray) -> list[np.ndarray]:
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {_INPUT: x})


def _for_one_sample(function: Callable, sample: Any) -> tuple[Callable, list]:
    """A function of a batch as one of a sample, and its outputs' types.

    It is traced here, because the converter patches `jax.numpy`, and `jit` would remember such a trace.
    """
    traced = jax.make_jaxpr(lambda x: jax.tree.map(lambda output: output[0], function(x[None])))(sample)
    return jaxpr_as_fun(traced), traced.out_avals


def _to_onnx(function: Callable, shape: tuple, dtype: Any, outputs: Sequence[str]) -> onnx.ModelProto:
    model = jax2onnx.to_onnx(
        function,
        [jax.ShapeDtypeStruct(shape, dtype)],
        opset=_OPSET,
        return_mode="ir",
        input_names=[_FEATURES],
        output_names=outputs,
    )
    _repair(model.graph)
    return onnx_ir.to_proto(model)


def _repair(graph: Any) -> None:
    """Mends what the converter leaves that a runtime would refuse, or warn of."""
    for node in list(graph.all_nodes()):
        if node.op_type == "Reshape":  # Otherwise a length of 0 means "unchanged".
            node.attributes.add(onnx_ir.AttrInt64("allowzero", 1))
        if node.op_type == "MaxPool" and len(node.attributes["kernel_shape"].value) == 4:
            _pool_over_three_axes(node)
        for value in node.outputs:
            if not value.is_graph_output():  # Some of these shapes are wrong, and none is needed.
                value.shape = value.type = None
    used = {value.name for node in graph.all_nodes() for value in node.inputs if value}
    for part in (graph, *graph.subgraphs()):
        for name in part.initializers.keys() - used:
            del part.initializers[name]


def _pool_over_three_axes(pool: Any) -> None:
    """The converter pools `[1,1,N,H,W,C]` over four axes, of at most three. So N becomes the channels."""
    second, (squeeze,) = pool.inputs[0].producer(), pool.outputs[0].consumers()
    first = second.inputs[0].producer()
    pool.replace_input_with(0, first.outputs[0])
    squeeze.replace_input_with(1, first.inputs[1])
    pool.graph.remove(second, safe=True)
    for name in pool.attributes.keys() & {"kernel_shape", "strides", "dilations", "pads"}:
        pool.attributes.add(
            onnx_ir.AttrInt64s(name, np.delete(pool.attributes[name].value, np.s_[::4]).tolist())
        )
