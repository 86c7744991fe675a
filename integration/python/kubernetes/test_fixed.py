"""Fixed jobs, which restart as a whole."""

import signal
import sys
from pathlib import Path

import servers
from cluster import NODE, ROOT, load_image, manifest, run, until


def test_the_benchmark_succeeds_and_its_spans_reach_jaeger(namespace):
    with servers.jaeger(NODE) as (jaeger, variables):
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
        until(lambda: any(places(trace) == {"node", *job.pods()} for trace in traces()))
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


def test_the_pytorch_example_runs_as_it_is(namespace, tmp_path):
    # The image has only the script and a C library. PyTorch comes as a volume.
    (tmp_path / "python").write_text(f'#!/bin/sh\nUSER=allrail exec {sys.executable} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    libraries = Path("/lib").glob("*-linux-gnu/lib[dmprucg]*.so.[0-9]")
    wanted = ("libdl.", "libm.", "libpthread.", "librt.", "libutil.", "libresolv.", "libgcc_s.")
    files = {str(path)[1:]: path for path in libraries if path.name.startswith(wanted)}
    files |= {"bin/python": tmp_path / "python", "examples/ddp.py": ROOT / "examples/ddp.py"}
    load_image(tmp_path / "image", "allrail-pytorch:0.1.0", {"bin/true": "/bin/true"}, files)
    namespace.volume(Path(sys.prefix), "torch")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "torch"}}
    namespace.apply(head | {"spec": claim})

    example = namespace.example("pytorch")
    pod = example["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "torch", "persistentVolumeClaim": {"claimName": "torch"}}]
    pod["containers"][0]["volumeMounts"] = [
        {"name": "torch", "mountPath": sys.prefix, "readOnly": True}
    ]
    job = namespace.start(example)
    # Only the job's own coordinator tells of an epoch.
    job.reaches(phase="Succeeded", restarts=0, epoch=1)
    assert "step 19 loss" in job.log(job.pods()[0])
