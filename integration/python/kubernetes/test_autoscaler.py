"""Kubernetes' own HorizontalPodAutoscaler, with a stand-in for the server of metrics."""

import datetime
import http.server
import json
import os
import ssl
import threading
import urllib.parse

import pytest
from steps import check_steps, example, takes_steps

GROUP = "metrics.k8s.io"


@pytest.fixture
def load(namespace):
    """The millicores that the pods of any selector share, which a test may change."""
    load = {"millicores": 0}

    def usage(selector):
        pods = namespace.get("pods", "--selector", selector)["items"]
        now = datetime.datetime.now(datetime.UTC).strftime("%FT%TZ")
        share = {"name": "main", "usage": {"cpu": f"{load['millicores'] // len(pods)}m"}}
        sample = {"timestamp": now, "window": "1s", "containers": [share]}
        return [sample | {"metadata": {"name": pod["metadata"]["name"]}} for pod in pods]

    class Metrics(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            query = urllib.parse.parse_qs(urllib.parse.urlparse(self.path).query)
            body = {"kind": "APIResourceList", "groupVersion": f"{GROUP}/v1beta1", "resources": []}
            if "labelSelector" in query:
                body = {"kind": "PodMetricsList", "apiVersion": f"{GROUP}/v1beta1"}
                body["items"] = usage(query["labelSelector"][0])
            self.send_response(200 if self.path.startswith(f"/apis/{GROUP}") else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*(f"{os.environ['STATE']}/tls.{kind}" for kind in ("crt", "key")))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Metrics) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        namespace.kubectl("create", "service", "externalname", "cpu", "--external-name=localhost")
        service = {"namespace": namespace.name, "name": "cpu", "port": server.server_port}
        spec = {"group": GROUP, "version": "v1beta1", "service": service}
        spec |= {"insecureSkipTLSVerify": True, "groupPriorityMinimum": 1, "versionPriority": 1}
        kind = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
        namespace.apply(kind | {"metadata": {"name": f"v1beta1.{GROUP}"}, "spec": spec})
        yield load
        namespace.kubectl("delete", "apiservice", f"v1beta1.{GROUP}")
        server.shutdown()


def test_it_grows_and_shrinks_a_job_whose_first_pod_stays(namespace, load):
    job = namespace.start(example("auto", replicas=1))
    job.reaches(members=1)
    (founder,) = job.pods()
    target = {"type": "Utilization", "averageUtilization": 50}
    spec = {
        "scaleTargetRef": {"apiVersion": "allrail.dev/v1", "kind": "CollectiveJob", "name": "auto"},
        "maxReplicas": 4,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": target}}],
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
    }
    kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
    namespace.apply(kind | {"metadata": {"name": "auto"}, "spec": spec})
    for millicores, size in (200, 4), (100, 2):
        load["millicores"] = millicores
        job.reaches(members=size, replicas=size, restarts=0)
        takes_steps(job, founder, size)
    check_steps([job.log(pod) for pod in job.pods()[:2]])
