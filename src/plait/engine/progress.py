"""A progress bar on stderr, drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic


@contextmanager
def progress_bar(label: str, total: int, *, shown: bool, delay: float = 0.0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount of work done. Work that ends within `delay` seconds shows no bar."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    due, done, bar = monotonic() + delay, 0, None
    with ExitStack() as stack:

        def advance(amount: int) -> None:
            nonlocal done, bar
            done += amount
            if bar is None and monotonic() >= due:
                from rich.console import Console
                from rich.progress import MofNCompleteColumn, Progress

                columns = (*Progress.get_default_columns(), MofNCompleteColumn())
                bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
                stack.enter_context(bar).add_task(label, total=total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)

        advance(0)
        yield advance
