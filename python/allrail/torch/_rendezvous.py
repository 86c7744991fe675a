"""Passes the coordinator's address and the token through PyTorch's store.

The store may hold the keys of an earlier attempt, so only a key with a fresh nonce in its name is
trusted. Rank 0 announces a round. Each other rank answers in that round with a nonce of its own,
and reads its invitation from the key with that nonce. A rank that answered in an old round answers
again when the new round appears.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import allrail
from allrail import _native
from allrail.torch import _addresses

ROUND = "allrail/round"
_ARRIVALS = "allrail/arrivals"


@dataclass
class Invitation:
    """The settings for joining the job. None leaves a setting to the environment."""

    coordinator: str | None = None
    token: str | None = field(default=None, repr=False)
    job: str | None = None
    # Tells this job from all others.
    id: str = ""


def invite(
    store: Store, size: int, seconds: float, standalone: bool
) -> tuple[Invitation, _native.Coordinator | None]:
    """Rank 0's part. Unless `standalone`, it starts a coordinator once all ranks have answered."""
    prefix = f"allrail/{secrets.token_hex(16)}"
    store.set(ROUND, prefix)
    keys = {rank: f"{prefix}/{rank}" for rank in range(1, size)}
    answers = _read_all(store, keys, seconds)
    invitation = Invitation(id=prefix)
    coordinator = None
    if not standalone:
        ip = _addresses.choose(_this_host(store), [answer["host"] for answer in answers])
        token = secrets.token_hex(32)
        coordinator = _native.Coordinator(ip, token)
        invitation = Invitation(coordinator.address, token, "torch", prefix)
    for answer in answers:
        store.set(answer["mailbox"], json.dumps(asdict(invitation)))
    if coordinator is not None:
        invitation.coordinator = coordinator.local_address
    return invitation, coordinator


def await_invitation(store: Store, rank: int, seconds: float) -> Invitation:
    """The part of every other rank."""
    store.add(_ARRIVALS, 1)
    mailbox = f"allrail/{secrets.token_hex(16)}"
    answer = json.dumps({"mailbox": mailbox, "host": _this_host(store)})
    answered = None
    for _ in _attempts(seconds):
        if store.check([mailbox]):
            invitation = Invitation(**json.loads(store.get(mailbox)))
            # Remove the token from the store. Not every kind of store can delete keys.
            with contextlib.suppress(RuntimeError):
                store.delete_key(mailbox)
            return invitation
        if store.check([ROUND]) and (prefix := store.get(ROUND).decode()) != answered:
            store.set(f"{prefix}/{rank}", answer)
            answered = prefix
    if answered is None:
        raise _timed_out(seconds, [0])
    raise allrail.TimeoutError(
        f"start-up timed out after {seconds:g}s: rank 0 has not come, or waits for another rank"
    )


def exchange(store: Store, rank: int, size: int, value: object, seconds: float) -> list[Any]:
    """Every rank's value. No earlier exchange may have used this store's prefix."""
    keys = {rank: f"allrail/exchange/{rank}" for rank in range(size)}
    store.set(keys[rank], json.dumps(value))
    return _read_all(store, keys, seconds)


def _read_all(store: Store, keys: dict[int, str], seconds: float) -> list[Any]:
    """Waits until each rank has set its key, and returns the values."""
    for _ in _attempts(seconds):
        if not keys or store.check(list(keys.values())):
            break
    else:
        if missing := [rank for rank, key in keys.items() if not store.check([key])]:
            raise _timed_out(seconds, missing)
    return [json.loads(store.get(key)) for key in keys.values()]


def arrivals(store: Store) -> int:
    """How many times any rank has asked this store for an invitation."""
    return store.add(_ARRIVALS, 0)


def underlying(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _this_host(store: Store) -> _addresses.Host:
    store = underlying(store)
    return _addresses.this_host(store.host if isinstance(store, TCPStore) else None)


def _attempts(seconds: float) -> Iterator[None]:
    """Paces polling. A store's own `wait` watches one set of keys only, and ignores Ctrl-C."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.001 + waited / 10, 0.25))


def _timed_out(seconds: float, missing: list[int]) -> allrail.TimeoutError:
    names = ("rank " if len(missing) == 1 else "ranks ") + ", ".join(map(str, missing[:16]))
    more = f" and {len(missing) - 16} more" if len(missing) > 16 else ""
    return allrail.TimeoutError(
        f"start-up timed out after {seconds:g}s: {names}{more} did not come", missing
    )
