"""Why a change to a pipeline might alter its data. These answers are saved with a run."""

from dataclasses import dataclass

# The kinds of risk. The user can rule the first three out, with `pure=`.
STATE, CHANGING, UNKNOWN = "state", "changing", "unknown"
RANDOM, ORDER, MIXING, OVERWRITING = "random", "order", "mixing", "overwriting"


@dataclass(frozen=True)
class Risk:
    kind: str
    reason: str  # a clause, such as "`get` stores into `shard`"
    function: str = ""  # the one that the user would have to vouch for

    @property
    def is_a_question(self) -> bool:
        return bool(self.function) and self.kind in (STATE, CHANGING, UNKNOWN)


NOT_JUDGED = Risk(UNKNOWN, "the pipeline was not analysed")


@dataclass(frozen=True)
class StageRisks:
    """For each change to one stage: its risk, or None if the change is shown to keep the data."""

    threads: Risk | None = NOT_JUDGED  # running it in parallel
    prefetch: Risk | None = NOT_JUDGED  # a prefetch after it; in a DataLoader, persistent workers
    batch_first: Risk | None = NOT_JUDGED  # of a map: moving it behind the next batch
    shuffle_first: Risk | None = NOT_JUDGED  # of a map: moving it behind the next shuffle
    cache: Risk | None = NOT_JUDGED  # a cache after it
    behind_cache: tuple[str, ...] = ()  # the methods that have to move behind that cache
    assumes: str = ""  # what that cache takes for granted


@dataclass(frozen=True)
class Question:
    """A measured gain that rests on what only the user knows."""

    text: str
    how: str  # to say yes, where there is no button for it
    functions: tuple[str, ...] = ()  # those that a yes vouches for


def ask_if_pure(functions: list[str], *, reads_files: bool = False) -> str:
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(functions))
    verb = "Do" if " and " in names else "Does"
    given = "file" if reads_files else "input"
    return (
        f"{verb} {names} always give the same result for the same {given}, and keep nothing "
        "between calls?"
    )


def ask_about_workers(loader: str, risk: Risk) -> str:
    if risk.kind == RANDOM:
        return f"May the random numbers of `{loader}` go to other batches in each run?"
    return ask_if_pure([f"{loader}.__getitem__"])
