"""Waiting for something that says why it is not so yet."""

from __future__ import annotations

import time
from collections.abc import Callable


class Failure(Exception):
    """Waiting will not help."""


class NotYet(Failure):
    """Waiting may help."""


def wait(seconds: int, probe: Callable[[], None], pause: float = 1) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return probe()
        except NotYet as reason:
            if time.monotonic() > deadline:
                raise Failure(f"after {seconds} s, {reason}") from None
        time.sleep(pause)
