"""torchft's tests of the collectives that it skips for Gloo. Needs the plugin `in_gloos_place`."""

from torchft import process_group_test as suite


class TestOtherCollectives(suite.MultiPgBaseTest):
    WORLD_SIZE = 3

    def test_each_works_and_fails_when_a_rank_has_left(self):
        assert type(self.pg_pool[0]).__name__ == "ProcessGroupAllrail"
        for collective in suite.NormalGlooMultiPgTest.SKIP:
            self._run_with_resiliency(collective)
