"""The figures of each case, as a Markdown table and as an SVG plot."""

import json
import math
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

import dask_cases
import python_cases
import stream_cases
import torch_cases
from cases import CASES, Case

BLUE, ORANGE = "#0072b2", "#e69f00"


@dataclass
class Result:
    case: Case
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def ratios(self) -> list[float]:
        return [
            ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=False)
        ]

    def score(self) -> float:
        return median(self.ratios() or self.ours)

    def is_met(self) -> bool:
        return self.case.is_met(self.score())


def load(path: Path | None) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path and path.exists() else {}


def store(path: Path, entries: dict[str, Any]) -> None:
    """Replace these entries in the file. An interrupt leaves the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(load(path) | entries), encoding="utf-8")
    partial.replace(path)


def kept(path: Path) -> list[Result]:
    entries = load(path)
    return [
        Result(case, *entries[case.name])
        for case in [
            *CASES,
            *stream_cases.CASES,
            *python_cases.CASES,
            *torch_cases.CASES,
            *dask_cases.CASES,
        ]
        if case.name in entries
    ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def spread(values: list[float]) -> str:
    return f" ({figure(min(values))} to {figure(max(values))})"


def table(results: list[Result]) -> str:
    lines = [
        "| case | against | Lanewire | the other | median ratio (range) | target | met |",
        "|---|---|---:|---:|---:|---|---|",
    ]
    for result in results:
        case, ratios = result.case, result.ratios()
        cells = [
            case.name,
            case.against,
            f"{figure(median(result.ours))} {case.unit}"
            + (spread(result.ours) if case.shows_range else ""),
            f"{figure(median(result.theirs))} {case.unit}" if ratios else "",
            figure(result.score()) + spread(ratios) if ratios else "",
            f"{case.bound} {case.target:g}{'×' if ratios else ' ' + case.unit}",
            "yes" if result.is_met() else "**no**",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def label(x: int, y: int, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def drawing(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, paper, *parts, "</svg>\n"])


def plot(results: list[Result]) -> str:
    """A bar for each ratio, turned so that further right is always better, and a mark at its target."""
    width, left, right, top, line = 900, 280, 810, 64, 22

    def advantage(case: Case, ratio: float) -> float:
        return ratio if case.bound == "at least" else 1 / ratio

    bars = [
        (r, advantage(r.case, r.score()), advantage(r.case, r.case.target))
        for r in results
        if r.theirs
    ]
    powers = [
        math.log2(value) for _, score, target in bars for value in (score, target)
    ]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    bottom = top + line * len(bars)

    def x(value: float) -> int:
        return round(left + (math.log2(value) - low) / (high - low) * (right - left))

    parts = [
        label(
            16,
            22,
            "How many times as fast Lanewire is as what each case names (median of back-to-back pairs)",
        ),
        label(
            16, 42, "A black mark is the target. Blue bars meet it; orange ones do not."
        ),
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(
            f'<path d="M{x(tick)} {top}V{bottom}" stroke="{"#555" if tick == 1 else "#ddd"}"/>'
        )
        parts.append(label(x(tick), bottom + 18, f"{tick:g}×", "middle"))
    for index, (result, score, target) in enumerate(bars):
        y, colour = (
            top + line * index + line // 2,
            BLUE if result.is_met() else ORANGE,
        )
        parts += [
            label(left - 10, y + 4, result.case.name, "end"),
            f'<path d="M{x(1)} {y}H{x(score)}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{x(target)} {y - 9}v18" stroke="black" stroke-width="2"/>',
            label(width - 16, y + 4, f"{figure(score)}×", "end"),
        ]
    return drawing(width, bottom + 30, parts)
