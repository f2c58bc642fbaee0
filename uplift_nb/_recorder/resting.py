"""Takes hooks off while steps only repeat themselves.

A step leaves the processor's caches cold, and even a wrapper that does nothing then costs two
microseconds. So the way to make steady steps cheap is to pass fewer wrappers.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

# A method, by the class that defines it and its name.
Method = tuple[type, str]

# After any news, a hook sees this many calls before it may rest again.
CALLS_BEFORE_REST = 16

wrappers: WeakSet[Callable[..., Any]] = WeakSet()  # all of ours


class Rest:
    """Methods belong to the process, so news on any thread puts every hook back."""

    def __init__(self, is_alone: Callable[[], bool]) -> None:
        """`is_alone` says that no other thread than the caller's needs the hooks."""
        self._is_alone = is_alone
        self._calls: dict[tuple[Method, ...], int] = {}
        self._lifted: list[tuple[type, str, Any]] = []
        self._lock = threading.RLock()

    def ask(self, *methods: Method) -> None:
        """Call from a hook that has learned nothing new."""
        calls = self._calls[methods] = self._calls.get(methods, 0) + 1
        if calls % CALLS_BEFORE_REST or not self._is_alone():
            return
        with self._lock:
            for owner, name in methods:
                wrapper: Any = vars(owner).get(name)
                if wrapper in wrappers:  # and not another library's, around ours
                    self._lifted.append((owner, name, wrapper))
                    setattr(owner, name, wrapper.__wrapped__)

    def end(self) -> None:
        if not (self._calls or self._lifted):
            return
        with self._lock:
            self._calls.clear()
            while self._lifted:
                owner, name, wrapper = self._lifted[-1]
                if vars(owner)[name] is wrapper.__wrapped__:
                    setattr(owner, name, wrapper)
                self._lifted.pop()
