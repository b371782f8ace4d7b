"""A progress bar that starts no thread and changes no process-wide state."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

_DELAY_SECONDS = 2.0
_NOTEBOOK_PACKAGES = ("ipykernel", "marimo", "pyodide_kernel")


class _NullLock(contextlib.nullcontext[None]):
    """A lock with tqdm's interface that never blocks."""

    def acquire(self, *_: object) -> bool:
        """Succeed immediately."""
        return True

    def release(self) -> None:
        """Do nothing, since no lock is held."""


class _ProgressBar(tqdm):  # type: ignore[misc]
    """A tqdm bar without the monitor thread or the global lock."""

    monitor_interval = 0  # By default tqdm starts a thread that outlives the bar.


# tqdm's default lock comes from multiprocessing, which fixes the start method. Any real lock could
# also stay acquired after an interrupt.
_ProgressBar.set_lock(_NullLock())


def _is_stderr_interactive() -> bool:
    """Whether `sys.stderr` is a terminal or the output stream of a notebook kernel."""
    if type(sys.stderr).__module__.partition(".")[0] in _NOTEBOOK_PACKAGES:
        return True
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:  # A logger's adapter with only `write`, or a closed file.
        return False


@contextlib.contextmanager
def show_progress(title: str, enabled: bool, forced: bool) -> Iterator[Callable[[float], None]]:
    """Yield a callback that reports each iteration's objective to a bar labeled `title`.

    If `enabled`, the bar appears after a delay, and only on an interactive stderr. If also
    `forced`, it appears immediately on any stderr.
    """
    if not enabled or sys.stderr is None:
        yield lambda _: None
        return
    is_disabled = not (forced or _is_stderr_interactive())
    delay = 0 if forced else _DELAY_SECONDS
    with _ProgressBar(desc=title, delay=delay, disable=is_disabled) as bar:

        def report_objective(objective: float) -> None:
            bar.set_postfix_str(f"objective {objective:.6g}", refresh=False)
            bar.update()

        yield report_objective
