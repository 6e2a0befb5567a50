"""Proving that bytes arrived.

The last word of every 4 KiB page names the write that it belongs to and its own position. A block that is missing,
misplaced or left over from an earlier write cannot carry the right one, and a checksum covers the rest.
"""

import secrets
from typing import NamedTuple

import numpy as np
import torch

from nvmebench.drive.child.timing import DataError
from nvmebench.units import MIB

_WORDS_PER_PAGE = 512
_CHUNK_WORDS = 2 * MIB


class Seal(NamedTuple):
    """What the last write put into a file."""

    first_stamp: int
    checksum: int


def _stamps(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int64)[_WORDS_PER_PAGE - 1 :: _WORDS_PER_PAGE]


def _checksum(tensor: torch.Tensor) -> int:
    return int(tensor.view(torch.int64).sum())


def randomise(tensor: torch.Tensor) -> None:
    """Incompressible contents, so that no drive or file system can take a short cut."""
    source = np.random.SFC64()
    for chunk in tensor.view(torch.int64).split(_CHUNK_WORDS):  # type: ignore[no-untyped-call]
        chunk.copy_(torch.from_numpy(source.random_raw(len(chunk)).view(np.int64)))


def seal(tensor: torch.Tensor) -> Seal:
    stamps, first = _stamps(tensor), 1 + secrets.randbits(62)
    stamps.copy_(first + torch.arange(len(stamps), device=tensor.device))
    return Seal(first, _checksum(tensor))


def wipe(tensor: torch.Tensor) -> None:
    _stamps(tensor).zero_()


def check(tensor: torch.Tensor, expected: Seal, *, whole: bool) -> None:
    stamps = _stamps(tensor)
    wrong = int((stamps != expected.first_stamp + torch.arange(len(stamps), device=tensor.device)).sum())
    if wrong:
        raise DataError(f"{wrong} of {len(stamps)} pages do not hold what was last written")
    if whole and _checksum(tensor) != expected.checksum:
        raise DataError("the contents differ from what was written")
