"""Which of rank 0's addresses the other ranks can reach. Nothing here sends a packet."""

import ctypes
import socket
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address
from typing import TypedDict

from allrail import InvalidError, _native


class Host(TypedDict):
    """What a rank knows of its host. Addresses that only work locally are left out."""

    addresses: list[str]
    towards_store: str | None


def this_host(store_host: str | None) -> Host:
    return {
        "addresses": sorted({str(each.ip) for each in _interfaces() if _is_routable(each.ip)}),
        "towards_store": _source_for(store_host) if store_host else None,
    }


def choose(own: Host, others: Sequence[Host]) -> str:
    """The coordinator's address, which rank 0 (`own`) gives to the other ranks."""
    if fixed := _native.control_address():
        return fixed

    # An address that rank 0 has too, such as that of Docker's bridge, cannot identify another host.
    ours = set(own["addresses"])
    remote = [host for host in others if not ours.issuperset(host["addresses"])]
    if not remote:
        return "127.0.0.1"

    # All ranks reach the store, so its network is known to work. On the store's own host, the
    # store's name may resolve to loopback. Then use the route to a remote rank's address on that
    # network.
    if own["towards_store"]:
        return own["towards_store"]
    for host in remote:
        if host["towards_store"] and (source := _source_for(host["towards_store"])):
            return source

    targets = [address for address in remote[0]["addresses"] if address not in ours]
    routes = [(source, target) for target in targets if (source := _source_for(target))]
    if not routes:
        raise InvalidError(f"rank 0 has no route to the host with {', '.join(targets)}")
    networks = [interface.network for interface in _interfaces()]

    def distance(route: tuple[str, str]) -> tuple[bool, int, int]:
        """A shared subnet is best, then IPv4, then the longest common prefix."""
        source, target = map(ip_address, route)
        shared = any(target in network for network in networks)
        return not shared, source.version, int(source) ^ int(target)

    return min(routes, key=distance)[0]


def _is_routable(ip: IPv4Address | IPv6Address) -> bool:
    return not ip.is_loopback and not (ip.version == 6 and ip.is_link_local)


def _source_for(host: str) -> str | None:
    """The source address of packets to `host`, or None if it is missing or only works locally."""
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, target in sorted(targets):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                source = ip_address(probe.getsockname()[0])
        except OSError:
            continue
        if _is_routable(source):
            return str(source)
    return None


class _Interface(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def _interfaces() -> Iterator[IPv4Interface | IPv6Interface]:
    """Every address of this host, which Python's library has no way to list."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "allrail cannot list this host's addresses")
    try:
        place = first.value
        while place:
            interface = _Interface.from_address(place)
            place = interface.next
            address = interface.address
            family = address and ctypes.c_ushort.from_address(address).value
            if family == socket.AF_INET:
                yield IPv4Interface(_address_and_prefix(interface, 4, 4))
            elif family == socket.AF_INET6:
                yield IPv6Interface(_address_and_prefix(interface, 8, 16))
    finally:
        libc.freeifaddrs(first)


def _address_and_prefix(interface: _Interface, offset: int, length: int) -> tuple[bytes, int]:
    mask = ctypes.string_at(interface.netmask + offset, length)
    return ctypes.string_at(interface.address + offset, length), int.from_bytes(mask).bit_count()
