"""What is printed: progress bars with the time left, on standard error, and plain tables."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

T = TypeVar("T")
LOG_EVERY_S = 20.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def track(items: Sequence[T], label: str, quiet: bool = False) -> Iterator[T]:
    """Yield `items` under a bar on a terminal, or with an occasional line in a log file."""
    if quiet or len(items) < 2:
        yield from items
    elif console.is_terminal:
        columns = (
            TextColumn("{task.description:<28}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        with Progress(*columns, console=console) as bar:
            task = bar.add_task(label, total=len(items))
            try:
                for item in items:
                    yield item
                    bar.advance(task)
            except GeneratorExit:  # training that stops early is finished, not stuck
                bar.update(task, completed=len(items))
                raise
    else:
        start = last = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if done == 1:  # it may have filled caches, and says little of the pace
                start = time.monotonic()
            elif (now := time.monotonic()) - last > LOG_EVERY_S:
                left = timedelta(seconds=round((now - start) * (len(items) - done) / (done - 1)))
                console.print(f"{label}: {done / len(items):.0%}, {left} left")
                last = now


def printable(text: str) -> str:
    """Users' text without the control characters that a terminal would act on."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """With its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, lines))
