"""Turning a report into files: a page, Markdown, CSV and Prometheus's text format."""

import base64
import re
from collections.abc import Iterable, Mapping

import jinja2
import pandas as pd
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from nvmebench.files import printable
from nvmebench.report.content import MAX_LISTED, Content, Metric
from nvmebench.report.figures import Panel

_METRIC_HELP = {
    "run_timestamp_seconds": "When the run began.",
    "verdict": "1 for the verdict that the label names.",
    "warnings": "The run's warnings and errors.",
    "speed_bytes_per_second": "The chosen setting's speed, over all ranks on the drive.",
    "speed_ratio": "A recheck's speed over that of its reference.",
    "speed_ratio_low": "The lower end of that ratio's 95% interval.",
    "speed_ratio_high": "The upper end of that ratio's 95% interval.",
    "slower": "1 if a recheck found the drive slower, and 0 if it ruled that out.",
    "lagging": "1 if the drive lags behind the others in a recheck.",
    "step_seconds": "The time for one step of the job.",
    "peak_ram_bytes": "The job's peak RAM on a node.",
    "disk_used_ratio": "The share of the disk's rated writes that is used up.",
    "disk_temperature_celsius": "The disk's temperature when the run began.",
    "disk_throttle_events": "How often the disk has slowed down to cool, over its life.",
    "disk_media_errors": "The disk's media errors, over its life.",
}


def _data_url(panel: Panel) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(panel.svg).decode()}"


def render_page(content: Content) -> str:
    """One HTML file that needs nothing else."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nvmebench.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
    )
    return environment.get_template("page.html.j2").render(**vars(content), data_url=_data_url, most=MAX_LISTED)


def _escaped(value: str) -> str:
    """Nothing in a path or a host name can become markup, a link or a mention."""
    return re.sub(r"([\\`*_\[\]<>|~$&#!@]|:(?=//))", r"\\\1", " ".join(printable(value).split()))


def _code_block(value: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", value)))
    return f"{fence}\n{printable(value)}\n{fence}"


def render_markdown(content: Content) -> str:
    """For pasting into a ticket."""
    table = content.table
    rows = [map(_escaped, table.header), ["---"] * len(table.header), *(map(_escaped, row) for row in table.rows)]
    parts = [
        f"**{_escaped(content.headline)}**",
        "\n".join(f"- {fact.name}: {_escaped(fact.text)}" for fact in content.subject),
        *map(_escaped, content.remarks),
        "\n".join(f"| {' | '.join(row)} |" for row in rows) if table.rows else "",
        _escaped(table.caption),
        *(f"{title}:\n\n{_code_block(text)}" for title, text in content.blocks),
        "\n".join(f"- {finding.severity.capitalize()}: {_escaped(str(finding))}" for finding in content.findings),
        "\n".join(f"- {fact.name}: {_escaped(fact.text)}" for fact in content.facts if not fact.is_code),
        *(f"{fact.name}:\n\n{_code_block(fact.text)}" for fact in content.facts if fact.is_code),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _csv_cell(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)


def render_csv(by_run: Mapping[str, pd.DataFrame]) -> bytes:
    """One file, with each run's label in the first column."""
    cleaned = [frame.astype(object).apply(lambda column: column.map(_csv_cell)) for frame in by_run.values()]
    text: str = pd.concat(cleaned, keys=map(printable, by_run), names=["run"]).reset_index("run").to_csv(index=False)
    return text.encode()


def render_prometheus(metrics: Iterable[Metric]) -> bytes:
    """For node_exporter's textfile collector."""
    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for metric in metrics:
        if metric.value is not None:
            if metric.name not in gauges:
                name = f"nvmebench_{metric.name}"
                gauges[metric.name] = Gauge(name, _METRIC_HELP[metric.name], list(metric.labels), registry=registry)
            gauges[metric.name].labels(**{k: printable(text) for k, text in metric.labels.items()}).set(metric.value)
    return generate_latest(registry)
