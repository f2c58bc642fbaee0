"""The frameworks that the kit knows."""

from uplift_nb._core import cluster, source
from uplift_nb._experiments import facts
from uplift_nb._frameworks import launchers
from uplift_nb._frameworks.base import Framework
from uplift_nb._frameworks.jax.adapter import Jax
from uplift_nb._frameworks.keras.adapter import Keras
from uplift_nb._frameworks.tensorflow.adapter import TensorFlow
from uplift_nb._frameworks.torch.adapter import Torch

# A framework comes after those that it is built on.
FRAMEWORKS: tuple[Framework, ...] = (TensorFlow(), Jax(), Torch(), Keras())

source.framework_modules += [module for each in FRAMEWORKS for module in each.modules]
cluster.worker_readers.append(launchers.read_worker)
facts.FRAMEWORKS += [each.code_facts for each in reversed(FRAMEWORKS) if each.code_facts]
