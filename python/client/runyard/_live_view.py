"""A run in a notebook. It is an ordinary output that is replaced whenever the run changes, so it needs no extension."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING

from ._errors import RunyardError
from ._picture import as_html, as_text

if TYPE_CHECKING:
    from ._run import Run

# A view is less than a second behind its run, unless the scheduler has just gone away.
_CATCH_UP_SECONDS = 15

# By workspace and run.
_live_views: dict[tuple[str, str], list[_View]] = {}


def show(run: Run) -> None:
    from IPython import get_ipython

    # At a terminal's prompt an output cannot be replaced.
    if not hasattr(get_ipython(), "kernel"):
        print(repr(run))
        return
    view = _View(run)
    if run.ended_at:
        view.follow()
        return
    view.follower.start()
    _live_views.setdefault((run.workspace, run.name), []).append(view)


def finish_views(run: Run) -> None:
    """Makes the views of a run that has ended show its end, from within the calling cell.

    nbconvert and papermill drop an update that comes between two cells or after the last one.
    """
    for view in _live_views.pop((run.workspace, run.name), []):
        view.finish(run)


class _View:
    def __init__(self, run: Run) -> None:
        from IPython.display import display

        self._run = run
        self._url = run.studio_url
        self._picture = {"run": run.as_dict(), "compute": None, "log": "", "metrics": {}, "stale": False}
        self._unfinished_line = ""
        self._trouble = ""
        self._output = display(self._formats(), raw=True, display_id=True)
        self.follower = threading.Thread(target=self.follow, name=f"runyard view of {run.name}", daemon=True)

    def follow(self) -> None:
        """Until the run has ended."""
        try:
            self._run._program.stream("job watch", self._take, name=self._run.name)
        except RunyardError as error:
            self._trouble = f"This is no longer updated: {error}"
            self.draw()

    def finish(self, ended: Run) -> None:
        self.follower.join(_CATCH_UP_SECONDS)
        # The follower may have failed, or still be behind.
        self._picture = {**self._picture, "run": ended.as_dict()}
        self.draw()

    def draw(self) -> None:
        self._output.update(self._formats(), raw=True)

    def _take(self, text: str) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        if lines:
            self._picture = json.loads(lines[-1])
            self.draw()

    def _formats(self) -> dict[str, str]:
        return {"text/html": as_html(self._picture, self._url, self._trouble), "text/plain": as_text(self._picture)}
