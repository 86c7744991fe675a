"""Ctrl-C, exit and fork."""

import signal
import socket

import numpy as np
import pytest

import allrail

INTERRUPTED = """
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {}
except KeyboardInterrupt:
    print("interrupted")
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "wait",
    [
        "world.barrier()",
        "world.receive(bytearray(1))",
        "world.named_barrier('never')",
        "world.subgroup([1, 0]).queue.barrier().wait_for(3600)",
        "world.queue.barrier(); world.close()",
    ],
)
def test_ctrl_c_ends_a_wait_and_tells_the_peers(pair, wait):
    world, other = pair(INTERRUPTED.format(wait), close_timeout="1h")
    group = world.subgroup([1, 0])
    assert other.line() == "interrupted"
    with pytest.raises(allrail.AbortedError, match="interrupted by KeyboardInterrupt") as end:
        group.receive(bytearray(1), 0)
    assert end.value.rank == 1


@pytest.mark.parametrize("wait", ["allrail.connect()", "allrail.connect_node(2, [5])"])
def test_ctrl_c_ends_start_up(start, wait):
    assert start(INTERRUPTED.format(wait)).line() == "interrupted"


def test_ctrl_c_in_start_up_tells_the_peers(start, settings):
    other = start("admitted = allrail.admit()" + INTERRUPTED.format("admitted.connect()"))
    admitted = allrail.admit(rank=0, world_size=2, **settings)
    assert other.line() == "interrupted"
    with pytest.raises(allrail.AbortedError, match="interrupted by KeyboardInterrupt") as end:
        admitted.connect()
    assert end.value.rank == 1


def test_a_handler_that_does_not_raise_leaves_the_wait_alone(pair):
    world, other = pair("""
        signal.signal(signal.SIGALRM, lambda *_: print("handled"))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        world.barrier()
    """)
    assert other.line() == "handled"
    world.barrier()
    assert other.status() == 0


def test_exit_finishes_queued_calls_and_leaves(pair):
    world, other = pair("world.queue.all_reduce(numpy.ones(1 << 20))", close_timeout="1min")
    world.all_reduce(values := np.ones(1 << 20))
    assert (values == 2).all() and other.status() == 0
    with pytest.raises(allrail.RankLeftError):
        world.barrier()


def test_an_uncaught_exception_reaches_the_peers_and_waiting_threads(pair):
    script = "threading.Thread(target=world.barrier).start()\nworld.queue.barrier()\n1 / 0"
    world, other = pair(script, close_timeout="1h")
    assert other.status() == 1
    with pytest.raises(allrail.AbortedError, match="rank 1 aborted: ZeroDivisionError"):
        world.receive(bytearray(1))


def test_exit_does_not_wait_for_daemon_threads(pair):
    script = """
        import time
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(1)  # The threads wake while the interpreter is shutting down.
        slow = Slow()
        never = lambda: allrail.connect(coordinator="127.0.0.1:" + port, rank=0, token="other")
        port = (host := allrail._native.Coordinator("127.0.0.1", "other")).address.split(":")[1]
        for wait in world.barrier, lambda: world.receive(bytearray(1)), never:
            threading.Thread(target=wait, daemon=True).start()
        time.sleep(0.3)
    """
    _, other = pair(script, close_timeout=0.5)
    assert other.status() == 0


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_child_can_neither_use_nor_disturb_the_communicator(pair, transport):
    script = """
        group = world.subgroup([0, 1])
        pending = group.queue.all_reduce(values := numpy.ones(4))
        if os.fork() == 0:
            for use in world.barrier, group.barrier, pending.wait, world.health, world.close:
                try:
                    use()
                except allrail.ClosedError as error:
                    print(error)
            del world, group, pending, use
            sys.exit()
        print(os.wait()[1])
        pending.wait()
        world.all_reduce(values)
    """
    world, other = pair(script, transport=transport)
    for _ in range(5):
        assert other.line().endswith("the process that this one was forked from")
    assert other.line() == "0"
    world.subgroup([0, 1]).all_reduce(values := np.ones(4))
    world.all_reduce(values)
    assert (values == 4).all() and other.status() == 0


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_child_does_not_hide_its_parents_death(pair, transport):
    script = """
        world.barrier()
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """
    # So only closed sockets can give the death away.
    world, other = pair(script, transport=transport, heartbeat_timeout="1h")
    world.barrier()
    assert other.line() == "forked"
    other.process.send_signal(signal.SIGKILL)
    with pytest.raises(allrail.RankLostError) as lost:
        world.barrier()
    assert lost.value.rank == 1


def test_a_child_of_rank_0_does_not_keep_the_coordinators_port(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    script = """
        world = allrail.connect()
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """
    alone = {"rank": 0, "world_size": 1, "standalone": False}
    parent = start(script, coordinator=f"127.0.0.1:{address[1]}", **alone)
    assert parent.line() == "forked"
    parent.process.kill()
    parent.status()
    with socket.create_server(address) as successor:
        assert successor.getsockname() == address


def test_a_child_can_join_a_job_of_its_own(pair):
    _, other = pair("""
        if os.fork() == 0:
            host = allrail._native.Coordinator("127.0.0.1", "secret")
            with allrail.connect(rank=0, world_size=1, coordinator=host.address) as own:
                own.all_reduce(b"a", out=(out := bytearray(1)))
            print(out.decode())
            sys.exit()
        print(os.wait()[1])
    """)
    assert (other.line(), other.line()) == ("a", "0")
