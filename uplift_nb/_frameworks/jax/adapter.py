"""JAX's adapter."""

from types import CodeType

from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._frameworks import allocation_errors
from uplift_nb._frameworks.base import Framework
from uplift_nb._recorder.probes import Role


class Jax(Framework):
    name = "JAX"
    modules = ("jax",)

    def read_out_of_memory(self, error: BaseException, on_cpu: bool) -> OutOfMemory | None:
        # `on_cpu` may be TensorFlow's placement, which says nothing about JAX.
        is_own = type(error).__name__ in ("XlaRuntimeError", "JaxRuntimeError")
        return allocation_errors.read(str(error)) if is_own else None

    def role_of(self, code: CodeType) -> Role | None:
        return "step" if code.co_name == "block_until_ready" else None

    def survey(self) -> Placement | str:
        from uplift_nb._frameworks.jax.placement import obstacle

        if obstacle() == "libraries":
            return (
                "it has a plugin for an accelerator. It is not started, since that would claim one"
            )
        return Placement("JAX", "cpu", obstacle=obstacle())
