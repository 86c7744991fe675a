"""Every attribute and method of the group, the backend and a handle works or raises."""

import contextlib
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from workers import job, launch

from allrail.torch._mixed import backend_of

CPU = torch.device("cpu")
SUBJECTS = {
    "group": (dist.ProcessGroup, lambda: dist.group.WORLD),
    "backend": (torch._C._distributed_c10d.Backend, lambda: backend_of(dist.group.WORLD)),
    "handle": (dist.Work, lambda: dist.all_reduce(torch.ones(1), async_op=True)),
}


def argument_lists():
    """Plausible arguments. Each method of PyTorch's classes takes at least one such list."""
    tensor = torch.ones(1)
    store = dist.HashStore()
    options = torch._C._distributed_c10d.Backend.Options("allrail")
    yield from [(), (0,), (CPU,), ("name",), ([0],), (timedelta(seconds=5),), (print,), (0, print)]
    yield from [(store, [0], options), (store, options, 0, 1), ([tensor], 0, 1), ([tensor], 2)]
    yield from [(tensor, tensor, [], []), (dist.ProcessGroup.BackendType.CUSTOM,)]
    buffers = [tensor, [tensor], [[tensor]]]
    shapes = [(), *itertools.product(buffers), *itertools.product(buffers, repeat=2)]
    kinds = [kind for name, kind in vars(torch._C._distributed_c10d).items() if "Options" in name]
    for shape in shapes:
        yield shape
        for kind in kinds:
            with contextlib.suppress(TypeError):
                opts = kind()
                # A root that is unset would be refused before anything else is tried.
                if hasattr(opts, "rootRank"):
                    opts.rootRank = 0
                yield (*shape, opts)


def try_everything(subject, name):
    """Only a crash or a hang ends this early."""
    with contextlib.suppress(Exception):
        attribute = getattr(subject, name)
        for arguments in argument_lists() if callable(attribute) else ():
            with contextlib.suppress(Exception):
                attribute(*arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SUBJECTS)
@pytest.mark.parametrize(
    "backend", ["allrail", pytest.param("cpu:allrail,cuda:gloo", marks=pytest.mark.since("2.14"))]
)
def test_nothing_crashes(backend, kind):
    base, make = SUBJECTS[kind]
    # These take any object for one of PyTorch's own, whatever the backend is.
    casts = {"unbox", "_pybind11_conduit_v1_"}

    def body(_):
        for name in sorted({name for name in dir(base) if name[:2] != "__"} - casts):
            print(name, flush=True)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            try_everything(make(), name)
            with contextlib.suppress(RuntimeError):
                backend_of(dist.group.WORLD).abort()
            dist.destroy_process_group()

    launch(1, body)


@pytest.mark.since("2.14")
def test_the_time_estimator_says_that_it_is_not_supported():
    def body(_):
        with pytest.raises(NotImplementedError), dist._time_estimator(device=CPU):
            pass

    job(1, body)
