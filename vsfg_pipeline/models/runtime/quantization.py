"""In-place graph transforms for a converted OpenVINO transformer. They take under a second and need no torch."""

from functools import cache

import numpy as np
import openvino
from openvino import Model, Node, Output
from openvino import opset13 as op

RANGE_HEADROOM = 1.15
"""The factor that widens each channel's range, for inputs that exceed the calibration images."""
MIN_TYPICAL_STEPS = 7
"""A layer stays in float if outliers would leave its typical activations fewer quantization steps than this."""
_TOKENWISE_OPS = ("Add", "Multiply", "Gelu", "Swish")


def prune_unused_tokens(model: Model) -> None:
    """If only the class token is read, skip the other tokens in the last block. This saves about 5% of the time."""
    for gather in filter(_is_first_token_gather, model.get_ordered_ops()):
        pruned_nodes = {gather}
        for node in reversed(model.get_ordered_ops()):
            if (
                _is_tokenwise(node)
                and {consumer.get_node() for consumer in node.output(0).target_inputs} <= pruned_nodes
            ):
                pruned_nodes.add(node)
        for port in [port for node in pruned_nodes for port in node.inputs()]:
            if (source := port.get_source_output()).get_node() not in pruned_nodes and _has_tokens(source):
                port.replace_source_output(op.gather(source, [0], 1).output(0))
    model.validate_nodes_and_infer_types()


def add_range_outputs(model: Model) -> None:
    """Replace the output with four rows: minimum, maximum, mean and mean absolute value per linear input channel."""
    inputs = [layer.input_value(0) for layer in find_linear_layers(model)]
    reducers = (
        op.reduce_min,
        op.reduce_max,
        op.reduce_mean,
        lambda tensor, *arguments: op.reduce_mean(op.abs(tensor), *arguments),
    )
    rows = [op.concat([reduce(tensor, [1], True) for tensor in inputs], 2) for reduce in reducers]
    model.get_results()[0].input(0).replace_source_output(op.concat(rows, 1).output(0))
    model.validate_nodes_and_infer_types()


def quantize_linear_layers(ranges: np.ndarray, model: Model) -> None:
    """Quantize the linear layers to int8. `ranges` is the output of `add_range_outputs`, aggregated over images."""
    layers = find_linear_layers(model)
    ends = np.cumsum([layer.input_value(0).shape[2] for layer in layers])
    if ends[-1] != ranges.shape[1]:  # `ranges` was measured with a timm or OpenVINO version that builds another graph.
        return
    build_product = _build_matmul if supports_int32_accumulation() else _build_convolution
    for layer, (minimum, maximum, mean, mean_absolute) in zip(layers, np.split(ranges, ends[:-1], axis=1), strict=True):
        low, step = _compute_activation_scales(minimum, maximum)
        if mean_absolute.mean() < MIN_TYPICAL_STEPS * step.mean():
            continue
        weights = _get_constant_input(layer, 1)
        scaled = weights * step  # Fold each channel's step into the weights.
        weight_scales = _compute_weight_scales(scaled)
        rounded = np.rint(scaled / weight_scales)
        # Bias correction: the output is exact for the mean input.
        bias = weights @ mean - weight_scales[:, 0] * (rounded @ ((mean - low) / step))

        consumers = layer.output(0).target_inputs
        product = build_product(layer.input_value(0), low, low + 255 * step, rounded, weight_scales)
        result = op.add(product, bias[None, None]).output(0)
        for consumer in consumers:
            consumer.replace_source_output(result)
    model.validate_nodes_and_infer_types()


def find_linear_layers(model: Model) -> list[Node]:
    """Return the linear layers that process a token sequence, which dominate a transformer's run time."""
    return [node for node in model.get_ordered_ops() if _is_linear(node) and _has_tokens(node.input_value(0))]


@cache
def supports_int32_accumulation() -> bool:
    """Return whether the CPU has VNNI or AMX, by running a test product: without them, int8 sums overflow 16 bits."""
    tokens, ones = op.parameter([1, 16, 64], np.float32), np.ones((64, 1), np.float32)
    product = _build_matmul(tokens.output(0), 0 * ones[:, 0], 255 * ones[:, 0], np.full((64, 64), 127), ones)
    compiled = openvino.Core().compile_model(Model([product], [tokens]), "CPU", {"ENABLE_CPU_PINNING": False})
    return bool(np.allclose(compiled(np.full((1, 16, 64), 255, np.float32))[0], 64 * 255 * 127, rtol=0.01))


def _compute_activation_scales(minimum: np.ndarray, maximum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's lowest level and step size.

    The span has a lower bound, because a channel with small calibration values can have large ones on night frames.
    """
    span = (maximum - minimum) * RANGE_HEADROOM
    span = np.maximum(span, max(np.quantile(span, 0.9), span.max() / 5, 1e-6))
    lower_bound = minimum.min() - (RANGE_HEADROOM - 1) * abs(
        minimum.min()
    )  # Activation functions output nothing far below zero.
    return np.maximum((minimum + maximum - span) / 2, lower_bound), span / 255


def _compute_weight_scales(weights: np.ndarray) -> np.ndarray:
    """Return each row's step size. Adjacent weights sum to at most 127 steps, so products fit 16 bits on any CPU."""
    pairs = np.add.reduceat(weights, range(0, weights.shape[1], 2), axis=1)
    return np.abs(np.hstack([weights, pairs])).max(axis=1, keepdims=True) / 127 + np.float32(1e-12)


def _build_matmul(
    tokens: Output, low: np.ndarray, high: np.ndarray, weights: np.ndarray, weight_scales: np.ndarray
) -> Node:
    """Build the pattern that OpenVINO compiles to an integer matrix product."""
    return op.matmul(*_build_quantized_operands(tokens, low, high, weights, weight_scales), False, True)


def _build_convolution(
    tokens: Output, low: np.ndarray, high: np.ndarray, weights: np.ndarray, weight_scales: np.ndarray
) -> Node:
    """Build the same product as a 1 x 1 convolution, which is OpenVINO's only fast integer kernel without VNNI."""
    levels, kernels = _build_quantized_operands(
        tokens, low, high, weights[..., None, None], weight_scales[..., None, None]
    )
    feature_map = op.transpose(op.reshape(levels, [1, 1, *list(tokens.shape)[1:]], False), [0, 3, 1, 2])
    product = op.convolution(feature_map, kernels, [1, 1], [0, 0], [0, 0], [1, 1])
    return op.reshape(op.transpose(product, [0, 2, 3, 1]), [1, -1, len(weights)], False)


def _build_quantized_operands(
    tokens: Output, low: np.ndarray, high: np.ndarray, weights: np.ndarray, weight_scales: np.ndarray
) -> tuple[Node, Node]:
    levels = op.fake_quantize(tokens, low[None, None], high[None, None], np.float32(0), np.float32(255), 256)
    return levels, op.multiply(op.convert(op.constant(weights.astype(np.int8)), "f32"), weight_scales)


def _has_tokens(output: Output) -> bool:
    shape = output.get_partial_shape()
    return bool(shape.is_static and len(shape) == 3 and shape[1].get_length() > 1)


def _get_constant_input(node: Node, port: int) -> np.ndarray:
    """Return the constant value of input `port` of `node`, or an empty array if that input is computed."""
    source = node.input_value(port).get_node()
    return source.data if source.get_type_name() == "Constant" else np.empty(0)


def _is_linear(node: Node) -> bool:
    return (
        node.get_type_name() == "MatMul"
        and _get_constant_input(node, 1).ndim == 2
        and node.get_attributes() == {"transpose_a": False, "transpose_b": True}
    )


def _is_first_token_gather(node: Node) -> bool:
    return (
        node.get_type_name() == "Gather"
        and _has_tokens(node.input_value(0))
        and (_get_constant_input(node, 1).tolist(), _get_constant_input(node, 2).tolist()) == (0, 1)
    )


def _is_tokenwise(node: Node) -> bool:
    if node.get_type_name() == "MVN":
        is_tokenwise = _get_constant_input(node, 1).tolist() in ([-1], [2])
    else:
        is_tokenwise = node.get_type_name() in _TOKENWISE_OPS or _is_linear(node)
    return is_tokenwise and _has_tokens(node.output(0))
