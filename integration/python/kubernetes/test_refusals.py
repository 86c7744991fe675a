"""What the API server refuses, what the operator cannot do, and how each says so."""

import pytest
from cluster import Refused, manifest


def test_invalid_specs_are_refused(namespace):
    good = manifest("good", "true", suspend=True)
    pod = good["spec"]["template"]["spec"]
    for reason, spec in {
        "greater than or equal to 1": {"replicas": 0},
        "at least minReplicas": {"minReplicas": 3},
        "at most maxReplicas": {"maxReplicas": 1},
        "needs maxReplicas": {"elastic": True},
        "at most 16384 ranks": {"replicas": 1000, "ranksPerPod": 64},
        'Unsupported value: "star"': {"shape": "star"},
        "otlpEndpoint": {"otlpEndpoint": "jaeger 4317"},
        "container with an image": {"template": {}},
        "restartPolicy must be Never": {"template": {"spec": pod | {"restartPolicy": "Always"}}},
        "unknown field.*nodeselector": {"template": {"spec": pod | {"nodeselector": {}}}},
    }.items():
        with pytest.raises(Refused, match=reason):
            namespace.start(good, **spec)
    with pytest.raises(Refused, match="at most 50"):
        namespace.start(manifest("a" * 51, "true"))

    job = namespace.start(good, elastic=True, maxReplicas=4)
    for change in ({"elastic": False}, {"maxReplicas": 5}, {"tlsSecret": "other"}):
        with pytest.raises(Refused, match="cannot be changed"):
            job.change(**change)


def test_the_status_says_what_is_in_the_way(namespace):
    namespace.kubectl("create", "secret", "generic", "taken-token", "--from-literal=token=mine")
    taken = namespace.start(manifest("taken", "true"))
    root = manifest("root", "true")
    root["spec"]["template"]["spec"]["securityContext"] = {"runAsUser": 0}
    root = namespace.start(root)
    rdma = namespace.start(manifest("rdma", "true", rdmaResources={"rdma/hca": 1}))

    taken.says("the Secret taken-token exists, and is not this job's")
    assert namespace.get("secret", "taken-token")["data"] == {"token": "bWluZQ=="}
    root.says('violates PodSecurity "restricted')
    assert sum(event.startswith("Blocked") for event in root.events()) == 1
    rdma.says("Insufficient rdma/hca")


def test_the_operator_has_no_more_rights_than_it_needs(operator):
    account = "--as=system:serviceaccount:allrail:allrail-operator"
    assert operator.kubectl("auth", "can-i", account, "delete", "pods") == "yes\n"
    for deed in (
        "list secrets",
        "list configmaps",
        "delete secrets",
        "update collectivejobs",
        "get nodes",
    ):
        with pytest.raises(Refused):
            operator.kubectl("auth", "can-i", account, *deed.split())
