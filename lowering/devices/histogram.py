"""Adds up the misses of many reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lowering.launch.tables import Table

REPORT_VERSION = 1


@dataclass(slots=True)
class Bar:
    """One kind of miss. `device` is empty for the generic lowering."""

    key: str
    device: str
    fallback: str
    count: int = 0
    reports: set[int] = field(default_factory=set)
    reasons: Counter[str] = field(default_factory=Counter)
    sources: Counter[str] = field(default_factory=Counter)


def histogram(reports: Iterable[Table]) -> tuple[list[Bar], int]:
    """The bars, tallest first, and how many records were left out for want of a key."""
    bars: dict[tuple[str, str, str], Bar] = {}
    keyless = 0
    for number, report in enumerate(reports):
        report.expect_version("schema_version", REPORT_VERSION)
        for record in report.rows("misses"):
            if not (key := record.text("key")):
                keyless += 1
                continue
            count = record.integer("count", 1, 2**63)
            identity = (key, record.text("device"), record.text("fallback"))
            bar = bars.setdefault(identity, Bar(*identity))
            bar.count += count
            bar.reports.add(number)
            for name, tally in (("reason", bar.reasons), ("source", bar.sources)):
                if text := record.text(name):
                    tally[text] += count
    order = sorted(bars.values(), key=lambda b: (-b.count, b.key, b.device, b.fallback))
    return order, keyless
