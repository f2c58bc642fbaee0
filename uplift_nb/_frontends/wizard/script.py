"""What each screen says before its step runs, and how long that step may take."""

from typing import NamedTuple

from uplift_nb._frontends.wizard import guide
from uplift_nb._frontends.wizard.guide import Path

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
        "Choose a model, or a function that trains one step, and its data.",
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
        "This tries keeping more and more batches ready.",
        12,
    ),
    "parallelism": Lines(
        "Try working in parallel",
        "This prepares several examples at once, with more and more workers.",
        "That helps where a stage waits for storage, or where cores are idle.",
        13,
    ),
    "cache": Lines(
        "Try a cache",
        "A cache keeps what the pipeline has prepared, so that later epochs need not do it again.",
        "This tries one in each place, and checks that it fits and saves nothing random.",
        12,
    ),
    guide.TUNE: Lines(
        "Put it together",
        "This searches for the fastest pipeline that still gives the same examples.",
        "It times that against yours, and writes it as a change to your own code.",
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
        "This runs a few steps under TensorFlow's profiler, and adds up the time of each layer.",
        "One layer, or one loop of small operations, can take most of a step.",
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
        "This runs the step as one compiled graph, and not piece by piece from Python.",
        "Starting an operation from Python can take longer than running it.",
        15,
    ),
    "xla": Lines(
        "Try the XLA compiler",
        "This turns XLA on or off, which merges a step's operations into fewer and larger ones.",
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
        "Newer GPUs and TPUs are several times as fast that way.",
        20,
    ),
    guide.HARDWARE: Lines(
        "Is it the hardware?",
        "This looks at what the GPUs, cores and disks did during the baseline.",
        "Heat, a slow connection or another program can slow down code that is fine.",
    ),
    guide.CONFIRM: Lines(
        "Before and after",
        "This times all the fixes together against your set-up.",
        "The winner of a search is often a little lucky, so it has to win again.",
        15,
    ),
    guide.END: Lines("The verdict", "", ""),
}
_RECORDED = STEPS[guide.BASELINE]._replace(
    what="This reads the steps of the run that you have just made.", budget_s=0.0
)


def lines(path: Path, step: str, longer: float = 1.0) -> Lines:
    if step == guide.BASELINE and path.job and path.job.is_recorded:
        return _RECORDED
    stretch = min(max(path.step_s / USUAL_STEP_S, 1.0), LONGEST_STRETCH)
    return STEPS[step]._replace(budget_s=STEPS[step].budget_s * stretch * longer)
