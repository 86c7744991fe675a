"""Leaves out the tests of what the installed PyTorch does not have."""

import torch

# These run only when they are named, since their device changes PyTorch for the whole process.
collect_ignore = ["device"]


def pytest_configure(config):
    config.addinivalue_line("markers", "since(version): needs what that PyTorch introduced")
    config.addinivalue_line("markers", "before(version): is about a limit of earlier versions")


def applies(item):
    return all(torch.__version__ >= mark.args[0] for mark in item.iter_markers("since")) and all(
        torch.__version__ < mark.args[0] for mark in item.iter_markers("before")
    )


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
