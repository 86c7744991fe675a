"""Draws the races that race.py has saved: plot.py SAVED PICTURE."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot
from race import BEST, OPERATIONS, SIZES, leads


def main() -> None:
    races = json.loads(Path(sys.argv[1]).read_text())
    sizes = list(SIZES.values())
    figure, both = pyplot.subplots(1, 2, figsize=(9, 3.8), layout="constrained", sharey=True)
    for axes, transport in zip(both, ("shm", "tcp"), strict=True):
        for operation in OPERATIONS:
            ratios = leads(races[f"{operation}, 2 ranks, {transport}"])[:-1]
            axes.loglog(sizes, ratios, marker="o", label=operation)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_title(f"2 ranks, {transport}: above 1, allrail is faster", fontsize=10)
        axes.set_xticks(sizes, list(SIZES))
        axes.set_yticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    both[0].set_ylabel(f"{BEST}'s time ÷ allrail's")
    both[1].legend(frameon=False, ncols=2, fontsize=9)
    figure.savefig(sys.argv[2], dpi=100)


if __name__ == "__main__":
    main()
