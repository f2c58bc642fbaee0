"""What a model's layers say about its step, on any backend."""

from collections.abc import Iterator
from math import nan
from typing import Any

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, module_of
from uplift_nb._frameworks.keras_versions import backend_of
from uplift_nb._frameworks.modules import KERAS

# What cuDNN's kernel computes.
_FUSED = {"activation": "tanh", "recurrent_activation": "sigmoid", "recurrent_dropout": 0}
_FUSED |= {"unroll": False, "use_bias": True, "reset_after": True}


def is_a(layer: Any, *names: str) -> bool:
    return any(kind.__name__ in names and is_keras(kind) for kind in type(layer).__mro__)


def is_keras(kind: type) -> bool:
    return module_of(kind).partition(".")[0] in KERAS


def unfused_by(layer: Any) -> tuple[str, ...] | None:
    """The settings that rule out a recurrent layer's fused kernel. None for any other layer."""
    if is_a(layer, "Bidirectional"):
        layer = layer.forward_layer
    if not is_a(layer, "RNN") or is_a(layer, "ConvRNN", "ConvLSTM"):
        return None
    if not is_a(layer, "LSTM", "GRU"):
        return ()
    settings = {name: getattr(layer, name, usual) for name, usual in _FUSED.items()}
    settings = {name: getattr(value, "__name__", value) for name, value in settings.items()}
    found = [f"{name}={value!r}" for name, value in settings.items() if value != _FUSED[name]]
    return (*found, *["use_cudnn=False"] * (getattr(layer, "use_cudnn", True) is False))


def find_uncompilable(model: Any) -> list[Any]:
    """The layers for which Keras turns `jit_compile` off."""
    return [layer for layer in model._flatten_layers() if not getattr(layer, "supports_jit", True)]


def read_layers(model: Any, trains: bool) -> Iterator[StepPart]:
    for layer in find_uncompilable(model) if backend_of(model) == "jax" else ():
        yield StepPart("uncompilable", Source(type(layer).__qualname__))
    is_dense = trains and backend_of(model) != "tensorflow"  # whose graph shows it
    for layer in model._flatten_layers():
        source, settings = Source(type(layer).__qualname__), unfused_by(layer)
        if settings is not None and not is_a(layer, "Bidirectional"):
            if settings or not is_a(layer, "LSTM", "GRU"):
                yield StepPart("unfused rnn", source, settings=settings)
        elif is_a(layer, "Embedding") and layer.trainable and is_dense:
            yield StepPart("dense update", source, size=layer.input_dim * layer.output_dim or nan)
