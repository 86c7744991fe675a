"""Keeps rank 0's TCP store running between one default group and the next.

With `env://` or `tcp://`, rank 0 serves the store, and PyTorch stops the store with the group. By
then a quicker rank may have connected to it for the next group. If the store is still running, rank
0's next `init_process_group` reuses it.
"""

import os
import re
import threading
from collections.abc import Callable

from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.distributed_c10d import _world

from allrail.torch import _rendezvous
from allrail.torch._versions import CAN_LIST_KEYS

# PyTorch gives these prefixes to the keys of a store that it has made, and of the default group.
_ALL_GROUPS = "default_pg/"
_DEFAULT_GROUP = "default_pg/0//cpu//"
_OF_A_BACKEND = re.compile("//(cpu|cuda|xpu)//")
# How long the store is kept after the last rank has left. A later rank waits for the next store.
_GRACE_SECONDS = 1.0

_kept: set["StoreKeeper"] = set()


class StoreKeeper:
    """Rank 0 creates this once all ranks of a default group have arrived."""

    def __init__(self, store: Store) -> None:
        _kept.clear()
        self._store = store
        self._arrivals = _rendezvous.arrivals(store)

    def begin(self, wait_for_leavers: Callable[[], None]) -> None:
        """Keeps the store until the other ranks have left, and longer if one has reconnected."""
        server = _rendezvous.underlying(self._store)
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not isinstance(server, TCPStore) or is_torchruns:
            return
        if not server.check([_DEFAULT_GROUP + _rendezvous.ROUND]):
            return
        if not CAN_LIST_KEYS and _world.group_count > 1:
            return  # The other groups may have left keys, which cannot be found.
        keys = server.list_keys() if CAN_LIST_KEYS else []
        # Other backends expect a fresh store, and would dial the addresses that they find.
        for key in keys:
            is_a_backends = key.startswith(_ALL_GROUPS) and _OF_A_BACKEND.search(key)
            if is_a_backends and not key.startswith(_DEFAULT_GROUP):
                server.delete_key(key)
        _kept.add(self)
        threading.Thread(None, self._end, "allrail-linger", [wait_for_leavers]).start()

    def _end(self, wait_for_leavers: Callable[[], None]) -> None:
        wait_for_leavers()
        threading.main_thread().join(_GRACE_SECONDS)
        if _rendezvous.arrivals(self._store) == self._arrivals:
            _kept.discard(self)
