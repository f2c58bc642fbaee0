"""Advice for Keras on any backend, and for the tf.data pipelines that it reads."""

from uplift_nb._core import units
from uplift_nb._core.capture import Layer
from uplift_nb._core.measurements import Run
from uplift_nb._core.observations import HotLine
from uplift_nb._core.risks import RANDOM, ask_about_workers
from uplift_nb._diagnosis.advice import tfdata
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.advice.stages import SPARE_THE_LINE, UNDER_GIL, SlowStage

# By the callback's class: the aim, and the options that reach it.
_CALLBACKS = {
    "ModelCheckpoint": ("Save less, and less often", "save_freq='epoch'", "save_weights_only=True"),
    "BackupAndRestore": ("Back up less often", "save_freq='epoch'"),
    "TensorBoard": ("Log less often", "update_freq='epoch'", "histogram_freq=0"),
    "ProgbarLogger": ("Print one line for each epoch", "verbose=2"),
}


class KerasAdvice(Advice):
    pipeline = "tf.data"
    file_cache = '`.cache("some/file")`'
    accumulation = "`gradient_accumulation_steps`"
    train_one_batch = "use `train_on_batch`"
    whole_batch = "Write it for the whole batch, as Keras's `Random...` layers are"
    closing_pause = (
        "TensorFlow closed the pipeline after an epoch. It sometimes waits there for its own "
        "autotuner."
    )

    reuse_iterator = (
        "Make the iterator once, before the loop, with `iter(...)` of the dataset's `repeat()`. "
        "Then call `next` on it in each step."
    )
    time_stages = "Turn autotuning on for one run, to get a timing for each stage."
    predict_less = (
        "`predict` builds a pipeline for every call. For a single batch, call the model's "
        "`predict_on_batch`, or else predict less often."
    )
    mixed_precision = (
        'Set this before the model is built, and give its last layer `dtype="float32"`:\n'
        '    keras.mixed_precision.set_global_policy("mixed_float16")'
    )
    full_precision = (
        "Set this before the model is built, in place of the float16 policy:\n"
        '    keras.mixed_precision.set_global_policy("float32")'
    )
    single_precision = (
        "leave out the `set_floatx` or `dtype` that asks for it. Keras converts the data by itself."
    )
    predict_together = (
        "`predict` builds a pipeline for every call. Stack the inputs and predict once, or call "
        "`predict_on_batch`."
    )
    fit_once = "Pass `epochs` to one `fit`, and move the work between the calls into a callback."
    compile_once = (
        "Call `compile` once for each model, before the loop, with `trainable` set as that model "
        "needs it. To change the learning rate, assign `model.optimizer.learning_rate`."
    )
    reuse_model = (
        "Where trials share an architecture, compile once, and for each trial restore the weights "
        "and the optimizer's variables, and assign `model.optimizer.learning_rate`. Otherwise try "
        "fewer, longer trials."
    )
    loop_remedy = "For a recurrence, `LSTM` and `GRU` have a fused kernel on a GPU."
    model_libraries = ("keras", "tf_keras")

    def fix_callback(self, run: Run, name: str) -> str | None:
        if (name := name.partition(" #")[0]) not in _CALLBACKS:
            return None
        aim, *options = _CALLBACKS[name]
        lacking = [f"`{option}`" for option in options if option not in run.options]
        return f"{aim}, with {units.listed(lacking)}." if lacking else f"{aim}, every few epochs."

    def fix_line(self, line: HotLine) -> str | None:
        if line.library in self.model_libraries and line.callee in ("predict", "evaluate"):
            return f"Give `{line.callee}` larger batches or less data, or call it less often."
        return super().fix_line(line)

    def slow_stage(self, slow: SlowStage) -> str:
        if slow.stage.kind in ("pydataset", "loader"):
            return slow.instead_of_threads or _add_workers(slow)
        if slow.stage.kind == "arrays":
            return (
                "Pass C-contiguous float32 arrays, so that Keras has less to copy for each batch."
            )
        return tfdata.fix_stage(slow)

    def validate_less(self, run: Run) -> str:
        if run.kind != "fit" or not run.validation_s:  # else the user calls `evaluate`
            return super().validate_less(run)
        return (
            "Validate less often, with a larger `validation_freq`, or on less data, or in larger "
            "batches."
        )

    def validate_once(self, run: Run, steps: int) -> str:
        if run.kind != "fit":
            return super().validate_once(run, steps)
        return f"`validation_steps` counts batches, not examples. Pass `validation_steps={steps}`."

    def validate_in_batches(self, run: Run, size: int) -> str:
        how = f" For arrays, pass `validation_batch_size={size}`."
        return super().validate_in_batches(run, size) + how * (
            run.stages[0].kind == "arrays" if run.stages else 0
        )

    def compile_validation(self, run: Run) -> str:
        if run.kind == "fit":
            return self.compile_step(run, run.step_source)
        return "Move the validation step, with its metrics, into a function under `@tf.function`."

    def prefetch(self, run: Run) -> str:
        return tfdata.add_prefetch(run)

    def longer_epochs(self, run: Run) -> str:
        if any(stage.kind == "repeat" for stage in run.stages):
            return "Make epochs longer: raise `steps_per_epoch`."
        return f"Make epochs longer: {tfdata.add_repeat(run)}, and raise `steps_per_epoch`."

    def keep_iterator(self, run: Run) -> str:
        counting = "pass `steps_per_epoch`" if run.kind == "fit" else "count the steps"
        return f"Keep one iterator for all epochs: {tfdata.add_repeat(run)}, and {counting}."

    def pad(self, run: Run) -> str:
        return tfdata.add_buckets(run) or (
            f"{super().pad(run)} In tf.data, `bucket_by_sequence_length` does that."
        )

    def larger_batches(self, run: Run, size: int) -> str:
        if run.stages and run.stages[0].kind == "arrays":
            return f"Use larger batches: pass `batch_size={size}` to `{run.kind}`."
        return super().larger_batches(run, size)

    def cheaper_calls(self, run: Run) -> str:
        if run.kind != "fit":
            return "`jit_compile=True`"
        return f"`compile(..., steps_per_execution={max(32, 4 * run.batches_per_call)})`"

    def fuse_rnn(self, layer: Layer, accelerator: str | None) -> str:
        if layer.unfused_by:
            settings = units.listed((f"`{setting}`" for setting in layer.unfused_by), 7)
            where = "" if accelerator == "GPU" else " It also needs a GPU."
            return f"cuDNN's fused kernel is ruled out by {settings}. Use the default there.{where}"
        if layer.kind not in ("LSTM", "GRU", "Bidirectional"):
            return (
                "Only the layers `LSTM` and `GRU` have a fused kernel, on a GPU. Use one of them."
            )
        if accelerator != "GPU":
            return "The fused kernel needs a GPU, and an `LSTM` or `GRU` with its default settings."
        return (
            "The fused kernel needs an `LSTM` or `GRU`, and any padding at the end of a sequence."
        )


def _add_workers(slow: SlowStage) -> str:
    stage, name, risk = slow.stage, slow.name, slow.stage.risks.threads
    processes = ", use_multiprocessing=True" if slow.mechanism in UNDER_GIL else ""
    setting = f"`workers=8{processes}`"
    if slow.is_inline:
        return SPARE_THE_LINE
    if stage.kind == "loader" and slow.run.kind == "loop":  # only `fit` starts a loader's workers
        return (
            f"{name} makes one batch at a time. If its batches do not depend on each other, load "
            "them by index in a tf.data `map` of a `tf.numpy_function`, with `num_parallel_calls`. "
            "If they do, read ahead with `tf.data.Dataset.from_generator` and `.prefetch(2)`."
        )
    if stage.kind == "loader":
        return (
            f"{name} makes one batch at a time. Turn it into a `keras.utils.PyDataset` whose "
            f"batches do not depend on each other, with {setting}, or into a tf.data pipeline."
        )
    if stage.parallel and slow.at_epoch_starts:
        threads = ", or use threads, which start sooner" if stage.in_processes else ""
        return (
            f"The workers of {name} start anew for each epoch, with nothing loaded ahead. Make "
            f"epochs longer, with several passes over the data in each{threads}."
        )
    if not stage.source.file and stage.written_at.file and stage.label.endswith("Iterator"):
        return (
            "`ImageDataGenerator` changes one picture at a time, in Python. Load them with "
            "tf.data, and `map` layers such as `RandomRotation` over whole batches."
        )
    if stage.parallel:
        more = f"give {name} more workers than its {stage.parallelism:.0f}"
        gil = "" if stage.in_processes else ", and processes if `__getitem__` computes in Python"
        fix = f"{more}{gil}."
    elif stage.fit_starts_workers:
        fix = f"load several batches of {name} at once: pass {setting} to `fit`."
    else:
        fix = f"load several batches at once: set {setting} on your {name} object."
    if risk is None:
        return fix[0].upper() + fix[1:]
    if risk.kind == RANDOM:
        fix += " Processes repeat each other's numbers, unless each batch seeds its own generator."
    return f"{ask_about_workers(stage.label, risk)} Then {fix}"
