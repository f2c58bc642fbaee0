"""A simulated TPU runtime: tpu-info's own service stubs, on a loopback port."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as stubs

DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
USED, TOTAL = "tpu.runtime.hbm.memory.usage.bytes", "tpu.runtime.hbm.memory.total.bytes"
PCI_IDS = {"v3": ("0x0027", "0x004f"), "v5e": ("0x0063", "0x0000"), "7x": ("0x0076", "0x0000")}


class Runtime(stubs.RuntimeMetricServiceServicer):
    def __init__(self):
        self.metrics = {}  # a value for each device, by name
        self.awake = threading.Event()
        self.awake.set()
        self._server = grpc.server(ThreadPoolExecutor(8))
        stubs.add_RuntimeMetricServiceServicer_to_server(self, self._server)
        self.port = self._server.add_secure_port("localhost:0", grpc.local_server_credentials())
        self._server.start()

    def GetRuntimeMetric(self, request, context):
        self.awake.wait()
        response = messages.MetricResponse()
        for device, value in reversed(list(enumerate(self.metrics.get(request.metric_name, [])))):
            metric = response.metric.metrics.add()
            metric.attribute.value.int_attr = device
            if request.metric_name == DUTY:
                metric.gauge.as_double = value
            else:
                metric.gauge.as_int = int(value)
        return response

    def stop(self):
        self.awake.set()
        self._server.stop(0).wait()
