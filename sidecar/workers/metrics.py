"""Adds the workers' metrics to the main process's, so that a sidecar has one `/metrics`."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric

from sidecar.model import LaneKey

_SUMMED_GAUGES = ("process_resident_memory_bytes", "process_virtual_memory_bytes", "process_open_fds")


def summable(registry: CollectorRegistry) -> list[Metric]:
    return [found for found in registry.collect() if found.type != "gauge" or found.name in _SUMMED_GAUGES]


class MetricSums:
    """A worker's last counts outlast it, so that no counter falls when one is replaced."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._living: dict[int, list[Metric]] = {}
        self._dead: list[Metric] = []

    def update(self, answers: Mapping[int, list[Metric]], living: Iterable[int]) -> None:
        self._living |= answers
        for pid in self._living.keys() - living:
            self._dead = _sum(self._dead, [found for found in self._living.pop(pid) if found.type != "gauge"])

    def forget(self, key: LaneKey) -> None:
        lane = {"tenant": key.tenant, "table": str(key.table)}.items()
        for family in self._dead:
            family.samples = [sample for sample in family.samples if not lane <= sample.labels.items()]

    def collect(self) -> Iterator[Metric]:
        own = self._registry.collect()
        yield from _sum(own, self._dead, *self._living.values()) if self._living or self._dead else own


def _sum(*sources: Iterable[Metric]) -> list[Metric]:
    families: dict[str, Metric] = {}
    places: dict[object, int] = {}
    for family in (family for source in sources for family in source):
        empty = Metric(family.name, family.documentation, family.type)
        total = families.setdefault(family.name, empty).samples
        for sample in family.samples:
            place = places.setdefault((sample.name, *sorted(sample.labels.items())), len(total))
            if place == len(total):
                total.append(sample)
            else:
                total[place] = sample._replace(value=total[place].value + sample.value)
    return list(families.values())
