"""What each screen says before its step runs, and how long that step may take."""

from typing import NamedTuple

from uplift_nb._frontends.wizard import guide
from uplift_nb._frontends.wizard.guide import FasterSetting, Job, Path

# Budgets suit steps up to this long. Slower ones get more time, up to this many times as much.
USUAL_STEP_S, LONGEST_STRETCH = 0.1, 8.0


class Lines(NamedTuple):
    title: str
    what: str
    why: str
    budget_s: float = 0.0


STEPS = {
    guide.PICK: Lines(
        "Which training is slow?",
        "Choose a model and its data.",
        "The wizard borrows the model for short tests, and gives it back exactly as it was.",
    ),
    guide.TARGETS: Lines(
        "How fast should it be?",
        "Set any of these, or leave them empty.",
        "The last screen then says whether you got there.",
    ),
    guide.BASELINE: Lines(
        "Measure a baseline",
        "This trains for a few seconds, and times the parts of each step.",
        "That shows whether the time goes to the model or to waiting for data.",
        8,
    ),
    guide.SYNTHETIC: Lines(
        "Is it the data?",
        "This trains on batches that are already in memory, in turns with your real input.",
        "If that is faster, loading the data holds the model back.",
        12,
    ),
    "read-vs-decode": Lines(
        "Reading, or preparing?",
        "This runs your pipeline without the model, and adds its stages one at a time.",
        "The stage at which the speed drops is the one to work on.",
        11,
    ),
    "prefetch": Lines(
        "Try prefetching",
        "Prefetching prepares the next batch while the model trains on this one.",
        "This tries it off and at several depths, since it hides loading that is no longer than a "
        "step.",
        12,
    ),
    "parallelism": Lines(
        "Try working in parallel",
        "This prepares several examples at once, on more and more threads.",
        "That helps where a stage waits for storage, or where cores are idle.",
        13,
    ),
    "cache": Lines(
        "Try a cache",
        "A cache keeps what the pipeline has prepared, so that later epochs need not do it again.",
        "This tries one in each place, and checks that it fits and freezes nothing random.",
        12,
    ),
    guide.TUNE: Lines(
        "Put it together",
        "This searches for the fastest pipeline that still gives the same examples.",
        "It ends by timing that against yours, and writes it out as code.",
        35,
    ),
    guide.RECOMPILES: Lines(
        "Does it compile again and again?",
        "This looks through the baseline for steps that had to be compiled anew.",
        "Compiling once is normal, but every new input shape can cost seconds.",
    ),
    "callbacks": Lines(
        "Try without each callback",
        "This replays what each callback cost, and leaves them out one at a time.",
        "The model stands still while a callback runs.",
        12,
    ),
    guide.PROFILE: Lines(
        "Which layer is slow?",
        "This runs a few steps under TensorFlow's profiler, and adds their ops up by layer.",
        "One layer, or one loop of small ops, can take most of a step.",
        20,
    ),
    "batch-size": Lines(
        "Try other batch sizes",
        "This trains with larger and larger batches, and stops before memory runs out.",
        "Every step has a fixed cost, which small batches pay more often.",
        22,
    ),
    "graph": Lines(
        "Try compiling the step",
        "This runs the step as one compiled graph, and not op by op from Python.",
        "Starting each op from Python can take longer than the op itself.",
        15,
    ),
    "xla": Lines(
        "Try the XLA compiler",
        "This switches XLA, which merges a step's ops into fewer and larger ones.",
        "It speeds some models up and slows others down, so it has to be tried.",
        15,
    ),
    "steps-per-execution": Lines(
        "Try several steps for each call",
        "This runs several steps each time that Python calls the model.",
        "Short steps then spend less time in Python, and learn just the same.",
        18,
    ),
    "mixed-precision": Lines(
        "Try 16-bit arithmetic",
        "This computes in 16 bits, and keeps the weights in 32.",
        "Newer accelerators are several times as fast that way.",
        20,
    ),
    guide.HARDWARE: Lines(
        "Is it the hardware?",
        "This looks at what the accelerators, cores and disks did during the baseline.",
        "Heat, a full link or another program can slow down code that is fine.",
    ),
    guide.CONFIRM: Lines(
        "Before and after",
        "This times the best change against your set-up once more.",
        "The winner of a search is often a little lucky, so it has to win again.",
        12,
    ),
    guide.END: Lines("The verdict", "", ""),
}
_RECORDED = STEPS[guide.BASELINE]._replace(
    what="This reads the steps of the run that you have just made.", budget_s=0.0
)


def lines(path: Path, step: str) -> Lines:
    if step == guide.BASELINE and path.job and path.job.is_recorded:
        return _RECORDED
    stretch = min(max(path.step_s / USUAL_STEP_S, 1.0), LONGEST_STRETCH)
    return STEPS[step]._replace(budget_s=STEPS[step].budget_s * stretch)


def code_for(
    setting: FasterSetting, job: Job, model: str | None = None, data: str | None = None
) -> str:
    """It sets one thing on the user's objects, by their names, and so keeps all other arguments.

    Where there is no such name, or nothing to set, a comment says what to pass.
    """
    experiment, value = setting.experiment, setting.value
    if experiment == "mixed-precision":
        policy = f'keras.mixed_precision.set_global_policy("{value}")'
        return f"# Before the model is built:\nimport keras\n{policy}\n"
    if experiment == "callbacks":
        return f"# Leave {value} out of the callbacks of fit.\n"
    if experiment == "batch-size":
        return f"# Pass batch_size={value} to fit.\n"
    if experiment == "parallelism":
        if job.is_legacy:
            return f"# Pass workers={value} to fit.\n"
        return f"{data}.workers = {value}\n" if data else f"# Pass workers={value} to the loader.\n"
    if not job.is_keras:
        options = f"(jit_compile={value})" if experiment == "xla" else ""
        return f"# Put @tf.function{options} above the definition of your step.\n"
    settings = {
        "steps-per-execution": {"steps_per_execution": value},
        "xla": {"jit_compile": value},
        "graph": {"run_eagerly": False, **({"jit_compile": True} if job.on_jax else {})},
    }[experiment]
    lines = [f"# Pass {', '.join(f'{k}={v}' for k, v in settings.items())} to compile."]
    if model:
        lines[0] += " Or, for the model as it stands:"
        lines += [f"{model}.{k} = {v}" for k, v in {**settings, "train_function": None}.items()]
    return "\n".join([*lines, ""])
