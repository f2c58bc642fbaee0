"""Which cards CUDA shows this process, in CUDA's order, which need not be NVML's."""

import functools
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._samplers.card import Missing, visible
from uplift_nb._samplers.nvml import call, processes_on

# Starting CUDA would fix its settings and break `fork`, so another process is asked.
_ASK_CUDA = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    assert not cuda.cuDeviceGetUuid(found, device)
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""
ASK_TIMEOUT_S = 20


class Slot(NamedTuple):
    """A card, or one MIG instance of it."""

    index: int  # type: ignore[assignment]
    uuid: str
    model: str
    card: Any
    instance: Any = None


def slots(unavailable: Reasons) -> list[Slot]:
    found = []
    for index in range(call("DeviceGetCount")):
        try:
            card = call("DeviceGetHandleByIndex", index)
        except Missing as missing:
            unavailable[f"gpu:{index}"] = missing.reason
            continue
        found.append(Slot(index, _text("UUID", card), _text("Name", card), card))
    if not found:
        return []
    # CUDA puts the fastest first, and equal cards in the order of the bus, as NVML does.
    if len({s.model for s in found}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        order = _cuda_order()
        found.sort(key=lambda slot: order.index(slot.uuid) if slot.uuid in order else len(order))
        if not order:
            text = "CUDA did not say how it numbers these unlike cards"
            unavailable["gpu order"] = Reason(text, "gpu-order-unknown")

    def find(entry: str) -> list[Slot]:
        if not entry.startswith("MIG-"):
            return [slot for slot in found if entry[:4] == "GPU-" and slot.uuid.startswith(entry)]
        return [i for s in found for i in _instances(s) if _is_named(i, s.uuid, entry)]

    chosen = visible("CUDA_VISIBLE_DEVICES", found, find)
    if len(chosen) < len(found):
        # CUDA reads the variable once. If it has changed since, our memory is on other cards.
        held = {slot.index: _held_bytes(slot) for slot in found}
        if max(held.values()) > 2 * max(held[slot.index] for slot in chosen):
            chosen = [slot for slot in found if held[slot.index]]
    # Of a card that is split, a process gets the first instance.
    return [slot if slot.instance else next(iter(_instances(slot)), slot) for slot in chosen]


def _held_bytes(slot: Slot) -> int:
    with suppress(Missing):
        return processes_on(slot.card).get(os.getpid()) or 0
    return 0


def _text(what: str, handle: Any) -> str:
    with suppress(Missing):
        return str(call(f"DeviceGet{what}", handle))
    return ""


def _instances(slot: Slot) -> list[Slot]:
    found = []
    with suppress(Missing):
        is_split = call("DeviceGetMigMode", slot.card)[0]
        for number in range(call("DeviceGetMaxMigDeviceCount", slot.card) if is_split else 0):
            with suppress(Missing):
                instance = call("DeviceGetMigDeviceHandleByIndex", slot.card, number)
                uuid, model = _text("UUID", instance), _text("Name", instance)
                found.append(slot._replace(uuid=uuid, model=model, instance=instance))
    return found


def _is_named(slot: Slot, card_uuid: str, entry: str) -> bool:
    """Drivers before 470 name an instance by its card and two numbers."""
    with suppress(Missing):
        if "/" in entry:
            numbers = [call(f"DeviceGet{k}InstanceId", slot.instance) for k in ("Gpu", "Compute")]
            return entry == "MIG-{}/{}/{}".format(card_uuid, *numbers)
    return slot.uuid.startswith(entry)


@functools.cache
def _cuda_order() -> list[str]:
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    with suppress(OSError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
        answer = subprocess.run(
            command, env=environment, capture_output=True, timeout=ASK_TIMEOUT_S, check=True
        )
        return answer.stdout.decode().split()
    return []
