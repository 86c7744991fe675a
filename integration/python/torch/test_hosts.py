"""Jobs across two hosts, which are network namespaces here. They need root and iproute2."""

import ctypes
import os
import shutil
import subprocess

import pytest
import torch.distributed as dist
from test_startup import check_sum
from test_training import EXAMPLES, losses_in
from workers import TORCHRUN, finish, join, launch, start

V4 = ("192.0.2.1/24", "192.0.2.2/24")
V6 = ("fd00::1/64 nodad", "fd00::2/64 nodad")


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@pytest.fixture
def hosts(request):
    """Two hosts and a cable. Each also has networks that lead nowhere, with lower addresses."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and iproute2")
    names = [f"allrail-torch-{os.getpid()}-{letter}" for letter in "ab"]
    for name in names:
        ip(f"netns add {name}")
        request.addfinalizer(lambda name=name: ip(f"netns delete {name}"))
    ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, (name, address) in enumerate(zip(names, request.param, strict=True)):
        ip(f"-n {name} link add bridge0 type veth peer name bridge1")
        ip(f"-n {name} address add 172.17.0.1/16 dev bridge0")
        ip(f"-n {name} address add 10.{number}.0.1/24 dev bridge0")
        ip(f"-n {name} address add {address} dev cable")
        for device in ("lo", "cable", "bridge0", "bridge1"):
            ip(f"-n {name} link set {device} up")
    return names


@pytest.mark.parametrize("hosts", [V4], ids=["IPv4"], indirect=True)
def test_torchrun_where_each_hosts_own_name_is_loopback(hosts, tmp_path):
    agents = []
    for number, name in enumerate(hosts):
        table = tmp_path / name
        table.write_text(
            f"127.0.0.1 localhost\n127.0.1.1 node{number}\n192.0.2.{2 - number} node{1 - number}\n"
        )
        # `ip netns exec` gives the mount a namespace of its own.
        setup = f'mount --bind {table} /etc/hosts && hostname node{number} && exec "$@"'
        agents.append(
            start(
                *("ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", setup, "sh"),
                *(*TORCHRUN, "--nnodes=2", f"--node-rank={number}", "--master-addr=node0"),
                *(f"--nproc-per-node={2 - number}", EXAMPLES / "ddp.py"),
            )
        )
    output = finish(*agents)
    assert "discover: 2 hosts" in output
    losses = losses_in(output)
    assert len(losses) == 20 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("method", ["file", "tcp"])
@pytest.mark.parametrize("hosts", [V4, V6], ids=["IPv4", "IPv6"], indirect=True)
def test_a_file_store_or_a_store_on_another_host_than_rank_0(hosts, method, request, tmp_path):
    address = request.node.callspec.params["hosts"][1].split("/")[0]
    if method == "file":
        # Now each address of the other host has a route, though only one of them works.
        for name in hosts:
            ip(f"-n {name} route add default dev bridge0")

    def body(rank):
        with open(f"/run/netns/{hosts[min(rank, 1)]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        if method == "file":
            store = dist.FileStore(str(tmp_path / "store"), 3)
        else:
            store = dist.TCPStore(address, 29500, 3, is_master=rank == 2)
        join(rank, 3, store)
        check_sum()
        dist.destroy_process_group()

    launch(3, body)


@pytest.mark.parametrize("hosts", [V4], ids=["IPv4"], indirect=True)
def test_ranks_that_can_only_be_reached_at_published_ports(hosts, tmp_path):
    for number, name in enumerate(hosts):
        own = f"203.0.113.{number + 1}"
        other = f"203.0.113.{2 - number}"
        ip(f"-n {name} route add {other} via 192.0.2.{2 - number}")
        published = " ".join(
            f"ip daddr {own} tcp dport {9000 + step} dnat to 192.0.2.{number + 1}:{7000 + step};"
            for step in range(3 - number)
        )
        rules = f"""table ip container {{
            chain ports {{ type nat hook prerouting priority -100; {published} }}
            chain wall {{
                type filter hook input priority 0; ct status dnat accept
                iifname cable ct state new drop
            }}
        }}"""
        subprocess.run(
            ["ip", "netns", "exec", name, "nft", "-f-"], input=rules, text=True, check=True
        )

    def body(rank):
        with open(f"/run/netns/{hosts[rank]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ.update(ALLRAIL_RAILS="cable", ALLRAIL_LISTEN=f"192.0.2.{rank + 1}:7000")
        os.environ.update(ALLRAIL_ADVERTISE=f"203.0.113.{rank + 1}:9000")
        for attempt in range(2):
            join(rank, 2, dist.FileStore(str(tmp_path / f"store{attempt}"), 2))
            check_sum()
            dist.destroy_process_group()

    launch(2, body)
