"""The `pg_options` of a process group."""

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from allrail import InvalidError
from allrail._communicator import Setting

_FROM_PYTORCH = (
    *("rank", "world_size", "coordinator", "standalone"),
    *("token", "job", "timeout", "startup_timeout"),
)


class Options(c10d.Backend.Options):
    """Settings for one process group, named as for `allrail.connect`. Pass this as `pg_options`.

    A group with settings is an allrail job of its own, so it opens its own links.
    """

    def __init__(self, **settings: Setting) -> None:
        super().__init__("allrail", dist.default_pg_timeout)
        for name in settings:
            if name.lower() in _FROM_PYTORCH:
                raise InvalidError(f"pg_options cannot set {name}, since PyTorch supplies it")
        self.settings = settings


def settings_of(options: object) -> dict[str, Setting]:
    """The settings in a `pg_options`. Another backend's options have none."""
    if options is not None and not isinstance(options, c10d.Backend.Options):
        raise InvalidError(
            f"pg_options must be an allrail.torch.Options, but it is a {type(options).__name__}"
        )
    return options.settings if isinstance(options, Options) else {}
