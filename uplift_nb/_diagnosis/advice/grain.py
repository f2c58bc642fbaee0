"""Advice for input from Grain, whichever framework trains on it."""

from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.advice.stages import UNDER_GIL, SlowStage


class GrainAdvice(Advice):
    def slow_stage(self, slow: SlowStage) -> str:
        if slow.instead_of_threads:
            return slow.instead_of_threads
        if slow.is_inline or not slow.stage.source.file:
            return (
                "None of your functions was seen at work in this process. If Grain has worker "
                "processes, give it more; run once without them to see which function is slow."
            )
        setting = (
            "processes: `.mp_prefetch(grain.MultiprocessingOptions(num_workers=4))`, or a "
            "`DataLoader`'s `worker_count`"
            if slow.mechanism in UNDER_GIL
            else "more threads: `grain.ReadOptions(num_threads=32)`, in `to_iter_dataset` or "
            "as a `DataLoader`'s `read_options`"
        )
        return f"Give {slow.name} less to do, or have Grain run it in {setting}."
