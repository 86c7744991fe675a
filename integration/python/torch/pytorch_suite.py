"""Runs PyTorch's own distributed tests for Gloo on three ranks, with allrail in Gloo's place."""

import argparse
import logging
import multiprocessing
import os
import sys
import unittest

RANKS = 3
# PyTorch 2.14.1 runs 90 tests without a GPU, and other versions a few more or fewer.
LEAST_PASSES = 80
# The tests that only Gloo can pass, each with the reason.
GLOO_ONLY = {
    "test_barrier_timeout_full_group": "It matches the words of Gloo's timeout.",
    "test_monitored_barrier_gloo": "It matches the words of Gloo's timeout.",
    "test_monitored_barrier_gloo_subgroup": "It matches the words of Gloo's timeout.",
    "test_monitored_barrier_gloo_rank_0_timeout": "It matches Gloo's words for a timeout of zero.",
    "test_ddp_logging_data_cpu": "It wants DDP's log to name Gloo, and to count Gloo's threads.",
}


def load(replaces_gloo: bool) -> type[unittest.TestCase]:
    """PyTorch's tests, whose decorators read the backend and its features on import."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS))
    os.environ["ALLRAIL_REPLACE_GLOO"] = str(replaces_gloo)
    # As under torchrun. OpenMP's threads would not survive the fork either.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("ALLRAIL_PROGRESS", "off")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler logs each start and stop.

    from torch.testing._internal.common_distributed import logger

    logger.setLevel(logging.WARNING)  # It would announce every worker.

    # DDP imports this on first use, which would cost every worker seconds.
    import torch._dynamo  # noqa: F401
    from torch.testing._internal.distributed.distributed_test import (
        DistributedTest,
        TestDistBackend,
    )

    class Suite(TestDistBackend, DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()  # type: ignore[no-untyped-call]
            # Spawned workers would each import PyTorch again, for every test.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def tearDown(self) -> None:
            # PyTorch looks at rank 0's exit code only, and would miss a crash of another rank.
            codes = [process.exitcode for process in self.processes]
            super().tearDown()  # type: ignore[no-untyped-call]
            if codes[0] == 0 and any(codes):
                self.fail(f"the ranks' exit codes were {codes}")

    for name, reason in GLOO_ONLY.items() if replaces_gloo else ():
        setattr(Suite, name, unittest.skip(reason)(lambda _: None))
    return Suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only tests with one of these in the name")
    parser.add_argument("--gloo", action="store_true", help="test Gloo itself, for comparison")
    parser.add_argument("-v", "--verbose", action="store_true", help="name each test as it runs")
    arguments = parser.parse_args()

    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in arguments.filters] or None
    tests = loader.loadTestsFromTestCase(load(replaces_gloo=not arguments.gloo))
    total = tests.countTestCases()
    result = unittest.TextTestRunner(verbosity=1 + arguments.verbose).run(tests)

    # A test that also fails in its tear-down is listed twice.
    failed = len({test.id() for test, _ in result.failures + result.errors})
    skipped = len(result.skipped)
    passed = total - skipped - failed
    print(f"{passed} passed, {skipped} skipped, {failed} failed")
    if not result.wasSuccessful():
        sys.exit(1)
    least = 1 if arguments.filters else LEAST_PASSES
    if passed < least:
        sys.exit(f"expected at least {least} to pass")


if __name__ == "__main__":
    main()
