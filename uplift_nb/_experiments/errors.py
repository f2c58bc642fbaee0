"""Words for an error that the user's code raised during an experiment."""

import re

from uplift_nb._core.errors import UpliftError


def describe_error(error: BaseException) -> str:
    """The telling line of an error, which in a framework's may come after pages of stack."""
    name, message = type(error).__name__, str(error)
    if "Original Traceback" in message:  # it was raised in a loader's worker, and ends that one
        message = re.split(rf"\n[\w.]*{name}: ", message)[-1].strip()
    if isinstance(error, UpliftError):
        return message
    if isinstance(error, MemoryError) or name == "ResourceExhaustedError":
        return f"it ran out of memory ({name})."
    lines = re.sub(r"\x1b\[\d+m|\{\{[^}]*\}\}|\[_Xla[^\]]*\]", "", message).splitlines()
    lines = [line.strip() for line in lines if not line.startswith(("  File", "\t", "      "))]
    noise = ("Graph execution", "Detected at", "in user code", "File ", "Exception enc", "<stack")
    telling = next((line for line in lines if line and not line.startswith(noise)), "")
    telling = re.sub(rf"^{name}: ", "", telling.replace("`", "'"))
    return f"{name}: {telling[:300].rstrip('.')}."


def training_failed(error: Exception) -> UpliftError:
    if isinstance(error, UpliftError):
        return UpliftError(str(error))
    return UpliftError(
        f"The model does not train on this dataset as it stands: {describe_error(error)} "
        "Pass a batched dataset whose elements are what the model, or `step(batch)`, takes."
    )
