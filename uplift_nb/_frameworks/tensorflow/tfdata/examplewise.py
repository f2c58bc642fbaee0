"""Tells from its graph whether a function would treat the examples of a batch apart."""

from typing import Any

import numpy as np
import tensorflow as tf

from uplift_nb._experiments.purity.libraries import words

# Each value of the result comes from the values at the same place in the inputs.
_ELEMENTWISE = words(
    "Abs Acos Add AddN AddV2 AsString Asin Atan Atan2 BitwiseAnd BitwiseOr BitwiseXor Bucketize "
    "Cast Ceil ClipByValue Cos Cosh Div DivNoNan Elu Equal Erf Exp Expm1 Floor FloorDiv FloorMod "
    "Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Log "
    "Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul Neg NotEqual OnesLike Pow "
    "RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh "
    "Softplus Sqrt Square SquaredDifference StaticRegexReplace StopGradient StringLength "
    "StringLower StringStrip StringToHashBucketFast StringToNumber StringUpper Sub Tan Tanh "
    "ZerosLike"
)
# These work along an axis, which stays the same in a batch if it counts from the end. The number
# is the position of the input that gives the axis; None where an attribute does.
_ALONG_AN_AXIS = {
    **dict.fromkeys(words("Sum Mean Max Min Prod All Any ArgMax ArgMin Cumsum"), 1),
    **{"ExpandDims": 1, "ReverseV2": 1, "ConcatV2": -1, "OneHot": None, "Pack": None},
}
_ELLIPSIS_FIRST = 1


def mixing_op(graph: Any) -> str | None:
    """What stands in the way, as a noun. None if each example would get its own result."""
    passed = graph.inputs[: len(graph.inputs) - len(graph.captures)]
    varying = {tensor.ref() for tensor in passed}
    for op in graph.get_operations():
        inputs = [tensor for tensor in op.inputs if tensor.ref() in varying]
        if inputs and not _keeps_apart(op, inputs):
            return f"the op {op.type}"
        varying.update(tensor.ref() for tensor in op.outputs if inputs)
    if not all(tensor.deref().shape.is_fully_defined() for tensor in varying):
        return "a shape that may differ from one example to the next"
    if not all(tensor.ref() in varying for tensor in graph.outputs):
        return "a result that is the same for every example"
    return None


def _keeps_apart(op: Any, varying: list[Any]) -> bool:
    kind, first = op.type, op.inputs[0]
    if kind in _ELEMENTWISE:
        # With a lower rank, the batch's axis would be broadcast against another one.
        return all(tensor.shape.rank == op.outputs[0].shape.rank for tensor in varying)
    if kind in ("Pack", "ConcatV2") and len(varying) < op.get_attr("N"):
        return False
    if kind in _ALONG_AN_AXIS:
        position = _ALONG_AN_AXIS[kind]
        axis = op.get_attr("axis") if position is None else tf.get_static_value(op.inputs[position])
        is_from_the_end = axis is not None and np.size(axis) > 0 and np.max(axis) < 0
        return bool(is_from_the_end) and (kind in ("Pack", "ConcatV2") or _is_only(varying, first))
    if kind == "StridedSlice":
        return op.get_attr("ellipsis_mask") == _ELLIPSIS_FIRST and _is_only(varying, first)
    if kind == "GatherV2":
        is_by_row = tf.get_static_value(op.inputs[2]) == 0 and not op.get_attr("batch_dims")
        return bool(is_by_row) and _is_only(varying, op.inputs[1])
    return kind == "LookupTableFindV2" and _is_only(varying, op.inputs[1])


def _is_only(varying: list[Any], tensor: Any) -> bool:
    return len(varying) == 1 and varying[0] is tensor
