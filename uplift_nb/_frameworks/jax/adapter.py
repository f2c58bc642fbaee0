"""JAX's adapter."""

from types import CodeType

from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._frameworks import allocation_errors
from uplift_nb._frameworks.jax.experiments.base import JaxExperiments
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import ModelLocation, Role
from uplift_nb._recorder.session import Session

_WAITS_FOR_STEP = ("block_until_ready", "_value", "compile_or_get_cached")


class Jax(JaxExperiments):
    name = "JAX"
    modules = ("jax", "flax.nnx")

    def install(self, module: str, session: Session, patches: Patches) -> None:
        from uplift_nb._frameworks.jax import hooks

        if module == "jax":
            self._thread = hooks.PerThread(session)
            hooks.install(session, patches, self._thread)
        else:
            from uplift_nb._frameworks.jax import nnx

            nnx.install(session, patches, self._thread)

    def locate_default(self) -> ModelLocation | None:
        from jax._src import xla_bridge

        from uplift_nb._frameworks.jax import placement

        is_started = xla_bridge.backends_are_initialized()
        return placement.locate((), is_float32=False) if is_started else None

    def read_out_of_memory(self, error: BaseException, on_cpu: bool) -> OutOfMemory | None:
        # `on_cpu` may be TensorFlow's placement, which says nothing about JAX.
        is_own = type(error).__name__ in ("XlaRuntimeError", "JaxRuntimeError")
        return allocation_errors.read(str(error)) if is_own else None

    def role_of(self, code: CodeType) -> Role | None:
        return "step" if code.co_name in _WAITS_FOR_STEP else None

    def survey(self) -> Placement | str:
        from uplift_nb._frameworks.jax.placement import obstacle

        if obstacle() == "libraries":
            return (
                "it has a plugin for an accelerator. It is not started, since that would claim one"
            )
        return Placement("JAX", "cpu", obstacle=obstacle())
