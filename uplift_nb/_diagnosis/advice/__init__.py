"""What the rules advise, in each framework's own terms.

No framework is imported here, since a saved file is judged where its framework may be missing.
"""

from uplift_nb._diagnosis.advice.grain import GrainAdvice
from uplift_nb._diagnosis.advice.jax import JaxAdvice, KerasOnJaxAdvice
from uplift_nb._diagnosis.advice.keras import KerasAdvice
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.advice.tensorflow import TensorFlowAdvice
from uplift_nb._diagnosis.advice.torch import KerasOnTorchAdvice, TorchAdvice

# By the name that a run is saved with.
_ADVICE = {
    "Keras": KerasAdvice(),
    "TensorFlow": TensorFlowAdvice(),
    "JAX": JaxAdvice(),
    "PyTorch": TorchAdvice(),
    "Grain": GrainAdvice(),
}
_UNDER_KERAS = {"JAX": KerasOnJaxAdvice(), "PyTorch": KerasOnTorchAdvice()}

NO_TRAINING = (
    "No training was seen: no Keras `fit`, and no PyTorch, JAX or TensorFlow loop that updates "
    "weights. Mark the steps of any other loop with `uplift_nb.step()`."
)
NO_LAUNCHER = (
    "They were not started by `torchrun` or with `TF_CONFIG`, so they are not known to train in "
    "step, and none is blamed."
)


def advice_for(framework: str, *, in_fit: bool = False) -> Advice:
    """`in_fit` says that Keras runs the framework."""
    return (in_fit and _UNDER_KERAS.get(framework)) or _ADVICE.get(framework, Advice())
