"""The communicator behind a process group and its subgroups, from joining to leaving."""

import contextlib
import hashlib
import threading
import weakref
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Protocol

from torch._C._distributed_c10d import Store
from torch.distributed import DistError

import allrail
from allrail import _native
from allrail._communicator import Setting
from allrail.torch import _rendezvous
from allrail.torch._staging.devices import has_accelerator
from allrail.torch._staging.messages import Messages
from allrail.torch._staging.tasks import Staging
from allrail.torch._store_keeper import StoreKeeper
from allrail.torch._watchers import Watchers

# A started job can run without its coordinator, so lingering need only cover the last replies.
_LINGER_SECONDS = 2.0
# A standalone coordinator serves one job at a time, so only a process's first job may use it.
_is_first = iter([True])
_lingering: list[threading.Thread] = []


class Backend(Protocol):
    def make_held_calls(self) -> None: ...
    def detach(self) -> None: ...


class TorchJob:
    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        settings: dict[str, Setting],
        is_default: bool,
    ) -> None:
        seconds = timeout.total_seconds()
        self._coordinator: _native.Coordinator | None = None
        self._store_keeper: StoreKeeper | None = None
        self.backends: weakref.WeakSet[Backend] = weakref.WeakSet()
        if rank == 0:
            # An earlier job's coordinator may still have the port.
            while _lingering:
                _lingering.pop().join()
            standalone = is_default and _native.torch_standalone() and next(_is_first, False)
            invitation, self._coordinator = _rendezvous.invite(store, size, seconds, standalone)
            if is_default and size > 1:
                self._store_keeper = StoreKeeper(store)
        else:
            invitation = _rendezvous.await_invitation(store, rank, seconds)
        try:
            # Everything that identifies a job is given, since an outer launcher may have set it.
            admitted = allrail.admit(
                rank=rank,
                world_size=size,
                coordinator=invitation.coordinator,
                standalone=True,
                token=invitation.token,
                job=invitation.job,
                timeout=seconds,
                startup_timeout=seconds,
                **settings,
            )
            # Whether any rank has one. If so, ranks must agree on how to make each long call.
            (least,) = admitted.agree("accelerators", seconds).minimum([2 - has_accelerator()])
            self.has_accelerators = least == 1
            self._close_seconds = admitted._native.close_timeout
            self.communicator = admitted.connect()
        except BaseException:
            self._stop_coordinator()
            raise
        self.communicator._native.keep_links_after_loss()
        # The group of all ranks that the job still has.
        self.world: allrail.Group = self.communicator
        # Ranks can shrink the job together only if this is the same on all of them.
        self.lineage = invitation.id
        # Set from a failed attempt to shrink, which may have cleared the job's first failure.
        self._known_culprits: set[int] | None = None
        self.watchers = Watchers(self.communicator.abort)
        self.staging = Staging(self.communicator)
        self.messages = Messages(self.staging)
        # Unlike atexit, this also runs in workers of multiprocessing, and never in a forked child.
        self._finalizer = Finalize(None, self._leave, exitpriority=0)

    def culprits(self) -> set[int]:
        """The ranks, as they first joined, that are at fault for the job's failure."""
        if self._known_culprits is not None:
            return self._known_culprits
        try:
            self.communicator.health()
        except allrail.Error as error:
            return set(error.ranks)
        return set()

    def shrink(self, survivors: list[int], seconds: float) -> None:
        """Goes on with only these of the job's first ranks. All groups so far end."""
        self.lineage = hashlib.sha256(f"{self.lineage} {survivors}".encode()).hexdigest()
        self._known_culprits = self.culprits()
        try:
            self.world = allrail.Group(self.communicator._native.shrink(survivors, seconds))
        except (allrail.RankLostError, allrail.RankLeftError) as error:
            # Not those that a timeout names, which may only have made another attempt.
            self._known_culprits.update(error.ranks)
            raise
        self._known_culprits = None
        for backend in list(self.backends):
            backend.detach()

    def close(self) -> None:
        """Finishes the queued calls and leaves. Raises only a mismatch that no call has raised."""
        self._finalizer()

    def _leave(self) -> None:
        for backend in list(self.backends):
            backend.make_held_calls()
        self.staging.finish(self._close_seconds)
        reported = allrail.MismatchError._latest
        try:
            self.communicator.close()
        except allrail.Error as error:
            # A rank that only sent may otherwise never hear that its results are wrong.
            if isinstance(error, allrail.MismatchError) and str(error) not in reported:
                raise
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        self.staging.close()
        self.watchers.close()
        keeper = self._store_keeper
        self._store_keeper = None
        if self._coordinator is None or not threading.main_thread().is_alive():
            self._stop_coordinator()
            return
        # Rank 0 does not wait for the others to leave.
        linger = threading.Thread(None, self._stop_coordinator, "allrail-linger")
        linger.start()
        _lingering.append(linger)
        if keeper is not None:
            # A store that is served elsewhere may have gone.
            with contextlib.suppress(DistError):
                keeper.begin(linger.join)

    def _stop_coordinator(self) -> None:
        if self._coordinator is not None:
            self._coordinator.close(_LINGER_SECONDS)
