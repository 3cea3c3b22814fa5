"""Progress on standard error: bars on a terminal, and one line per step anywhere else."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import rich.progress
from rich.console import Console, RenderableType
from rich.table import Column
from rich.text import Text

from pannier.cli.client import Json
from pannier.cli.output import note, printable, warn
from pannier.core.sizes import format_size

# Takes `{status, total, completed}` lines, as pull, push and create send them.
Report = Callable[[Json], None]

_WARNING = "warning: "


@contextlib.contextmanager
def progress() -> Iterator[Report]:
    if sys.stderr.isatty():
        with _Bars() as bars:
            yield partial(_report, bars.show)
            bars.finish_unmeasured()
    else:
        yield partial(_report, partial(_print_once, set()))


def show_progress(lines: Iterable[Json]) -> None:
    with progress() as report:
        for line in lines:
            report(line)


def spinner(text: str = "") -> contextlib.AbstractContextManager[object]:
    if sys.stderr.isatty():
        return Console(stderr=True).status(Text(text))
    return contextlib.nullcontext()


def _report(show: Callable[[str, int | None, int], None], line: Json) -> None:
    status = printable(line["status"])
    if status.startswith(_WARNING):
        warn(status.removeprefix(_WARNING))
    else:
        show(status, line.get("total") or None, line.get("completed", 0))


def _print_once(seen: set[str], status: str, total: int | None, _completed: int) -> None:
    if status not in seen:
        seen.add(status)
        note(f"{status} ({format_size(total)})" if total else status)


class _Bars(rich.progress.Progress):
    """A row per step. One of unknown size has no bar, and spins until the next begins."""

    def __init__(self) -> None:
        super().__init__(
            rich.progress.SpinnerColumn(finished_text=" "),
            rich.progress.TextColumn("{task.description}", markup=False, table_column=Column()),
            _Bar(bar_width=20),
            _Figures(Column(no_wrap=True)),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._steps: dict[str, rich.progress.TaskID] = {}

    def show(self, status: str, total: int | None, completed: int) -> None:
        if status not in self._steps:
            self.finish_unmeasured()
            self._steps[status] = self.add_task(status, total=total, completed=completed)
        self.update(self._steps[status], total=total, completed=completed)

    def finish_unmeasured(self) -> None:
        for task in self.tasks:
            if task.total is None:
                self.update(task.id, total=0, completed=0)


class _Bar(rich.progress.BarColumn):
    def __call__(self, task: rich.progress.Task) -> RenderableType:
        return super().__call__(task) if task.total else Text()


class _Figures(rich.progress.ProgressColumn):
    def render(self, task: rich.progress.Task) -> Text:
        if not task.total:
            return Text()
        figures = f"{task.percentage:3.0f}% of {format_size(int(task.total))}"
        if task.speed and not task.finished:
            minutes, seconds = divmod(int(task.time_remaining or 0), 60)
            figures += f"  {format_size(int(task.speed))}/s  {minutes}:{seconds:02}"
        return Text(figures)
