"""Keeps rank 0's TCP store up between one default group and the next.

With `env://` or `tcp://`, rank 0 serves the store, and PyTorch stops it with the group. A quicker
rank may by then have connected to it for the next group. If the store is still there, the next
`init_process_group` of rank 0 takes it over.
"""

import os
import re
import threading
from collections.abc import Callable

from torch._C._distributed_c10d import Store, TCPStore

from allrail.torch import _rendezvous

# PyTorch gives these prefixes to the keys of a store that it has made, and of the default group.
_ALL_GROUPS = "default_pg/"
_DEFAULT_GROUP = "default_pg/0//cpu//"
_OF_A_BACKEND = re.compile("//(cpu|cuda|xpu)//")
# A rank that comes later than this after the last has left finds no store, and waits for the next.
_GRACE_SECONDS = 1.0

_kept: set["Handover"] = set()


class Handover:
    """Made by rank 0 once all ranks of a default group have come."""

    def __init__(self, store: Store) -> None:
        _kept.clear()
        self._store = store
        self._arrivals = _rendezvous.arrivals(store)

    def begin(self, wait_for_leavers: Callable[[], None]) -> None:
        """Keeps the store until the others have left, and after that only if one has come back."""
        server = _rendezvous.underlying(self._store)
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not isinstance(server, TCPStore) or is_torchruns:
            return
        keys = [key for key in server.list_keys() if key.startswith(_ALL_GROUPS)]
        if not keys:
            return
        # Other backends expect a fresh store, and would dial the addresses that they find.
        for key in keys:
            if _OF_A_BACKEND.search(key) and not key.startswith(_DEFAULT_GROUP):
                server.delete_key(key)
        _kept.add(self)
        threading.Thread(None, self._end, "allrail-linger", [wait_for_leavers]).start()

    def _end(self, wait_for_leavers: Callable[[], None]) -> None:
        wait_for_leavers()
        threading.main_thread().join(_GRACE_SECONDS)
        if _rendezvous.arrivals(self._store) == self._arrivals:
            _kept.discard(self)
