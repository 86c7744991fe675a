"""Metrics, alerts and the dashboard against a real Prometheus, and gRPC against grpcurl."""

import hashlib
import json
import re
import shutil
import subprocess
from functools import partial

from ports import free_port
from servers import ALLRAIL, ROOT, eventually, get, job, running

FOLDER = ROOT / "observability"
SLOW = """
import allrail, array, time
with allrail.connect() as world:
    while True:
        time.sleep(0.05 * world.rank)
        world.all_reduce(array.array("f", [0]) * 1000)
"""


def test_promtool_accepts_the_configuration_and_the_alerts_fire_when_they_should():
    for command in ("check config prometheus.yml", "test rules alerts.test.yml"):
        subprocess.run(["promtool", *command.split()], cwd=FOLDER, check=True)


def test_every_query_of_the_dashboard_and_every_metric_of_an_alert_has_data(tmp_path):
    own = shutil.copytree(FOLDER, tmp_path / "own")
    web = f"127.0.0.1:{free_port()}"
    # The ranks need consecutive ports, so they get a loopback address that nothing else uses.
    ranks = [f"127.9.4.64:{9464 + rank}" for rank in (0, 1)]
    (own / "targets.yml").write_text(json.dumps([{"targets": ranks}]))
    flags = [f"--config.file={own}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def query(text):
        text = text.replace("$job", "allrail").replace("$__rate_interval", "1m")
        return get(f"http://{web}/api/v1/query", query=text)["result"]

    panels = json.loads((own / "grafana/dashboard.json").read_text())["panels"]
    with (
        job(2, SLOW, ALLRAIL_METRICS=ranks[0]),
        running("prometheus", *flags, f"--web.listen-address={web}", "--log.level=error"),
    ):
        waits = eventually(
            lambda: len(found := query(panels[0]["targets"][0]["expr"])) == 2 and found
        )
        assert min(waits, key=lambda series: float(series["value"][1]))["metric"] == {"rank": "1"}
        for panel in panels:
            values = [series["value"][1] for series in query(panel["targets"][0]["expr"])]
            assert values and "NaN" not in values, panel["title"]
        names = re.findall(r"allrail_\w+", (own / "alerts.yml").read_text())
        assert names and not [name for name in names if not query(name)]


def test_grpcurl_gets_health_and_the_schema_with_no_token_and_a_report_only_with_it():
    port = free_port()
    variables = {"ALLRAIL_TOKEN": "secret", "ALLRAIL_COORDINATOR": f"127.0.0.1:{free_port()}"}
    variables |= {"RANK": "0", "WORLD_SIZE": "1", "ALLRAIL_LISTEN": f"control=:{port}"}

    def grpcurl(*arguments, flags=(), address=f"127.0.0.1:{port}"):
        command = ["grpcurl", "-plaintext", *flags, address, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    script = "import allrail, time\nworld = allrail.connect()\ntime.sleep(600)"
    with running(ALLRAIL.with_name("python"), "-c", script, **variables):
        for address in (f"127.0.0.1:{port}", variables["ALLRAIL_COORDINATOR"]):
            check = partial(grpcurl, "grpc.health.v1.Health/Check", address=address)
            eventually(lambda check=check: '"SERVING"' in check())
        assert "allrail.v1.Inspector" in grpcurl("list")
        assert "the token is wrong" in grpcurl("allrail.v1.Inspector/Report")
        bearer = hashlib.sha256(b"allrail-grpc:secret").hexdigest()
        flags = ("-H", f"authorization: Bearer {bearer}")
        assert json.loads(grpcurl("allrail.v1.Inspector/Report", flags=flags))["worldSize"] == 1
