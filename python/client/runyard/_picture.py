"""One line of `runyard job watch` as HTML. It takes the notebook's colours, so it suits a dark one too."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_LOG_LINES = 14
_WIDTH, _HEIGHT, _LEFT = 260, 110, 52
_BLUE = "#3b82d9"
_TONES = {"Completed": "#23934f", "Failed": "#d94848", "Canceled": "#7d8796", "Queued": "#b57a0e"}
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))?")
_STALE = "The scheduler does not answer, so this is out of date. It will catch up by itself."


def as_text(picture: Mapping[str, Any]) -> str:
    run = picture["run"]
    return f"{run['name']}: {run['status']}. {run['reason']}"


def as_html(picture: Mapping[str, Any], url: str, trouble: str = "") -> str:
    run = picture["run"]
    tone = _TONES.get(run["status"], _BLUE)
    notices = [trouble or (picture["stale"] and _STALE), *run["warnings"]]
    metrics = sorted(picture["metrics"].items(), key=lambda metric: len(metric[1]) > 1)
    log = _last_lines(picture["log"])
    parts = [
        f'<div><b style="font-size:1.15em">{escape(run["display_name"])}</b> &nbsp;'
        f'<b style="color:{tone}">● {escape(run["status"])}</b> &nbsp;'
        f'<a href="{escape(url)}" target="_blank" rel="noopener">Open its page</a></div>',
        f'<div style="white-space:pre-wrap">{escape(run["reason"])}</div>',
        f'<div style="opacity:.7">{escape(_compute(run, picture["compute"]))}</div>',
        *(f'<div style="color:{_TONES["Queued"]}">{escape(notice)}</div>' for notice in notices if notice),
        _children(run["children"] or []),
        '<div style="display:flex;flex-wrap:wrap;gap:8px 24px;margin-top:8px">',
        *(_metric(name, points) for name, points in metrics if points),
        "</div>",
        log and f'<pre style="margin:8px 0 0;padding:8px;background:#8882;white-space:pre-wrap">{escape(log)}</pre>',
    ]
    # The classes keep MathJax from reading a log's dollars as formulas.
    frame = f"padding:8px 12px;border:1px solid #8885;border-left:4px solid {tone};border-radius:4px"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{frame}">{"".join(parts)}</div>'


def _compute(run: Mapping[str, Any], compute: Mapping[str, Any] | None) -> str:
    counts = (compute or {}).get("node_counts", {})
    nodes = ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"
    own = ", ".join(run["attempts"][-1]["nodes"]) if run["attempts"] else ""
    return " · ".join(filter(None, [run["compute"], own and f"on {own}", f"nodes: {nodes}" if compute else ""]))


def _children(children: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: object) -> str:
        text = f"{value:.5g}" if isinstance(value, float) else str(value or "")
        return f'<td style="text-align:left">{escape(text)}</td>'

    rows = ["".join(cell(child.get(key)) for key in ("key", "status", "score", "detail")) for child in children[:10]]
    return "".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]) if rows else ""


def _last_lines(log: str) -> str:
    lines = _ESCAPE.sub("", log).rstrip("\r\n").split("\n")[-_LOG_LINES:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2][:400] for line in lines)


def _metric(name: str, points: Sequence[Mapping[str, Any]]) -> str:
    # MLflow gives step 0 to every point of a script that names none.
    has_steps = len({point["step"] for point in points}) > 1
    pairs = sorted((point["step"] if has_steps else at, float(point["value"])) for at, point in enumerate(points))
    finite = [pair for pair in pairs if math.isfinite(pair[1])]
    chart = _chart(finite, has_steps) if len(finite) > 1 else ""
    return f'<div><span style="opacity:.7">{escape(name)}</span> <b>{pairs[-1][1]:.5g}</b>{chart}</div>'


def _chart(pairs: Sequence[tuple[int, float]], has_steps: bool) -> str:
    (first, _), (last, _) = pairs[0], pairs[-1]
    low, high = min(y for _, y in pairs), max(y for _, y in pairs)
    top, bottom = 8, _HEIGHT - 18

    def place(x: int, y: float) -> str:
        across, up = (x - first) / (last - first or 1), (y - low) / (high - low) if high > low else 0.5
        return f"{_LEFT + across * (_WIDTH - _LEFT - 2):.1f},{bottom - up * (bottom - top):.1f}"

    labels = [(_LEFT - 5, top + 4, "end", f"{high:.4g}"), (_LEFT - 5, bottom, "end", f"{low:.4g}")]
    if has_steps:
        labels += [(_LEFT, _HEIGHT - 4, "start", str(first)), (_WIDTH, _HEIGHT - 4, "end", f"step {last}")]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>' for x, y, anchor, text in labels)
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" style="display:block">'
        f'<g fill="currentColor" opacity=".7" font-size="10">{texts}</g>'
        f'<path d="M{_LEFT},{top}V{bottom}H{_WIDTH}" fill="none" stroke="#8886"/>'
        f'<path d="M{"L".join(place(*pair) for pair in pairs)}" fill="none" stroke="{_BLUE}" stroke-width="1.5"/></svg>'
    )
