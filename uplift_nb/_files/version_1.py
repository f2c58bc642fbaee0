"""Reads a run of format 1, and derives what format 2 added. No figure changes.

Format 1 kept some facts only in the wording of messages, so this module alone reads wording. Its
input waits have the handover taken out already. They come with no `fetch_times`, so the rules do
not take it out again.
"""

from dataclasses import replace
from typing import Any

from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._core.reasons import ReasonCode
from uplift_nb._files.codec import decode

# The codes that rules read, by a part of the reason that there is no GPU.
_GPU_CODES: dict[str, ReasonCode] = {
    "hides every GPU": "gpu-hidden",
    "version mismatch": "driver-mismatch",
}
_REFERENCE_ARMS = ("pipeline", "prefetch off", "eager", "without any")


def decode_run(value: dict[str, Any]) -> Run:
    if value.get("past"):
        # Only the handover's estimate needs this column, and none is made for these runs.
        stretches = value["past"]["stretches"]
        stretches["waiting_count"] = stretches["count"]
    run = decode(Run, value)
    compiles = tuple(
        replace(event, framework="JAX" if saved.get("by_jax") else "TensorFlow")
        for event, saved in zip(run.compiles, value.get("compiles", ()), strict=True)
    )
    run = replace(run, compiles=compiles, stages=tuple(map(_migrate_stage, run.stages)))
    codes = [code for words, code in _GPU_CODES.items() if words in run.unavailable.get("gpu", "")]
    return replace(
        run,
        framework=_derive_framework(run),
        is_distributed="tf.distribute" in run.unavailable.get("stages", ""),
        reason_codes={"gpu": codes[0]} if codes else {},
        trials=tuple(map(_migrate_trial, run.trials)),
    )


def _derive_framework(run: Run) -> str:
    if run.placement:
        return run.placement.framework
    if "not split on Keras's" in run.unavailable.get("input_wait", ""):
        return "Keras"
    if run.compiles:
        return run.compiles[0].framework
    return "TensorFlow" if run.kind == "fit" or run.eager or run.work else ""


def _migrate_stage(stage: Stage) -> Stage:
    if stage.kind in ("arrays", "pydataset", "loader"):
        return replace(stage, fit_starts_workers=bool(stage.written_at.file))
    return replace(stage, framework="TensorFlow")


def _migrate_trial(trial: Trial) -> Trial:
    def migrate(arm: Outcome) -> Outcome:
        if arm.name in _REFERENCE_ARMS:
            return replace(arm, is_reference=True)
        if trial.experiment == "callbacks":
            return replace(arm, without_callback=arm.name.removeprefix("without "))
        return arm

    return replace(trial, arms=tuple(map(migrate, trial.arms)))
