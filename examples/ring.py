"""Each rank sends its number to the next one.

lanewire run -n 4 python examples/ring.py
"""

import lanewire
import numpy

with lanewire.Job.from_env() as job:
    heard = numpy.zeros(1, int)
    job.send(job.peer((job.rank + 1) % job.size), 0, numpy.array([job.rank]))
    job.recv(0, heard)
    print(f"rank {job.rank} heard from rank {heard[0]}")
