"""Draws the agent benchmark's times to the first token, as an SVG."""

from __future__ import annotations

from typing import Any

_LINES = {"memra": ("Memra", "#0072b2"), "offloader": ("vLLM's offloader", "#d55e00")}
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 610, 40, 290


def draw(figures: dict[str, Any]) -> str:
    percentiles = {name: figures[name]["first token percentiles, ms"] for name in _LINES}
    longest = max(waits[-1] for waits in percentiles.values())
    step = min(s * 10**n for n in range(7) for s in (1, 2, 5) if s * 10**n * 8 >= longest)
    ticks = range(0, int(longest) + step + 1, step)

    def x(ms: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * ms / ticks[-1], 1)

    def y(percent: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * percent / 100, 1)

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" font-family="sans-serif"'
        ' font-size="13"><rect width="640" height="340" fill="white"/>',
        _text(
            _LEFT, 22, "Share of the agent trace's requests that have their first token", "start"
        ),
        _text((_LEFT + _RIGHT) / 2, 330, "milliseconds since the request was sent"),
        *(_text(x(ms), _BOTTOM + 18, str(ms)) for ms in ticks),
    ]
    for percent in range(0, 101, 25):
        parts.append(f'<path d="M{_LEFT} {y(percent)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(percent) + 4, f"{percent}%", "end"))
    for row, (name, (label, colour)) in enumerate(_LINES.items()):
        points = " ".join(f"{x(ms)},{y(n)}" for n, ms in enumerate(percentiles[name], 1))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        rate, hits = figures[name]["requests/s"], figures[name]["hit ratio"]
        legend = f"{label}: {rate:.0f} requests a second, {hits:.0%} hits"
        parts.append(_text(_RIGHT, y(16) + 20 * row, legend, "end", colour))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
