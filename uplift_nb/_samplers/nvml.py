"""Calls into NVML, with its errors as reasons."""

from collections.abc import Sequence
from typing import Any

import pynvml

from uplift_nb._core.reasons import ReasonCode
from uplift_nb._samplers.card import Missing

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, NO_FUNCTION, GPU_IS_LOST = 3, 4, 6, 13, 15
_LASTING = (NOT_SUPPORTED, NO_PERMISSION, NO_FUNCTION)
_DRIVER_MISMATCH = 18
_CODES: dict[int, ReasonCode] = {
    NOT_SUPPORTED: "not-supported",
    NO_PERMISSION: "no-permission",
    NO_FUNCTION: "old-driver",
    GPU_IS_LOST: "gpu-lost",
    _DRIVER_MISMATCH: "driver-mismatch",
}
_VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Refusal(Missing):
    def __init__(self, code: int) -> None:
        reason = f"NVML says: {pynvml.NVMLError(code)}".rstrip(".")
        super().__init__(reason, _CODES.get(code), for_good=code in _LASTING)
        self.code = code


def call(name: str, *arguments: Any) -> Any:
    function = getattr(pynvml, f"nvml{name}", None)
    if function is None:
        raise Refusal(NO_FUNCTION)
    try:
        result = function(*arguments)
    except pynvml.NVMLError as error:
        raise Refusal(error.value) from None
    except pynvml.NVMLLibraryMismatchError:
        raise Refusal(NO_FUNCTION) from None
    except UnicodeDecodeError:  # some drivers for WSL2 give such a name
        raise Refusal(NOT_SUPPORTED) from None
    return result.decode() if isinstance(result, bytes) else result


def first(handle: Any, *ways: tuple[Any, ...]) -> Any:
    """Each way is a function's name and its further arguments. Older drivers lack the first."""
    for name, *arguments in ways[:-1]:
        try:
            return call(name, handle, *arguments)
        except Refusal as refusal:
            if refusal.code == GPU_IS_LOST:
                raise
        except TypeError:
            pass  # an older binding, with fewer arguments
    return call(ways[-1][0], handle, *ways[-1][1:])


def processes_on(handle: Any) -> dict[int, int | None]:
    """The bytes that each one holds, where the driver tells."""
    name = "DeviceGetComputeRunningProcesses"
    return {each.pid: each.usedGpuMemory for each in first(handle, (name,), (f"{name}_v2",))}


def fields(handle: Any, wanted: Sequence[tuple[int, int]]) -> list[float]:
    """For pairs of field and scope. A field that fails raises nothing, and would read as 0."""
    answers = call("DeviceGetFieldValues", handle, wanted)
    if failure := next((a.nvmlReturn for a in answers if a.nvmlReturn), None):
        raise Refusal(failure)
    return [float(getattr(a.value, _VALUE_TYPES[a.valueType])) for a in answers]
