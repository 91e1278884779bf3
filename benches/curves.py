"""The figures of a sweep over sizes, as Markdown tables and as an SVG plot."""

import math
from dataclasses import dataclass, field
from statistics import median

from results import BLUE, ORANGE, drawing, figure, label

SIZES = [1 << power for power in range(27)]
OURS = "Lanewire"
# The largest size whose buffers still fit in the caches.
LAST_IN_CACHE = 1 << 20


def size_name(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {['B', 'KiB', 'MiB'][power]}"


@dataclass
class Curves:
    """One shape of traffic on one transport. At each size, each side has a figure for each round."""

    transport: str
    shape: str
    unit: str
    runs: dict[int, dict[str, list[float]]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.transport}/{self.shape}"

    def speeds(self, side: str, size: int) -> list[float]:
        """The speed in each round, in a unit that is proportional to bytes per second."""
        figures = self.runs[size][side]
        return [size / time for time in figures] if self.unit == "us" else figures

    def best_peer(self, size: int) -> str | None:
        """The peer with the best median. The best of each round would favour the noisiest peer."""
        peers = (side for side in self.runs.get(size, {}) if side != OURS)
        return max(
            peers, key=lambda peer: median(self.speeds(peer, size)), default=None
        )

    def lead(self, size: int) -> str:
        """How many times as fast as the best peer Lanewire is, as the median over the rounds."""
        peer = self.best_peer(size)
        if not peer:
            return ""
        pairs = zip(self.speeds(OURS, size), self.speeds(peer, size), strict=True)
        ratio = median(ours / theirs for ours, theirs in pairs)
        return figure(ratio) if ratio >= 1 else f"**{figure(ratio)}**"

    def worst_doubling(self) -> str:
        """The lowest ratio of Lanewire's speed at a size to its speed at half that size, and the size."""
        steps = []
        for size in self.runs:
            if size <= LAST_IN_CACHE and size // 2 in self.runs:
                pairs = zip(
                    self.speeds(OURS, size // 2), self.speeds(OURS, size), strict=False
                )
                steps.append((median(new / old for old, new in pairs), size))
        if not steps:
            return ""
        kept, size = min(steps)
        return f"{kept:.2f} at {size_name(size)}"

    def figures(self) -> str:
        sides = sorted({side for runs in self.runs.values() for side in runs})
        rows = [
            [
                size_name(size),
                *(figure(median(runs[side])) if side in runs else "" for side in sides),
            ]
            for size, runs in sorted(self.runs.items())
        ]
        return markdown([f"{self.name}, {self.unit}", *sides], rows)


def markdown(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---:"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def table(panels: list[Curves]) -> str:
    rows = [
        [size_name(size), *(panel.lead(size) for panel in panels)]
        for size in SIZES
        if any(size in panel.runs for panel in panels)
    ]
    rows.append(["worst doubling", *(panel.worst_doubling() for panel in panels)])
    return markdown(["size", *(panel.name for panel in panels)], rows)


WIDTH, HEIGHT, COLUMNS = 350, 250, 3


def plot_panel(panel: Curves, left: int, top: int) -> list[str]:
    lines: dict[str, dict[int, float]] = {BLUE: {}}
    for size, runs in sorted(panel.runs.items()):
        at = SIZES.index(size)
        lines[BLUE][at] = median(runs[OURS])
        if peer := panel.best_peer(size):
            lines.setdefault(ORANGE, {})[at] = median(runs[peer])
    powers = [math.log10(value) for line in lines.values() for value in line.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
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
        points = " ".join(f"{x(at)},{y(value)}" for at, value in line.items())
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
