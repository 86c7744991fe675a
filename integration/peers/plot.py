"""Draws the latency and bandwidth that race.py has saved: plot.py SAVED PICTURE."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot
from race import SIZES

LABELS = {"shared": "allrail, allocated buffers", "Open MPI": "best Open MPI"}
COLOURS = {"allrail": "#0b62a4", "shared": "#4aa8d8", "Open MPI": "#d1711f"}


def main() -> None:
    races = json.loads(Path(sys.argv[1]).read_text())
    sizes = list(SIZES.values())
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6), layout="constrained")
    for (latency, bandwidth), transport in zip(axes, ("shm", "tcp"), strict=True):
        for name, rows in races[f"all-reduce, 2 ranks, {transport}"].items():
            times = [row["time_us"] for row in rows]
            rates = [size / time / 1e3 for size, time in zip(sizes, times, strict=True)]
            style = {"marker": "o", "color": COLOURS[name], "label": LABELS.get(name, name)}
            latency.loglog(sizes, times, **style)
            bandwidth.semilogx(sizes, rates, **style)
        latency.legend(frameon=False)
        for own, unit in ((latency, "time, µs"), (bandwidth, "bandwidth, GB/s")):
            own.set_title(f"all-reduce on 2 ranks, {transport}: {unit}", fontsize=10)
            own.set_xticks(sizes, list(SIZES))
            own.minorticks_off()
            own.grid(alpha=0.3)
    figure.savefig(sys.argv[2], dpi=100)


if __name__ == "__main__":
    main()
