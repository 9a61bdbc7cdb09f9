"""The errors that users meet, and help for wording them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause; the command prints it and exits with status 2."""


class RunError(RuntimeError):
    """The input was good, but the work failed. The command prints it and exits with status 1."""


class SamplingError(RunError):
    """A sampler failed, and so gives no samples."""


class WorkerError(RunError):
    """The workers could not finish a pass. A rerun resumes it."""


class UntrustedScaleWarning(UserWarning):
    """A posterior is not to be trusted: its scale fails the verdict, or the run fails a check."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` words, or else lists them."""
    by_case = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), by_case, n=1)
    if close:
        return f"Did you mean {by_case[close[0]]!r}?"
    names = [repr(name) for name in by_case.values()]
    return f"Known: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
