"""Advice for PyTorch and its DataLoader, in a plain loop or under a trainer."""

from typing import ClassVar

from uplift_nb._core import units
from uplift_nb._core.hardware import Placement
from uplift_nb._core.measurements import Compile, Run, Stage
from uplift_nb._core.observations import HotLine
from uplift_nb._core.risks import NOT_JUDGED, RANDOM
from uplift_nb._diagnosis.advice.keras import KerasAdvice
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.advice.stages import SPARE_THE_LINE, SlowStage

# Reads that wait take no core, so this many may overlap on any machine.
USUAL_WORKERS = 4

_TRAINER_PARTS = {
    "ModelCheckpoint": "Save less often: raise `every_n_train_steps`, or leave it out to save "
    "once an epoch.",
    "TQDMProgressBar": "Draw the bar less often: pass `TQDMProgressBar(refresh_rate=50)` among "
    "the callbacks.",
    "RichProgressBar": "Draw the bar less often: pass `RichProgressBar(refresh_rate=50)` among "
    "the callbacks.",
    "Trainer._save_checkpoint": "Save less often: raise `save_steps`, or set "
    '`save_strategy="epoch"` in `TrainingArguments`.',
    "Trainer.log": "Log less often: raise `logging_steps` in `TrainingArguments`, or "
    "`log_every_n_steps` in Lightning's `Trainer`.",
}
# For the user's own hooks of a Lightning module, whatever its class.
_LIGHTNING_HOOKS = {
    **dict.fromkeys(
        ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
        "Move what it does on the CPU into the dataset or `collate_fn`, where workers can run it "
        "beside the step.",
    ),
    "train_dataloader": "Load what does not change once, in `setup`, or raise "
    "`reload_dataloaders_every_n_epochs`.",
}
_TAKE_BATCHES = (
    "It takes the rows one by one, and stacks them again. This takes the same batches, each "
    "in one go:\n"
    "    loader = DataLoader(loader.dataset, batch_size=None, sampler=loader.batch_sampler)"
)
_LESS_WORK = {
    "collate": "Tokenize or convert each example once, before training, and let `collate_fn` only "
    "pad and stack.",
    "transform": "Apply what is not random once, before training, and run the rest on whole "
    "batches on the GPU.",
}


class TorchAdvice(Advice):
    sparse_update = (
        "Make it with `sparse=True`, and give its weight to `torch.optim.SparseAdam` or to plain "
        "`SGD`. In place of an optimizer with momentum or decay, that changes what is learnt."
    )
    pipeline = "the DataLoader"
    native_ops = "PyTorch's ops"
    hiding_setting = "`CUDA_VISIBLE_DEVICES`"
    reuse_iterator = (
        "Each step starts the DataLoader again, as `next(iter(loader))` does. Write `for batch in "
        "loader`, or call `iter(loader)` once, before the loop."
    )
    mixed_precision = (
        "Run the forward pass and the loss in mixed precision. On a GPU that has no bfloat16, use "
        "float16 with `torch.amp.GradScaler`:\n"
        '    with torch.autocast("cuda", dtype=torch.bfloat16):'
    )
    full_precision = (
        "Train in float32 on this machine: pass `enabled=torch.cuda.is_available()` to "
        "`torch.autocast`, and leave out `.half()`."
    )
    single_precision = (
        "convert the data with `.float()`, and leave out the model's `.double()` or "
        "`torch.set_default_dtype`."
    )
    defragment = (
        "Pad batches to a few fixed shapes. Or restart the kernel, and set this before `torch` is "
        'imported:\n    import os\n    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = '
        '"expandable_segments:True"'
    )
    keep_numbers = "Keep `loss.item()` or `tensor.detach().cpu()` instead."
    copy_less = (
        "Pass `pin_memory=True` to the DataLoader, and copy with `.to(device, non_blocking=True)`. "
        "Keep pictures as uint8 until they are on the GPU."
    )
    look_inside = "`torch.profiler.profile()` shows the time by op."
    packages: ClassVar = {
        "nvidia": "--force-reinstall torch --index-url https://download.pytorch.org/whl/cu128",
        "tpu": '"torch_xla[tpu]"',
    }
    peer_errors = ("DistBackendError", "DistNetworkError", "DistStoreError")

    def slow_stage(self, slow: SlowStage) -> str:
        stage = slow.stage
        if slow.is_inline:
            return SPARE_THE_LINE
        if not stage.arguments and str(stage.source.name).endswith(".__getitem__"):
            return f"Have {slow.name} run in a DataLoader's workers: `num_workers={USUAL_WORKERS}`."
        if not stage.arguments:  # it is no part of a DataLoader
            return (
                f"Move the work of {slow.name} into a `torch.utils.data.Dataset`, and read that "
                f"through a DataLoader with `num_workers={USUAL_WORKERS}`. If it needs the latest "
                "weights, as an agent does, run several environments side by side instead."
            )
        if stage.kind == "sampler":
            return "A sampler runs in the training process, so workers will not help. " + (
                "Work out the whole epoch's order at once, with tensor ops, and yield from that."
                if stage.source.file
                else "This one goes through all the examples for each epoch, so make epochs longer."
            )
        if any(each.source.name == "TensorDataset" for each in slow.run.stages) and (
            stage.source.name in ("TensorDataset", "default_collate") and not stage.parallel
        ):
            return _TAKE_BATCHES
        less = _LESS_WORK.get(stage.kind, "") if slow.mechanism == "cpu" else ""
        less = "" if "default_collate" in str(stage.source.function) else less
        if slow.instead_of_threads:
            return less or slow.instead_of_threads
        if stage.parallel and slow.at_epoch_starts:
            if "persistent_workers=True" in stage.arguments:
                return self.longer_epochs(slow.run)
            return (
                f"The wait is for each epoch's first batches. {self.keep_workers(stage)} Longer "
                "epochs help too."
            )
        return f"{_add_workers(slow)} {less}".strip()

    def keep_workers(self, stage: Stage) -> str:
        passing = _pass(stage, "persistent_workers=True")
        risk = stage.risks.prefetch or stage.risks.threads
        if risk and risk.kind != RANDOM and risk != NOT_JUDGED:
            return (
                f"Workers that persist keep their own copy of the dataset, and {risk.reason}. If "
                f"that copy may stay from one epoch to the next, {passing}."
            )
        return (
            f"Keep the workers: {passing}. They then do not see changes that you make to the "
            "dataset between epochs."
        )

    def pass_batches(self, stage: Stage, *, is_quicker_here: bool) -> str:
        if is_quicker_here:
            return f"Loading takes less time than that: {_pass(stage, 'num_workers=0')}."
        return super().pass_batches(stage, is_quicker_here=False)

    def fix_callback(self, run: Run, name: str) -> str | None:
        return _TRAINER_PARTS.get(name) or _LIGHTNING_HOOKS.get(name.rpartition(".")[2])

    def fix_line(self, line: HotLine) -> str | None:
        if line.library == "torch" and line.callee == "empty_cache":
            return "Take it out of the loop. It frees no tensor, and each step allocates again."
        return super().fix_line(line)

    def validate_in_batches(self, run: Run, size: int) -> str:
        if not any(stage.arguments for stage in run.stages):  # it has no DataLoader
            return super().validate_in_batches(run, size)
        return (
            f"Give the validation DataLoader `batch_size={size}`. That does not change what is "
            "learnt."
        )

    def compile_validation(self, run: Run) -> str:
        return ""

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        name = f"`{event.argument}`" if event.argument else "what changes from step to step"
        if event.cause == "shape":
            return (
                "Let one version serve every shape: pass `dynamic=True` to `torch.compile`.\n"
                + self.pad(run)
            )
        if event.cause == "recreated":
            return f"Make {name} once, before the loop, and reuse it."
        return (
            f"Each new Python value is compiled in. Pass {name} as a tensor, or use it outside "
            "the compiled function. `TORCH_LOGS=recompiles` prints every guard that fails."
        )

    def larger_batches(self, run: Run, size: int) -> str:
        if run.stages and run.stages[0].arguments:
            return f"Use larger batches: {_pass(run.stages[0], f'batch_size={size}')}."
        return super().larger_batches(run, size)

    def cheaper_calls(self, run: Run) -> str:
        return '`torch.compile(model, mode="reduce-overhead")`'

    def use_all_accelerators(self, kind: str) -> str:
        return (
            "Wrap the model in `DistributedDataParallel`, give the DataLoader a "
            "`DistributedSampler`, and start the script with `torchrun --nproc-per-node gpu`."
        )

    def explain_cpu(self, placement: Placement, maker: str) -> tuple[str, str]:
        if placement.obstacle == "scope":
            return "PyTorch sees it, but the model was never moved there", (
                'Call `model.to("cuda")` before you make the optimizer, and move each batch with '
                '`.to("cuda")`.'
            )
        return super().explain_cpu(placement, maker)


class KerasOnTorchAdvice(KerasAdvice):
    native_ops = "`keras.ops`"
    hiding_setting = TorchAdvice.hiding_setting
    cpu_scope = '`keras.device("cpu")`'
    defragment = TorchAdvice.defragment
    look_inside = TorchAdvice.look_inside
    packages: ClassVar = TorchAdvice.packages

    def cheaper_calls(self, run: Run) -> str:
        return "`compile(..., jit_compile=True)`"

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        return f"Turn `torch.compile` off with `jit_compile=False`, or pad.\n{self.pad(run)}"


def _pass(stage: Stage, setting: str) -> str:
    if stage.written_at.function == "Trainer":
        prefix = "per_device_train" if setting.startswith("batch_size") else "dataloader"
        return f"pass `{prefix}_{setting}` to `TrainingArguments`"
    place = stage.written_at.place
    return f"pass `{setting}` to the DataLoader" + f" at {place}" * bool(place)


def _add_workers(slow: SlowStage) -> str:
    stage = slow.stage
    now = int(stage.parallelism) if stage.parallel else 0
    wanted = max(2 * now, USUAL_WORKERS)
    if slow.mechanism == "cpu" and slow.run.cores > now:
        wanted = min(wanted, int(slow.run.cores))
    fix = f"Load several batches at once: {_pass(stage, f'num_workers={wanted}')}."
    fix += f" It has {units.count(now, 'worker')} now." * bool(now)
    if any(each.kind == "stream" for each in slow.run.stages):
        return (
            f"{fix} Each worker reads all of an `IterableDataset`, so first make sure that it "
            "splits its data by `torch.utils.data.get_worker_info()`."
        )
    if (risk := stage.risks.threads) and risk.kind == RANDOM:
        return (
            f"{fix} Each worker draws other random numbers than now. If your code keeps a random "
            "generator of its own, seed it in `worker_init_fn`, or all workers draw the same."
        )
    if risk and risk != NOT_JUDGED:
        return f"{fix} First check that each may have its own copy of the dataset: {risk.reason}."
    if stage.written_at.function == "Trainer":
        return fix
    return f"{fix} `uplift_nb.tune()` finds the best number."
