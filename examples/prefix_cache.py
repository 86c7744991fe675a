"""A tensor-parallel model whose ranks each cache their own part of a prompt's state on disk.

allrail run -n 2 -- python examples/prefix_cache.py FOLDER PROMPT...
"""

import argparse
from pathlib import Path

import numpy
from numpy.typing import NDArray

import allrail

WIDTH = 64
Rows = NDArray[numpy.float32]


def extend(world: allrail.Group, cache: Rows, tokens: list[int]) -> Rows:
    """Adds this rank's row for each token that `cache` lacks. A row depends on all ranks' last."""
    rows = list(cache)
    for token in tokens[len(rows) :]:
        mixed = rows[-1].copy() if rows else numpy.zeros(WIDTH, "float32")
        world.all_reduce(mixed)
        own = numpy.random.default_rng([token, world.rank]).standard_normal(WIDTH, "float32")
        rows.append(numpy.tanh(mixed + own))
    return numpy.array(rows, "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompts", nargs="+")
    arguments = parser.parse_args()

    with allrail.connect() as world:
        directory = arguments.folder / f"rank-{world.rank}"
        layout = f"rows of {WIDTH} f32"
        try:
            store = world.open_store(directory, "64M", model="example", format=layout)
        except allrail.RefusedError as error:
            print(f"{error}; going on with a local cache")
            store = world.open_local_store(directory, "64M", model="example", format=layout)
        with store:
            for prompt in arguments.prompts:
                tokens = list(prompt.encode())
                known = store.longest_prefix(tokens) or 0
                cache = numpy.empty((known, WIDTH), "float32")
                try:
                    store.get_into(tokens[:known], cache)
                except allrail.StorageError:
                    known = 0
                # Local caches may differ, and the ranks must compute the same tokens.
                least = numpy.array([known])
                world.all_reduce(least, "min")
                cache = extend(world, cache[: least[0]], tokens)
                store.put(tokens, cache)
                if world.rank == 0:
                    print(f"{least[0]} of {len(tokens)} tokens were cached: {cache.sum():.4f}")


if __name__ == "__main__":
    main()
