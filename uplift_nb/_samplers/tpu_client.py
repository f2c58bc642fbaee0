"""A program that asks the local TPU runtime for metrics: `tpu_client.py PORT DEADLINE_S NAME...`.

For each line on its input it prints one line of JSON: for each name a value for each device, or
else the name of gRPC's error. It is a process of its own because gRPC hooks into every `fork` of
the process that has loaded it, and so would get into the user's loader workers.
"""

import importlib.util
import json
import os
import sys
from typing import Any


def main(port: str, deadline_s: str, *names: str) -> None:
    import grpc

    # This leaves the package's `__init__` out, which in 0.8 forks, prints, and loads libtpu.
    spec: Any = importlib.util.find_spec("tpu_info")
    sys.modules["tpu_info"] = importlib.util.module_from_spec(spec)
    from tpu_info.proto import tpu_metric_service_pb2, tpu_metric_service_pb2_grpc

    channel = grpc.secure_channel(
        f"localhost:{port}",
        grpc.local_channel_credentials(),
        # The service appears only once the runtime starts, so a refusal must not last.
        [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)],
    )
    # tpu-info's own client sets no deadline.
    ask = tpu_metric_service_pb2_grpc.RuntimeMetricServiceStub(channel).GetRuntimeMetric

    def values(call: Any) -> list[float] | str:
        try:
            samples = call.result().metric.metrics
        except grpc.RpcError as error:
            return str(error.code().name)
        samples = sorted(samples, key=lambda sample: sample.attribute.value.int_attr)
        return [sample.gauge.as_double or sample.gauge.as_int for sample in samples]

    requests = [tpu_metric_service_pb2.MetricRequest(metric_name=name) for name in names]
    for _ in sys.stdin:
        calls = [ask.future(request, timeout=float(deadline_s)) for request in requests]
        line = json.dumps([values(call) for call in calls]) + "\n"
        os.write(sys.stdout.fileno(), line.encode())  # in one piece, as it is read


if __name__ == "__main__":
    main(*sys.argv[1:])
