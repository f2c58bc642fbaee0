"""Takes hooks off, or puts light ones in their place, while steps only repeat themselves.

A step leaves the processor's caches cold. `observer` then costs 5 µs before it has reported
anything, and a closure that knows its thread and its arguments half of that with its report.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

Function = Callable[..., Any]
# A method by the class that defines it, or a function by its module, and its name.
Method = tuple[Any, str]
# Gets the full hook, and gives one that reports the same of a plain step and passes the rest on.
Lighten = Callable[[Function], Function]

# After any news, a hook sees this many calls before it may rest again.
CALLS_BEFORE_REST = 16

wrappers: WeakSet[Function] = WeakSet()  # all of our full hooks


def disguise(wrapper: Any, original: Function) -> Function:
    # The mark keeps AutoGraph from rewriting the wrapper when it is called inside a tf.function.
    wrapper.autograph_artifact__ = None
    return functools.update_wrapper(wrapper, original)


class Rest:
    """Methods belong to the process, so news on any thread puts every hook back."""

    def __init__(self, is_alone: Callable[[], bool]) -> None:
        """`is_alone` says that no other thread than the caller's needs the hooks."""
        self._is_alone = is_alone
        self._calls: dict[Method, int] = {}  # by the last of the methods that rest together
        self._lifted: dict[Method, tuple[Function, Function]] = {}  # the hook, and its stand-in
        self._lock = threading.RLock()

    def ask(self, *methods: Method, lighten: Lighten | None = None) -> None:
        """Call from a hook that has learned nothing new."""
        calls = self._calls[methods[-1]] = self._calls.get(methods[-1], 0) + 1
        if calls % CALLS_BEFORE_REST or not self._is_alone():
            return
        with self._lock:
            for owner, name in methods:
                hook: Any = vars(owner).get(name)
                if hook in wrappers:  # and not another library's, around ours
                    original = hook.__wrapped__
                    stand_in = disguise(lighten(hook), original) if lighten else original
                    self._lifted[owner, name] = hook, stand_in
                    setattr(owner, name, stand_in)

    def need(self, method: Method) -> None:
        """That hook has to stay on. Others may rest, unless it was off."""
        if method in self._lifted:
            self.end()
        self._calls.pop(method, None)

    def end(self) -> None:
        if not (self._calls or self._lifted):
            return
        with self._lock:
            self._calls.clear()
            for (owner, name), (hook, stand_in) in list(self._lifted.items()):
                if vars(owner)[name] is stand_in:
                    setattr(owner, name, hook)
                self._lifted.pop((owner, name), None)
