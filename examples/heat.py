"""Heat spreads over a plate with one hot edge, until it hardly changes any more.

Each rank relaxes a block. Halo exchanges join the blocks, and an allreduce says when to stop.
Rank 0 checks the result against a serial run.

    lanewire run -n 4 python examples/heat.py
"""

from collections.abc import Callable
from typing import TypeAlias

import lanewire
import numpy
from numpy.typing import NDArray

Array: TypeAlias = NDArray[numpy.float64]
ROWS, COLUMNS = 25, 20
TOLERANCE = 0.2


def cold_plate() -> Array:
    """The initial plate. Its outermost cells keep their temperatures."""
    plate = numpy.zeros((ROWS + 2, COLUMNS + 2))
    plate[0] = 100
    return plate


def relax(field: Array, share: Callable[[Array], None] = lambda _: None) -> int:
    """Relaxes the inner cells, and returns the step count. `share` gets each step's largest change."""
    steps, change = 0, numpy.array([numpy.inf])
    while change[0] > TOLERANCE:
        up, down = field[:-2, 1:-1], field[2:, 1:-1]
        new = (up + down + field[1:-1, :-2] + field[1:-1, 2:]) / 4
        change[0] = abs(new - field[1:-1, 1:-1]).max()
        field[1:-1, 1:-1] = new
        share(change)
        steps += 1
    return steps


with lanewire.Job.from_env() as job:
    torus = job.world().torus(lanewire.Grid.balanced(job.size, periodic=[False, False]))
    block = tuple(
        slice(cells * at // ranks, cells * (at + 1) // ranks + 2)
        for cells, at, ranks in zip(
            (ROWS, COLUMNS), torus.coordinates, torus.grid.extents, strict=True
        )
    )
    field = cold_plate()[block].copy()
    halo = torus.halo(field)

    def share(change: Array) -> None:
        exchange = halo.start_exchange(field)
        torus.allreduce(change, "max")
        exchange.wait()

    steps = relax(field, share)

    whole = numpy.zeros_like(cold_plate())
    whole[block][1:-1, 1:-1] = field[1:-1, 1:-1]
    torus.reduce(whole, "sum", root=0)
    if torus.rank == 0:
        serial = cold_plate()
        if relax(serial) != steps or (whole != serial)[1:-1, 1:-1].any():
            raise SystemExit("the result differs from the serial one")
        grid = " x ".join(map(str, torus.grid.extents))
        print(f"{grid} ranks agree with a serial run after {steps} steps")
