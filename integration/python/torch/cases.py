"""A case of every collective, and the ways to lay out its tensors and to wait for it."""

import torch
import torch.distributed as dist
from workers import RANKS

EVERY = range(RANKS)
GUARD = -77.0


def block(rank, rows=2, salt=0):
    return torch.arange(rows * 3.0).reshape(rows, 3) + 100 * rank + 1000 * salt


def total(rows=2, salt=0):
    return sum(block(rank, rows, salt) for rank in EVERY)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class Tensors:
    """Makes tensors of one layout inside larger ones, whose other elements must not change."""

    def __init__(self, layout, device):
        self.device = device
        self.layout = layout
        self.made = []

    def of(self, values):
        rows, columns = values.shape
        if self.layout == "contiguous":
            whole = torch.full((rows + 2, columns), GUARD, device=self.device)
            view = whole[1:-1]
        elif self.layout == "gaps":
            whole = torch.full((rows, 2 * columns), GUARD, device=self.device)
            view = whole[:, ::2]
        else:
            whole = torch.full((columns + 2, rows), GUARD, device=self.device)
            view = whole[1:-1].t()
        self.made.append((whole, view))
        return view.copy_(values)

    def blank(self, rows=2):
        return self.of(torch.zeros(rows, 3))

    def check_neighbours(self):
        for whole, view in self.made:
            view.fill_(GUARD)
            assert (whole == GUARD).all()


# Each case gives a function, its arguments, and then its outputs with what they must become.


def broadcast(rank, make):
    tensor = make.of(block(rank))
    return dist.broadcast, (tensor, 1), tensor, block(1)


def all_reduce(rank, make):
    tensor = make.of(block(rank))
    return dist.all_reduce, (tensor,), tensor, total()


def all_reduce_coalesced(rank, make):
    tensors = [make.of(block(rank, rows)) for rows in (1, 0, 4)]
    return dist.all_reduce_coalesced, (tensors,), tensors, [total(rows) for rows in (1, 0, 4)]


def reduce(rank, make):
    tensor = make.of(block(rank))
    return dist.reduce, (tensor, 2), tensor, total() if rank == 2 else block(rank)


def all_gather(rank, make, rows=(2, 2, 2)):
    outputs = [make.blank(count) for count in rows]
    expected = [block(source, rows[source]) for source in EVERY]
    return dist.all_gather, (outputs, make.of(expected[rank])), outputs, expected


def all_gather_uneven(rank, make):
    return all_gather(rank, make, (3, 0, 1))


def all_gather_single(rank, make):
    output = make.blank(2 * RANKS)
    expected = torch.cat([block(source) for source in EVERY])
    return dist.all_gather_single, (output, make.of(block(rank))), output, expected


def all_gather_in_place(rank, make):
    function, (output, values), _, expected = all_gather_single(rank, make)
    return function, (output, output.chunk(RANKS)[rank].copy_(values)), output, expected


def all_gather_coalesced(rank, make):
    outputs = [[make.blank(1), make.blank(3)] for _ in EVERY]
    expected = [[block(source, 1), block(source, 3, salt=1)] for source in EVERY]
    inputs = [make.of(values) for values in expected[rank]]
    return dist.all_gather_coalesced, (outputs, inputs), outputs, expected


def gather(rank, make):
    outputs = [make.blank() for _ in EVERY] if rank == 1 else None
    expected = outputs and [block(source) for source in EVERY]
    return dist.gather, (make.of(block(rank)), outputs, 1), outputs, expected


def gather_single(rank, make):
    output = make.blank(2 * RANKS) if rank == 1 else None
    expected = torch.cat([block(source) for source in EVERY]) if rank == 1 else None
    return dist.gather_single, (make.of(block(rank)), output, 1), output, expected


def scatter(rank, make):
    output = make.blank()
    inputs = [make.of(block(to)) for to in EVERY] if rank == 2 else None
    return dist.scatter, (output, inputs, 2), output, block(rank)


def reduce_scatter(rank, make, rows=(2, 2, 2)):
    output = make.blank(rows[rank])
    inputs = [make.of(block(rank, rows[to], to)) for to in EVERY]
    return dist.reduce_scatter, (output, inputs), output, total(rows[rank], rank)


def reduce_scatter_uneven(rank, make):
    return reduce_scatter(rank, make, (1, 4, 0))


def reduce_scatter_single(rank, make):
    output = make.blank()
    values = make.of(block(rank, 2 * RANKS))
    return dist.reduce_scatter_single, (output, values), output, total(2 * RANKS).chunk(RANKS)[rank]


def reduce_scatter_in_place(rank, make):
    function, (_, values), _, expected = reduce_scatter_single(rank, make)
    output = values.chunk(RANKS)[rank]
    return function, (output, values), output, expected


def all_to_all(rank, make):
    inputs = [make.of(block(rank, rank + 2 * to, to)) for to in EVERY]
    expected = [block(source, source + 2 * rank, rank) for source in EVERY]
    outputs = [make.blank(len(values)) for values in expected]
    return dist.all_to_all, (outputs, inputs), outputs, expected


def all_to_all_single(rank, make):
    output = make.blank(2 * RANKS)
    values = make.of(block(rank, 2 * RANKS))
    expected = torch.cat([block(source, 2 * RANKS).chunk(RANKS)[rank] for source in EVERY])
    # One rank spells out what the others leave to the default.
    splits = ([2] * RANKS,) * 2 if rank == 0 else ()
    return dist.all_to_all_single, (output, values, *splits), output, expected


def all_to_all_single_uneven(rank, make):
    _, (outputs, inputs), _, expected = all_to_all(rank, make)
    output = make.of(torch.cat(outputs))
    values = make.of(torch.cat(inputs))
    splits = [[len(part) for part in parts] for parts in (outputs, inputs)]
    return dist.all_to_all_single, (output, values, *splits), output, torch.cat(expected)


CASES = [
    *(broadcast, all_reduce, all_reduce_coalesced, reduce, gather, scatter),
    *[gather_single] * hasattr(dist, "gather_single"),
    *(all_gather, all_gather_uneven, all_gather_single, all_gather_in_place, all_gather_coalesced),
    *(reduce_scatter, reduce_scatter_uneven, reduce_scatter_single, reduce_scatter_in_place),
    *(all_to_all, all_to_all_single, all_to_all_single_uneven),
]


def poll(handle):
    done = handle.is_completed if isinstance(handle, dist.Work) else handle.done
    while not done():
        pass


def by_future(handle):
    (handle.get_future() if isinstance(handle, dist.Work) else handle).wait()


ENDINGS = [None, lambda handle: handle.wait(), by_future, poll, lambda _: dist.barrier()]


def check_case(case, layout, ending, group=None, device="cpu"):
    make = Tensors(layout, device)
    function, arguments, outputs, expected = case(dist.get_rank(), make)
    handle = function(*arguments, group=group, async_op=ending is not None)
    if ending:
        ending(handle)
    same(outputs, expected)
    make.check_neighbours()
