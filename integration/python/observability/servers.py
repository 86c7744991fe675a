"""Starts real servers on loopback, and jobs that report to them."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import relay
from ports import free_port

ALLRAIL = Path(sys.executable).with_name("allrail")
ROOT = Path(__file__).parents[3]


def get(url, **query):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}?{urllib.parse.urlencode(query)}", timeout=30) as answer:
        return json.load(answer)["data"]


def eventually(probe):
    """Calls `probe` until it returns a true value. Ignores OSError, as a server may not be up."""
    deadline = time.monotonic() + 90
    while True:
        with contextlib.suppress(OSError):
            if result := probe():
                return result
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


@contextlib.contextmanager
def running(*command, **variables):
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.terminate()


def job(ranks, script, **variables):
    return running(
        ALLRAIL, "run", "-n", str(ranks), "--", sys.executable, "-c", script, **variables
    )


@contextlib.contextmanager
def jaeger(host="127.0.0.1"):
    """Yields the URL of Jaeger's UI, and the variables that export spans to a relay on `host`."""
    ports = {
        name: free_port()
        for name in (
            *("admin.http.", "http-server.", "collector.grpc-server.", "collector.http-server."),
            *("query.grpc-server.", "query.http-server.", "processor.jaeger-binary.server-"),
            *("processor.jaeger-compact.server-", "processor.zipkin-compact.server-"),
        )
    }
    ports["reporter.grpc."] = ports["collector.grpc-server."]
    flags = [f"--{name}host-port=127.0.0.1:{port}" for name, port in ports.items()]
    with (
        running("jaeger-all-in-one", "--log-level=error", *flags, JAEGER_DISABLED="true"),
        relay.server(ports["collector.http-server."], host) as front,
    ):
        threading.Thread(target=front.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{ports['query.http-server.']}"
        eventually(lambda: get(f"{address}/api/services") or True)
        yield address, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{host}:{front.server_port}"}
        front.shutdown()
