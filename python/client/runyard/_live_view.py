"""A run in a notebook. It is an ordinary output that is replaced whenever the run changes, so it needs no extension."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from ._errors import RunyardError
from ._picture import as_html, as_text

if TYPE_CHECKING:
    from ._run import Run


def show(run: Run) -> None:
    from IPython import get_ipython
    from IPython.display import display

    # At a terminal's prompt an output cannot be replaced.
    if not hasattr(get_ipython(), "kernel"):
        print(repr(run))
        return
    url = run.studio_url
    picture: dict[str, Any] = {"run": run.as_dict(), "compute": None, "log": "", "metrics": {}, "stale": False}
    unfinished = ""

    def formats(trouble: str = "") -> dict[str, str]:
        return {"text/html": as_html(picture, url, trouble), "text/plain": as_text(picture)}

    output = display(formats(), raw=True, display_id=True)

    def take(text: str) -> None:
        nonlocal picture, unfinished
        *lines, unfinished = (unfinished + text).split("\n")
        if lines:
            picture = json.loads(lines[-1])
            output.update(formats(), raw=True)

    def follow() -> None:
        try:
            run._program.stream("job watch", take, name=run.name)
        except RunyardError as error:
            output.update(formats(f"This is no longer updated: {error}"), raw=True)

    if run.ended_at:
        follow()
    else:
        threading.Thread(target=follow, name=f"runyard view of {run.name}", daemon=True).start()
