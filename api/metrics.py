"""The metrics of several engines as one page for Prometheus, on which each sample has its model as a label."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

PROMETHEUS_TEXT = "text/plain; version=0.0.4"


@dataclass(frozen=True)
class _Collector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def merge_metrics(pages: Iterable[tuple[str, str]]) -> bytes:
    """Each page comes with its model's name. The format allows a metric only one block, so they cannot be joined."""
    merged: dict[str, Metric] = {}
    for model, page in pages:
        for family in text_string_to_metric_families(page):
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += [sample._replace(labels=sample.labels | {"model": model}) for sample in family.samples]
    return generate_latest(_Collector(merged.values()))
