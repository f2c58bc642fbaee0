"""The user's data, opened for an experiment, and the batches of one arm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uplift_nb._experiments.arms import Budget

WARM = (
    "This data may have been read before. Its files then come from memory, so slow storage can "
    "look faster than it is."
)
UNSEEN = "Each measurement read data that had not been read before, so storage was timed as it is."


@dataclass(frozen=True)
class Batches:
    make: Callable[[], Any]  # gives the data for one pass, in a form that the trainer takes
    examples: float  # in a batch
    whole: bool = False  # a pass has to be timed from its beginning to its end
    burst: int = 1  # so many workers give their batches at about the same time
    epoch: float | None = None  # if starting a pass has a cost: the batches that it is paid for
    ending_s: float = 0.0  # that ending a pass takes, which one that is cut short does not show
    used: Callable[[int], None] = lambda batches: None
    inspect: Callable[[Any], None] | None = None  # is shown the iterator before it is closed


class FirstBatches(NamedTuple):
    sizes: Sequence[int]
    mean_bytes: float
    repeated: Callable[[], Batches]  # from memory, for ever


class Data(ABC):
    first: FirstBatches
    length: int | None  # batches in a pass
    batch_size: int | None = None  # only if `resized` can change it
    times_whole_epochs = False  # some turns then include the start of an epoch

    @abstractmethod
    def batches(self) -> Batches:
        """As the data stands."""

    @abstractmethod
    def lengthened(self, fewest_batches: int) -> Batches:
        """Repeated until one pass has this many."""

    def resized(self, batch_size: int) -> Batches:
        raise NotImplementedError

    def find_length(self, budget: Budget) -> int | None:
        """Data that does not tell it may be read through."""
        return self.length

    def for_recording(self) -> Batches:
        """With no stage added that a recording would show as the user's."""
        return self.batches()

    def iterate(self, made: Iterable[Any]) -> Iterable[Any]:
        """The batches in what `Batches.make` gave, as a step would get them."""
        return made

    def notes(self) -> list[str]:
        """What the reader should know about how it was read."""
        return []
