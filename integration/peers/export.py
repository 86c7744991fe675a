"""Measures how much exporting every span slows a 1 MiB all-reduce, against runs with no export."""

import os
import socket
import statistics
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROUNDS = 41
CALLS = 8000
LIMIT = 1.03


class Sink(BaseHTTPRequestHandler):
    """A collector that only counts spans, since a real one would run on other cores."""

    protocol_version = "HTTP/1.1"
    spans = 0

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        Sink.spans += body.count(b"allrail.all-reduce")
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    sink = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    endpoint = f"127.0.0.1:{sink.server_port}/v1/traces"
    release = sys.argv[1]
    command = [f"{release}/allrail", "run", "-n2", "--no-prefix", f"{release}/export-cost"]
    command += [endpoint, coordinator, str(ROUNDS), str(CALLS)]
    output = subprocess.check_output(command, env=os.environ | {"ALLRAIL_PROGRESS": "off"})
    times = [float(word) for word in output.split()]
    pairs = list(zip(times[::2], times[1::2], strict=True))
    if Sink.spans < 2 * ROUNDS * CALLS:
        sys.exit(f"only {Sink.spans} spans arrived")
    low, ratio, high = statistics.quantiles(exported / plain for plain, exported in pairs)
    plain = statistics.median(plain for plain, _ in pairs)
    quartiles = f"quartiles {low - 1:.1%} and {high - 1:.1%}"
    print(f"Export adds {ratio - 1:.1%} to {plain:.0f} µs; {quartiles}.")
    if ratio > LIMIT:
        sys.exit("the export costs too much")


if __name__ == "__main__":
    main()
