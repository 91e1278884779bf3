"""The figures of a sweep over sizes, as Markdown tables and as an SVG plot."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from results import BLUE, ORANGE, drawing, figure, label

SIZES = [1 << power for power in range(27)]
OURS = "Lanewire"
# The largest size whose buffers still fit in the caches.
LAST_IN_CACHE = SIZES.index(1 << 20)


def size_name(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {['B', 'KiB', 'MiB'][power]}"


@dataclass
class Curves:
    """One shape of traffic on one transport. Each side has a list of figures, by size, for each round."""

    transport: str
    shape: str
    unit: str
    runs: dict[str, list[list[float]]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.transport}/{self.shape}"

    def peers(self) -> list[str]:
        return [side for side in self.runs if side != OURS]

    def medians(self, side: str) -> list[float]:
        return [median(figures) for figures in zip(*self.runs[side], strict=True)]

    def speeds(self, side: str, at: int) -> list[float]:
        """The speed in each round, in a unit that is proportional to bytes per second."""
        figures = [run[at] for run in self.runs[side]]
        return [SIZES[at] / time for time in figures] if self.unit == "us" else figures

    def best_peer(self, at: int) -> str:
        """The peer with the best median. The best of each round would favour the noisiest peer."""
        return max(self.peers(), key=lambda peer: median(self.speeds(peer, at)))

    def lead(self, at: int) -> float:
        """How many times as fast as the best peer Lanewire is."""
        pairs = zip(
            self.speeds(OURS, at), self.speeds(self.best_peer(at), at), strict=True
        )
        return median(ours / theirs for ours, theirs in pairs)

    def worst_doubling(self) -> tuple[float, int]:
        """The lowest ratio of Lanewire's speed at a size to its speed at half that size, and the size."""
        speeds = [self.speeds(OURS, at) for at in range(LAST_IN_CACHE + 1)]
        return min(
            (median(new / old for old, new in zip(*pair, strict=True)), size)
            for pair, size in zip(pairwise(speeds), SIZES[1:], strict=False)
        )

    def figures(self) -> str:
        columns = [self.medians(side) for side in self.runs]
        rows = [
            [size_name(size), *(figure(column[at]) for column in columns)]
            for at, size in enumerate(SIZES)
        ]
        return markdown([f"{self.name}, {self.unit}", *self.runs], rows)


def markdown(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---:"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def table(panels: list[Curves]) -> str:
    def lead(panel: Curves, at: int) -> str:
        if not panel.peers():
            return ""
        ratio = panel.lead(at)
        return figure(ratio) if ratio >= 1 else f"**{figure(ratio)}**"

    rows = [
        [size_name(size), *(lead(panel, at) for panel in panels)]
        for at, size in enumerate(SIZES)
    ]
    doublings = (panel.worst_doubling() for panel in panels)
    rows.append(
        [
            "worst doubling",
            *(f"{kept:.2f} at {size_name(size)}" for kept, size in doublings),
        ]
    )
    return markdown(["size", *(panel.name for panel in panels)], rows)


WIDTH, HEIGHT, COLUMNS = 350, 250, 3


def plot_panel(panel: Curves, left: int, top: int) -> list[str]:
    lines = {BLUE: panel.medians(OURS)}
    if panel.peers():
        lines[ORANGE] = [
            panel.medians(panel.best_peer(at))[at] for at in range(len(SIZES))
        ]
    powers = [math.log10(value) for line in lines.values() for value in line]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    left, top, right, bottom = left + 76, top + 28, left + WIDTH - 24, top + HEIGHT - 30

    def x(at: int) -> int:
        return round(left + at / (len(SIZES) - 1) * (right - left))

    def y(value: float) -> int:
        return round(bottom - (math.log10(value) - low) / (high - low) * (bottom - top))

    parts = [label(left, top - 10, f"{panel.name} ({panel.unit})")]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{left} {y(tick)}H{right}" stroke="#ddd"/>')
        parts.append(label(left - 6, y(tick) + 4, f"{tick:,.7g}", "end"))
    for at in (0, 5, 10, 15, 20, 26):
        parts.append(f'<path d="M{x(at)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(label(x(at), bottom + 16, size_name(SIZES[at]), "middle"))
    for colour, line in reversed(lines.items()):
        points = " ".join(f"{x(at)},{y(value)}" for at, value in enumerate(line))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
    return parts


def plot(panels: list[Curves]) -> str:
    top = 36
    parts = [
        label(
            16,
            22,
            "Lanewire (blue) and the best peer at each size (orange). Lower latency and higher bandwidth are better.",
        )
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        parts += plot_panel(panel, column * WIDTH, top + row * HEIGHT)
    return drawing(
        COLUMNS * WIDTH, top + math.ceil(len(panels) / COLUMNS) * HEIGHT, parts
    )
