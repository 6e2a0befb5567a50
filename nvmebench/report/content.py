"""What a report says, whatever its format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from nvmebench.findings import Finding
from nvmebench.report.figures import Section

# What is shown, and what it is sorted by.
Cell = tuple[str, float | str]
# A page shows no more rows than this in one table. The CSV files have all.
MAX_LISTED = 500


def number_cell(value: float | None, show: Callable[[float], str] = "{:.2f}".format) -> Cell:
    return ("", "") if value is None or pd.isna(value) else (show(value), float(value))


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    caption: str = ""


@dataclass(frozen=True)
class Listing:
    """A long table that the reader can sort."""

    header: tuple[str, ...]
    rows: Sequence[Sequence[Cell]]
    title: str = "All settings"
    caption: str = (
        "Medians of the search's own samples, so those of the leaders are probably too high. Place is the rank that "
        "the search estimates, allowing for drift and noise."
    )
    # Further rows that were not even made.
    left_out: int = 0


@dataclass(frozen=True)
class Fact:
    name: str
    text: str
    is_code: bool = False


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]
    # None is left out.
    value: float | None


@dataclass(frozen=True, kw_only=True)
class Content:
    """The page of one run or of several, with its figures drawn."""

    headline: str
    # The headline's class in the page's style sheet.
    tone: str
    # Host, drive, date and job, at the top.
    subject: list[Fact]
    remarks: Sequence[str]
    # Titled blocks of text to copy.
    blocks: Sequence[tuple[str, str]]
    findings: list[Finding]
    table: Table
    sections: list[Section]
    facts: list[Fact]
    listing: Listing | None = None
