"""Bounds on the work of rules, which keep a large evaluation off the event loop.

One unit of work is roughly what it costs to read one character. Work is counted and not timed, so
a verdict does not depend on the machine's load.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

MAX_WORK = 2**28
"""The limit of one evaluation of one rule."""
MAX_INLINE_WORK = 2**20
"""The limit of all the evaluations that one judge runs on the event loop at a time."""
VALUE_WORK = 1000
"""The cost of one value that Python code visits."""

# Not the default executor, where large evaluations would delay tokenization.
_EXECUTOR = ThreadPoolExecutor(max_workers=4, thread_name_prefix="rules")


class InputTooLargeError(Exception):
    """A rule's input, or the work that it needs, exceeds a limit."""


class WorkBudget:
    """The work that rule evaluation may still do."""

    def __init__(self, inline: bool = False) -> None:
        self._inline = inline
        self._remaining = MAX_INLINE_WORK if inline else MAX_WORK

    @property
    def exhausted(self) -> bool:
        return self._remaining < 0

    def charge_work(self, work: int) -> None:
        self._remaining -= work
        if self.exhausted:
            raise InputTooLargeError("the rule needs more work on this input than is allowed")

    def require_thread(self) -> None:
        """Exhaust an inline budget, before a step whose worst case is slow."""
        if self._inline:
            self.charge_work(MAX_INLINE_WORK + 1)


async def offload_if_expensive[T](evaluate: Callable[[WorkBudget | None], T]) -> T:
    """Run `evaluate` with an inline budget, and again in a thread if that is exhausted.

    In the thread it gets None, which gives each rule a full budget. CEL and RE2 release the GIL.
    """
    budget = WorkBudget(inline=True)
    with suppress(InputTooLargeError):
        result = evaluate(budget)
        if not budget.exhausted:
            return result
    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, evaluate, None)
