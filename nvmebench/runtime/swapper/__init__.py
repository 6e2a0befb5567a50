"""The optimizer swapper that takes the place of DeepSpeed's under `nvmebench run`. It computes the same bits.

`optimizer` steps ZeRO-3's sub-groups piece by piece, `states` moves the pieces between the drive and RAM, and `budget`
decides how many of them stay in RAM. The sizes here need no torch, so that estimates can use them too.
"""

from __future__ import annotations

from typing import NamedTuple

# The fp32 weights and Adam's two moments.
STATE_COUNT, FP32_BYTES = 3, 4
# While Adam works in one buffer, the others are written and filled again.
BUFFER_COUNT = 4
# Of the user's limit. The rest is for what the job takes faster than states can be written back.
USABLE_SHARE = 0.96
# DeepSpeed's Adam rounds a piece as it does the whole if the piece starts at a multiple of its widest vector loop.
# This is such a multiple, and in fp32 it is also a page, which is a whole number of sectors on any drive.
ALIGNMENT_ELEMENTS = 1024
_MOST_PIECE_ELEMENTS = 2**22
# So that the buffers stay small beside the states of a small model.
_LEAST_PIECES = 32


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Pieces(NamedTuple):
    """One rank's states, cut into pieces of equal length."""

    number: int
    elements: int
    # What DeepSpeed's own swapper would have locked for its buffers.
    stock_pool_bytes: int

    @staticmethod
    def of(sub_group_elements: list[int], buffer_count: int, parallelism: int) -> Pieces:
        """From the sizes of the swapped sub-groups, and the config's values. The buffers fit into DeepSpeed's pool."""
        total = sum(round_up(elements, ALIGNMENT_ELEMENTS) for elements in sub_group_elements)
        pool_elements = max(buffer_count, STATE_COUNT + 1) * max(sub_group_elements)
        most = min(_MOST_PIECE_ELEMENTS, pool_elements // (BUFFER_COUNT * STATE_COUNT + 2))
        number = max(_LEAST_PIECES, -(-total // most))
        elements = round_up(-(-total // number), ALIGNMENT_ELEMENTS * parallelism)
        return Pieces(-(-total // elements), elements, pool_elements * FP32_BYTES)

    @property
    def piece_bytes(self) -> int:
        return STATE_COUNT * FP32_BYTES * self.elements

    @property
    def total_bytes(self) -> int:
        return self.number * self.piece_bytes

    @property
    def locked_bytes(self) -> int:
        return BUFFER_COUNT * self.piece_bytes

    @property
    def buffer_bytes(self) -> int:
        """With room for one piece's widened gradients and its 16-bit weights."""
        return self.locked_bytes + (FP32_BYTES + 2) * self.elements

    @property
    def default_ram_bytes(self) -> int:
        """What holds states if the user sets no limit."""
        return max(0, self.stock_pool_bytes - self.buffer_bytes)

    def number_within(self, ram_bytes: float) -> int:
        return int(max(0, min(ram_bytes, self.total_bytes)) // self.piece_bytes)
