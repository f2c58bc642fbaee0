"""Times this CPU in float16 and in float32. Some are many times slower in it, and some not."""

import functools
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source

TIMINGS = 5
_IMAGES, _KERNEL, _MATRIX = (8, 16, 16, 32), (3, 3, 32, 32), (256, 256)


@functools.cache
def time_trial_layer(*, convolves: bool) -> StepPart:
    """It takes about 0.1 s, and draws no random numbers."""
    run = _convolve if convolves else _multiply
    shapes = (_IMAGES, _KERNEL) if convolves else (_MATRIX, _MATRIX)

    def time_layer(dtype: str) -> float:
        operands, seconds = [tf.constant(np.full(shape, 0.5, dtype)) for shape in shapes], []
        for _ in range(TIMINGS):
            start = perf_counter()
            run(*operands)
            seconds.append(perf_counter() - start)
        return min(seconds)

    with tf.device("CPU:0"):
        half_s, full_s = time_layer("float16"), time_layer("float32")
    return StepPart("float16", Source(), wall_s=half_s, step_s=full_s)


def _multiply(rows: Any, weights: Any) -> None:
    tf.raw_ops.MatMul(a=rows, b=weights)


def _convolve(images: Any, kernel: Any) -> None:
    ops, options = tf.raw_ops, {"strides": [1] * 4, "padding": "SAME"}
    result = ops.Conv2D(input=images, filter=kernel, **options)
    ops.Conv2DBackpropInput(input_sizes=_IMAGES, filter=kernel, out_backprop=result, **options)
    ops.Conv2DBackpropFilter(input=images, filter_sizes=_KERNEL, out_backprop=result, **options)
