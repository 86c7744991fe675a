"""The shard store."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import allrail

ALLRAIL = Path(sys.executable).with_name("allrail")
EXAMPLE = Path(__file__).parents[3] / "examples/prefix_cache.py"


def test_any_buffers_go_in_and_come_out(each, tmp_path):
    def run(world):
        with world.open_store(tmp_path / str(world.rank), " 1 MiB", model="m") as store:
            values = numpy.full(3 + world.rank, 1.5, "float16")
            store.put(numpy.array([1, 2, 3]), b"ab", values)
            store.put("nothing")
            assert store.list() == ["nothing", (1, 2, 3)] and store.capacity == 1 << 20
            assert store.get([1, 2, 3]) == b"ab" + values.tobytes()
            head = bytearray(2)
            rest = numpy.empty_like(values)
            assert store.get_into((1, 2, 3), head, rest) and (rest == values).all()
            with pytest.raises(allrail.StorageError, match="8 bytes, but the buffers have 2"):
                store.get_into((1, 2, 3), head)
            assert store.truncate([1, 2, 3], [1], 2) and store.longest_prefix([1, 2, 3]) == 1
            assert store.delete([1]) and store.get([1]) is None
            with pytest.raises(allrail.Error, match="not contiguous"):
                store.put("mixed", values[:: 1 + world.rank % 2])
            for key in (b"bytes", [-1], 7, ["a"]):
                with pytest.raises(allrail.InvalidError, match="a key is"):
                    store.get(key)
        with pytest.raises(allrail.ClosedError):
            store.list()
        with pytest.raises(allrail.RefusedError, match='rank 1 declined: its budget is "lots"'):
            world.open_store(
                tmp_path / str(world.rank), "lots" if world.rank == 1 else 1, model="m"
            )

    each(run)


def test_callbacks_serve_rank_0(each, tmp_path):
    class Cache(allrail.Shards):
        def __init__(self):
            self.seen = []

        def supply(self, key):
            return {"a": [b"12", b"345"]}[key]

        def receive(self, key, shard):
            head = bytearray(1)
            shard.read_into(head)
            self.seen.append((key, shard.length, head + shard.read()))

        def failed(self, key, error):
            self.seen.append((key, error.rank))

    def run(world):
        with world.open_store(tmp_path / str(world.rank), 1 << 20) as store:
            if world.rank:
                store.serve(cache := Cache())
                assert cache.seen == [("b", 1), ("a", 5, b"12345")]
                return
            store.put("a", b"own")
            with pytest.raises(allrail.StorageError, match=r"on rank 1, .*KeyError"):
                store.put("b", b"")
            assert store.get("a") == b"own"

    each(run)


def test_ctrl_c_ends_a_wait_and_tells_the_others(pair, tmp_path):
    script = f"""
        store = world.open_store({str(tmp_path / "1")!r}, 9999)
        try:
            print("open")
            store.list()
        except KeyboardInterrupt:
            print("interrupted")
    """
    world, other = pair(script)
    with world.open_store(tmp_path / "0", 9999) as store:
        assert other.line() == "open"
        other.process.send_signal(signal.SIGINT)
        assert other.line() == "interrupted" and other.status() == 0
        with pytest.raises(allrail.Error, match="rank 1"):
            store.list()


def test_the_example_reuses_prefixes_across_runs_and_falls_back_on_another_size(tmp_path):
    def run(ranks, folder, *prompts):
        command = [ALLRAIL, "run", "-n", ranks, "--no-prefix", sys.executable, EXAMPLE]
        return subprocess.check_output(
            [*command, tmp_path / folder, *prompts], text=True, timeout=60
        )

    cold = run("2", "cold", "hello there")
    run("2", "warm", "hello")
    assert run("2", "warm", "hello there") == cold.replace("0 of 11", "5 of 11", 1) != cold
    assert "going on with a local cache" in run("1", "warm", "hello")
