"""Whether gds_handle really bypassed the CPU. DeepSpeed itself never notices cuFile falling back."""

import re
from collections.abc import Iterable

from nvmebench.host.gpu import KernelPath
from nvmebench.search.samples import Sample

DIRECT, COMPATIBILITY, UNKNOWN = "direct", "compatibility mode", "unknown"
# For the whole process, for one file, and for one transfer.
_FALLBACK = re.compile(r"compatible mode|compat mode enabled|IO mode: POSIX|using posix", re.IGNORECASE)
# The text of an error, after its place in cuFile's source.
_ERROR = re.compile(r"\] ERROR +\S+ (.*)")


def logged_cause(log: str) -> str:
    """What to add to a failure. DeepSpeed prints only cuFile's last error, and the first in its log is the cause."""
    first = _ERROR.search(log)
    if not first:
        return ""
    needs_udev = " cuFile needs udev's records of the drive. In a container, mount /run/udev read-only."
    return f"\nThe first error in cuFile's log: {first[1]}.{needs_udev if 'udev' in first[1] else ''}"


def mode_of_process(needs_fallback: bool, log: str, kernel_path: KernelPath) -> tuple[str, str]:
    """The mode, and the evidence for it."""
    if needs_fallback:
        return COMPATIBILITY, "it failed with CUFILE_ALLOW_COMPAT_MODE=false and worked with true"
    for line in log.splitlines():
        # cuFile's messages about P2PDMA can contain the same phrase without meaning a fallback.
        if (said := _FALLBACK.search(line)) and "p2p" not in line.lower():
            return COMPATIBILITY, f"cufile.log says: {said[0]}"
    if kernel_path.is_direct is False:
        return UNKNOWN, f"no fallback was reported, but {kernel_path.evidence}"
    return DIRECT, f"it worked with CUFILE_ALLOW_COMPAT_MODE=false, and {kernel_path.evidence}"


def mode_of_run(samples: Iterable[Sample]) -> tuple[str, str] | None:
    """It is direct only if it was so in every sample."""
    seen = {sample.notes.gds_mode: sample.notes.gds_evidence or "" for sample in samples}
    return next(((mode, seen[mode]) for mode in (COMPATIBILITY, UNKNOWN, DIRECT) if mode in seen), None)
