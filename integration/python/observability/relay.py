"""Translates OTLP to Thrift for Jaeger 1.31, which predates OTLP. Newer versions need no relay."""

import http.client
import struct
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


# In Thrift's binary protocol each value is a type code and its bytes.
def i32(number):
    return 8, struct.pack(">i", number)


def i64(number):
    return 10, struct.pack(">q", number)


def id64(raw):
    return 10, raw.rjust(8, b"\0")


def text(string):
    return 11, struct.pack(">i", len(string.encode())) + string.encode()


def many(records):
    return 15, struct.pack(">bi", 12, len(records)) + b"".join(raw for _, raw in records)


def record(fields):
    parts = (struct.pack(">bh", kind, number) + raw for number, (kind, raw) in fields.items())
    return 12, b"".join(parts) + b"\0"


def tag(key, value):
    if isinstance(value, bool):
        return record({1: text(key), 2: i32(2), 5: (2, bytes([value]))})
    if isinstance(value, int):
        return record({1: text(key), 2: i32(3), 6: i64(value)})
    return record({1: text(key), 2: i32(0), 3: text(str(value))})


def attributes(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


def tags(values):
    return many([tag(*pair) for pair in values.items()])


def reference(link):
    trace = {2: id64(link.trace_id[8:]), 3: id64(link.trace_id[:8])}
    return record({1: i32(1), **trace, 4: id64(link.span_id)})


def span(own):
    failure = {"error": True, "otel.status_description": own.status.message}
    start = own.start_time_unix_nano // 1000
    end = own.end_time_unix_nano // 1000
    ids = own.trace_id[8:], own.trace_id[:8], own.span_id, own.parent_span_id
    rest = [text(own.name), many([reference(link) for link in own.links]), i32(1)]
    rest += [i64(start), i64(end - start)]
    rest += [tags(attributes(own.attributes) | (failure if own.status.code == 2 else {}))]
    return record(dict(enumerate([*map(id64, ids), *rest], 1)))


def server(jaeger_port, host):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = attributes(batch.resource.attributes)
                process = record({1: text(resource.pop("service.name")), 2: tags(resource)})
                spans = many([span(own) for scope in batch.scope_spans for own in scope.spans])
                jaeger = http.client.HTTPConnection("127.0.0.1", jaeger_port, timeout=30)
                thrift = record({1: process, 2: spans})[1]
                jaeger.request(
                    "POST", "/api/traces", thrift, {"Content-Type": "application/x-thrift"}
                )
                assert jaeger.getresponse().status == 202
                jaeger.close()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer((host, 0), Handler)
