"""Fixed jobs, which restart as a whole."""

import functools
import signal
import sys
from pathlib import Path

import servers
from cluster import CONTROL, ROOT, import_image, load_image, manifest, nodes, run, until


def test_the_benchmark_succeeds_and_its_spans_reach_jaeger(namespace):
    with servers.jaeger(CONTROL) as (jaeger, variables):
        endpoint = variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
        example = namespace.example("benchmark")
        (bench,) = example["spec"]["template"]["spec"]["containers"]
        bench["env"] = [{"name": "OTEL_EXPORTER_OTLP_PROTOCOL", "value": "http/protobuf"}]
        bench["command"] += ["--iterations=3"]
        job = namespace.start(example, otlpEndpoint=endpoint)
        job.reaches(phase="Succeeded", restarts=0)

        log = job.log(job.pods()[0], "--container=bench")
        assert "4 ranks ready" in log and "shm" in log and "tcp" in log
        assert [row.split()[-1] for row in log.splitlines()[-3:]] == ["0"] * 3, log

        def places(trace):
            tags = [tag for process in trace["processes"].values() for tag in process["tags"]]
            return {tag["value"] for tag in tags if tag["key"] in ("k8s.pod.name", "host.name")}

        query = {"service": "allrail", "operation": "allrail.all-reduce"}
        traces = lambda: servers.get(f"{jaeger}/api/traces", **query)  # noqa: E731
        expected = {*job.pods(), *(job.node(pod).name for pod in job.pods())}
        until(lambda: any(places(trace) == expected for trace in traces()))
    until(lambda: not job.pods("coordinator"))
    job.delete()


def test_a_job_that_keeps_crashing_fails_with_the_cause(namespace):
    script = 'if [ $RANK = 1 ]; then echo "no such data"; exit 3; fi; exec allrail bench'
    job = namespace.start(manifest("crash", script, restartBudget=1))
    status = job.reaches(phase="Failed", restarts=1)
    assert status["lastFailure"] == f"pod {job.pods()[1]} exited with 3: no such data"
    reasons = [event.split(":")[0] for event in job.events()]
    assert {"Failure", "Restarting", "Failed"} <= set(reasons)


def test_it_restarts_when_a_rank_dies_or_it_is_scaled_or_resumed(namespace, tmp_path):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    ca, own = [[tmp_path / f"{name}.{kind}" for kind in ("key", "crt")] for name in ("ca", "tls")]
    request = ["openssl", "req", "-x509", *key, "-subj"]
    run(*request, "/CN=ca", "-keyout", ca[0], "-out", ca[1])
    signed = ["-CAkey", ca[0], "-CA", ca[1], "-addext", "basicConstraints=CA:FALSE"]
    run(*request, "/CN=rank", "-keyout", own[0], "-out", own[1], *signed)
    files = [f"--from-file={file}" for file in (ca[1], *own)]
    namespace.kubectl("create", "secret", "generic", "certificates", *files)

    script = "exec allrail bench named-barrier --iterations 1000000000"
    job = namespace.start(manifest("whole", script, tlsSecret="certificates", suspend=True))
    job.reaches(phase="Suspended")
    assert not job.pods()
    job.change(suspend=False)
    job.reaches(phase="Running", members=2, epoch=1)

    first = job.pods()
    job.signal(first[1], signal.SIGKILL)
    cause = job.reaches(phase="Running", members=2, restarts=1)["lastFailure"]
    assert cause.startswith("rank 1 ") and first[1] in cause
    second = job.pods()
    job.scale(3)
    job.reaches(phase="Running", members=3, restarts=1)
    assert not set(first) & set(second) and not set(second) & set(job.pods())

    job.change(suspend=True)
    until(lambda: not job.pods() and not job.pods("coordinator"))
    job.reaches(phase="Suspended", members=0, replicas=0, restarts=1)


def test_jobs_on_the_hosts_network_do_not_take_each_others_port(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")

    def start(name, **variables):
        job = manifest(name, "sleep 1000 | nc -l -p $MASTER_PORT", replicas=1, restartBudget=0)
        pod = job["spec"]["template"]["spec"]
        pod |= {"hostNetwork": True, "nodeSelector": {"kubernetes.io/hostname": "node-1"}}
        pod["containers"][0]["env"] = [{"name": k, "value": v} for k, v in variables.items()]
        return namespace.start(job)

    def port(job):
        (pod,) = map(functools.partial(namespace.get, "pod"), until(job.pods))
        (container,) = pod["spec"]["containers"]
        (declared,) = container["ports"]
        assert {"name": "MASTER_PORT", "value": str(declared["hostPort"])} in container["env"]
        return declared["hostPort"]

    first = start("first")
    first.reaches(phase="Running")
    # Two jobs may draw the same port, but hardly three.
    assert {port(start(name)) for name in ("second", "third")} != {port(first)}
    start("same", MASTER_PORT=str(port(first))).says("free ports")


def mount_pytorch(namespace, pod, tmp_path):
    """Makes an image with only the script and a C library. PyTorch comes as a volume."""
    (tmp_path / "python").write_text(f'#!/bin/sh\nUSER=allrail exec {sys.executable} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    libraries = Path("/lib").glob("*-linux-gnu/lib[dmprucg]*.so.[0-9]")
    wanted = ("libdl.", "libm.", "libpthread.", "librt.", "libutil.", "libresolv.", "libgcc_s.")
    files = {str(path)[1:]: path for path in libraries if path.name.startswith(wanted)}
    files |= {"bin/python": tmp_path / "python", "examples/ddp.py": ROOT / "examples/ddp.py"}
    load_image(tmp_path / "image", "allrail-pytorch:0.1.0", {"bin/true": "/bin/true"}, files)
    namespace.claim(Path(sys.prefix), "torch")
    pod["volumes"] = [{"name": "torch", "persistentVolumeClaim": {"claimName": "torch"}}]
    pod["containers"][0]["volumeMounts"] = [
        {"name": "torch", "mountPath": sys.prefix, "readOnly": True}
    ]


def test_the_pytorch_example_runs_as_it_is(namespace, tmp_path, request):
    example = namespace.example("pytorch")
    if images := request.config.getoption("--images"):
        # One node is enough to unpack some gigabytes on.
        archive = images.resolve() / "allrail-pytorch-0.1.0-image.tar"
        import_image(archive, nodes()[:1])
        example["spec"]["template"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "node-1"}
    else:
        mount_pytorch(namespace, example["spec"]["template"]["spec"], tmp_path)
    job = namespace.start(example)
    # Only the job's own coordinator tells of an epoch.
    job.reaches(phase="Succeeded", restarts=0, epoch=1)
    assert "step 19 loss" in job.log(job.pods()[0])
