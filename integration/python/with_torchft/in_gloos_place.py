"""A pytest plugin that runs torchft's own tests with allrail's process group in place of Gloo's."""

from unittest import TestCase

import torchft.process_group

from allrail.torch.torchft import ProcessGroupAllrail

# The tests of torchft's other process groups.
OTHER_GROUPS = ("baby", "nccl", "xccl", "torchcomms")
# Some tests match the words of Gloo's errors. These are allrail's words for the same causes.
WORDS = {
    "Connection closed by peer": "rank 2 has left",
    "timeout after 10ms": "timed out after 0.01s: rank 1 did not come",
}


def assert_raises_in_either_words(
    test, kind, pattern, *arguments, original=TestCase.assertRaisesRegex
):
    for gloos, own in WORDS.items():
        pattern = pattern.replace(gloos, f"{gloos}|{own}")
    return original(test, kind, pattern, *arguments)


torchft.process_group.ProcessGroupGloo = ProcessGroupAllrail
TestCase.assertRaisesRegex = assert_raises_in_either_words


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if any(name in item.nodeid.lower() for name in OTHER_GROUPS)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]
