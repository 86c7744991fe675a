from collections.abc import Sequence
from typing import Any, final

__all__ = [
    "Admitted",
    "Agreement",
    "Array",
    "Communicator",
    "Coordinator",
    "Elastic",
    "Group",
    "Handover",
    "Memory",
    "Pending",
    "Registration",
    "Shard",
    "Store",
    "admit",
    "connect_node",
    "control_address",
    "dtypes",
    "interrupts",
    "join",
    "main",
    "replace_gloo",
    "torch_standalone",
]

@final
class Pending:
    """A queued call."""

    def done(self) -> bool:
        """Whether the call has ended, so that `wait` returns at once."""

    def _time_out(self, seconds: float) -> None: ...
    def wait_for(self, seconds: float) -> bool:
        """Waits at most `seconds`, and returns whether the call has ended. It is not cancelled."""

    def wait(self) -> Any:
        """Waits for the call to end. Returns its result or raises its error, every time."""

@final
class Group:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def world_ranks(self) -> list[int]: ...
    @property
    def rails(self) -> list[str]: ...
    def start(
        self,
        operation: str,
        input: object = None,
        output: object = None,
        op: str = "sum",
        peer: int | None = None,
        counts: Sequence[int] | None = None,
        receives: Sequence[int] | None = None,
        tag: int = ...,
        /,
    ) -> Pending: ...
    def call(
        self,
        operation: str,
        input: object = None,
        output: object = None,
        op: str = "sum",
        peer: int | None = None,
        counts: Sequence[int] | None = None,
        receives: Sequence[int] | None = None,
        tag: int = ...,
        /,
    ) -> Any: ...
    def try_call_on_tensors(
        self, operation: str, input: object, output: object, op: str, root: int | None, queued: bool
    ) -> Any: ...
    def broadcast_array(self, array: object) -> Pending: ...
    def named_barrier(self, name: str) -> Pending: ...
    def agree(self, name: str, seconds: float | None) -> Agreement: ...
    def allocate(self, bytes: int) -> Memory: ...
    def open_store(self, offer: tuple[object, ...], local: bool) -> Store: ...
    def subgroup(self, ranks: Sequence[int]) -> Group: ...
    def with_algorithm(self, algorithm: str, within: str | None) -> Group: ...
    def with_shape(self, shape: Sequence[int]) -> Group: ...
    def with_timeout(self, seconds: float) -> Group: ...
    def with_rail(self, name: str) -> Group: ...

@final
class Communicator:
    @property
    def rank(self) -> int: ...
    def world(self) -> Group: ...
    def health(self) -> None: ...
    def set_timeout(self, seconds: float | None) -> None: ...
    def rank_of(self, id: int) -> int: ...
    def register(self, values: object) -> Registration: ...
    def keep_links_after_loss(self) -> None: ...
    def shrink(self, survivors: list[int], seconds: float) -> Group: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...

@final
class Registration:
    """Keeps a buffer registered until `close`, the end of a `with` block, or its own end."""

    def close(self) -> None: ...
    def __enter__(self) -> Registration: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Admitted:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def agree(self, name: str, seconds: float | None) -> Agreement: ...
    def connect(self) -> Communicator: ...

@final
class Agreement:
    def exchange(self, record: bytes) -> list[bytes]: ...
    def require_equal(self, value: bytes) -> None: ...
    def minimum(self, capacities: Sequence[int]) -> list[int]: ...
    def vote(self, objection: str | None) -> list[tuple[int, str]]: ...

@final
class Elastic:
    @property
    def name(self) -> str: ...
    @property
    def max_size(self) -> int: ...
    @property
    def has_finished(self) -> bool: ...
    def stop_after(self, steps: int) -> None: ...
    def turn(self) -> tuple[Group, int, int, list[str]] | Handover | None: ...
    def end_handover(self, handover: Handover) -> None: ...
    def commit(self, approve: bool) -> bool: ...
    def commit_early(self, step: Group, approve: bool) -> bool: ...
    def retire(self) -> None: ...
    def close(self) -> None: ...

@final
class Handover:
    """A transfer of an elastic job's state between members, or to or from a checkpoint."""

    @property
    def is_receiver(self) -> bool:
        """Whether this member's state is overwritten. If not, it is sent or saved."""

    def share(self, name: str, values: object) -> None:
        """Sends or overwrites the buffer. Members must agree on its name, type and length."""

    def share_bytes(self, name: str, data: bytes = ...) -> bytes:
        """Returns the sending member's `data`. The receivers need not know its length."""

@final
class Memory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Shard:
    """This rank's part of a record. Every byte is verified before it is returned."""

    @property
    def length(self) -> int:
        """The shard's total size in bytes."""
    def read(self) -> bytes:
        """Returns the bytes that have not been read yet."""
    def read_into(self, *buffers: object) -> None:
        """Fills the buffers with the next bytes."""

@final
class Store:
    @property
    def capacity(self) -> int: ...
    def put(self, key: object, buffers: Sequence[object]) -> None: ...
    def get(self, key: object) -> bytes | None: ...
    def get_into(self, key: object, buffers: Sequence[object]) -> bool: ...
    def truncate(self, key: object, shorter: object, length: int) -> bool: ...
    def delete(self, key: object) -> bool: ...
    def list(self) -> list[str | Sequence[int]]: ...
    def longest_prefix(self, tokens: object) -> int | None: ...
    def serve(self, shards: object) -> None: ...
    def close(self) -> None: ...

def dtypes() -> list[str]:
    """The names in NumPy and PyTorch of the element types that have arithmetic."""

def interrupts() -> int:
    """The number of SIGINTs since the first call."""

def control_address() -> str | None:
    """The IP address for gRPC in `ALLRAIL_ADVERTISE`, or else in `ALLRAIL_LISTEN`, if any."""

def replace_gloo() -> bool:
    """Whether `ALLRAIL_REPLACE_GLOO` tells the backend to take Gloo's place."""

def torch_standalone() -> bool:
    """Whether `ALLRAIL_TORCH_STANDALONE` tells the backend to use an existing coordinator."""

@final
class Coordinator:
    """A standalone coordinator in this process, which other hosts reach at `ip`."""

    @property
    def address(self) -> str: ...
    @property
    def local_address(self) -> str: ...
    def __new__(cls, ip: str, token: str) -> Coordinator: ...
    def close(self, linger_seconds: float) -> None:
        """Stops the coordinator when its members have left, or after `linger_seconds`."""

@final
class Array:
    """The result of `broadcast_array`. It can be read and written through DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def admit(settings: dict[str, str]) -> Admitted: ...
def connect_node(
    settings: dict[str, str], nodes: int, ids: Sequence[int]
) -> list[Communicator]: ...
def join(settings: dict[str, str]) -> Elastic: ...
def main(command: Sequence[str], arguments: Sequence[str]) -> int: ...
