"""Installs the device before any group is made."""

import devices  # noqa: F401
