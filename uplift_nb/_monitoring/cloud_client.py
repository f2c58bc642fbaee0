"""Reads series through Google's own client, with one deadline for all that is asked."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil, floor, nan
from pathlib import Path
from time import monotonic
from typing import Any

from uplift_nb._core.errors import UpliftError

DEADLINE_S = 60.0
# A page must stay below the 4 MiB that a channel takes unless it is told otherwise.
PAGE_POINTS, MOST_POINTS = 20_000, 3_000_000
_KINDS = {2: "delta", 3: "cumulative"}
# The service's own words are not repeated: those about credentials can quote them.
_REFUSALS = {
    "PERMISSION_DENIED": "refused: the account needs roles/monitoring.viewer, and the API enabled",
    "UNAUTHENTICATED": "refused the credentials: run `gcloud auth application-default login`",
    "UNAVAILABLE": "cannot be reached, or the credentials could not be renewed",
    "RESOURCE_EXHAUSTED": "is over its quota: try again in a minute",
    "INVALID_ARGUMENT": "refused the request: check the project's ID and `metrics`",
}


class NotFound(Exception):
    """There is no such metric, or no such project."""


@dataclass(frozen=True)
class TimeSeries:
    resource: Mapping[str, str]
    labels: Mapping[str, str]
    kind: str  # "gauge", "delta" or "cumulative"
    unit: str
    points: dict[float, tuple[float, float]] = field(default_factory=dict)  # end: start, value


def one_of(label: str, values: Iterable[str]) -> str:
    return f"{label} = one_of({', '.join(json.dumps(value) for value in values)})"


@contextmanager
def opened(project: str, client: Any) -> Iterator["Reader"]:
    """A client of the user's is left open."""
    if client is not None:
        if not callable(getattr(client, "list_time_series", None)):
            raise UpliftError(f"client must be a MetricServiceClient, not {type(client).__name__}.")
        yield Reader(project, client)
        return
    try:
        from google import auth
        from google.cloud.monitoring_v3 import MetricServiceClient
    except ImportError:
        raise UpliftError(
            "Cloud Monitoring needs Google's client: pip install 'uplift-nb[cloud]'"
        ) from None
    try:
        _require_credentials_file()
        client = MetricServiceClient(credentials=auth.default()[0])
    except Exception as error:
        failure = type(error).__name__
    if client is None:
        raise UpliftError(
            f"No Google Cloud credentials could be loaded ({failure}). Run "
            "`gcloud auth application-default login`, or pass `client=`, as for a VM's own account."
        )
    with client:
        yield Reader(project, client)


def _require_credentials_file() -> None:
    """Without a key or a login in a file, Google's client would ask a metadata service."""
    from google.auth import _cloud_sdk

    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    stored = Path(path or _cloud_sdk.get_application_default_credentials_path()).read_bytes()
    if b"credential_source" in stored:  # a federated identity, which is fetched from such a service
        raise PermissionError


class Reader:
    def __init__(self, project: str, client: Any) -> None:
        self._project = project
        self._client = client
        self._end = monotonic() + DEADLINE_S
        self._points = 0

    def series(
        self, metric: str, where: str, start_s: float, end_s: float, *, has_points: bool = True
    ) -> list[TimeSeries]:
        """A series may go on from one page to the next."""
        request = {
            "name": f"projects/{self._project}",
            "filter": " AND ".join(filter(None, [f"metric.type = {json.dumps(metric)}", where])),
            "interval": {
                "start_time": {"seconds": floor(start_s)},
                "end_time": {"seconds": ceil(end_s)},
            },
            "view": "FULL" if has_points else "HEADERS",
            "page_size": PAGE_POINTS,
        }
        found: dict[object, TimeSeries] = {}
        while True:
            # The client's own paging would give each page a new deadline.
            page = next(iter(self._call(self._client.list_time_series, request).pages))
            if page.execution_errors:
                raise self._failure("gave only a part of its series: try again")
            for raw in type(page).pb(page).time_series:
                self._add(found, raw)
            if not page.next_page_token:
                return list(found.values())
            request["page_token"] = page.next_page_token

    def unit(self, metric: str) -> str:
        name = f"projects/{self._project}/metricDescriptors/{metric}"
        return str(self._call(self._client.get_metric_descriptor, {"name": name}).unit)

    def _add(self, found: dict[object, TimeSeries], raw: Any) -> None:
        self._points += len(raw.points)
        if self._points > MOST_POINTS:
            raise self._failure(f"has more than {MOST_POINTS:,} points for this recording")
        resource, labels = dict(raw.resource.labels), dict(raw.metric.labels)
        series = found.setdefault(
            (frozenset(resource.items()), frozenset(labels.items())),
            TimeSeries(resource, labels, _KINDS.get(raw.metric_kind, "gauge"), raw.unit),
        )
        for point in raw.points:
            times = point.interval.start_time, point.interval.end_time
            start, end = (time.seconds + time.nanos / 1e9 for time in times)
            held = point.value.WhichOneof("value")
            value = getattr(point.value, held) if held in ("double_value", "int64_value") else nan
            series.points[end] = start, float(value)

    def _call(self, method: Callable[..., Any], request: Mapping[str, Any]) -> Any:
        code = "DEADLINE_EXCEEDED"
        if (left_s := self._end - monotonic()) > 0:
            try:
                return method(request=request, timeout=left_s, retry=None)
            except Exception as error:
                status = getattr(error, "grpc_status_code", None)
                code = getattr(status, "name", type(error).__name__)
        if code == "NOT_FOUND":
            raise NotFound
        if code == "DEADLINE_EXCEEDED":
            raise self._failure(f"did not finish answering within {DEADLINE_S:g} s")
        raise self._failure(_REFUSALS.get(code, f"failed ({code})"))

    def _failure(self, what: str) -> UpliftError:
        return UpliftError(f"Cloud Monitoring for project {self._project} {what}.")
