"""Error feedback: what compression rounds away in one step is added in the next."""

from collections.abc import Hashable

import torch
from torch import Tensor


class Residuals:
    """What this rank has rounded away from each bucket of gradients."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Hashable, Tensor]] = {}
        self._have_overflowed = False

    def take(self, index: int, contents: Hashable, gradients: Tensor) -> Tensor:
        """The residual of bucket `index`. It starts again from zero if `contents` has changed.

        Each round must take its buckets in order, after the last round's calls have ended.
        """
        if index == 0 and self._have_overflowed:
            # That step was skipped, and its finite gradients may have been huge.
            self._kept.clear()
            self._have_overflowed = False
        if index not in self._kept or self._kept[index][0] != contents:
            zeros = torch.zeros(gradients.numel(), dtype=torch.float32, device="cpu")
            self._kept[index] = contents, zeros
        return self._kept[index][1]

    def note_result(self, average: Tensor) -> None:
        """Must see each bucket's result, to learn of an overflow."""
        if not is_finite(average):
            self._have_overflowed = True


def is_finite(gradient: Tensor) -> bool:
    values = gradient.to_dense()
    # A sum is far quicker, and finite only if all its terms are.
    return bool(values.sum().isfinite() or values.isfinite().all())
