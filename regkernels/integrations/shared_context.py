"""Reference counting for process-wide patches."""

import contextlib
import threading
from collections.abc import Callable


class SharedContext:
    """Keeps one context active while any thread is inside at least one `with` block on this object.

    The blocks may exit in any order.
    """

    def __init__(self, make_context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._make_context = make_context
        self._stack = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._reference_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._stack.enter_context(self._make_context())
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._stack.close()
