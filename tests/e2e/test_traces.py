"""OpenTelemetry's traces, as a collector gets them."""

import base64

import pytest
from cluster_support import HUB, running_cluster
from harness import eventually
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from sdk_support import busybox_image, frame, frames
from stand_ins import stand_in
from test_cluster import FILE

CREATE, COMMAND, CLIENTS_SPAN = "c" * 32, "d" * 32, "1" * 16


def spans(collector):
    """By id: the role, the span's name, its trace, its parent, and its subject."""
    found = {}
    for request in collector.requests[:]:
        assert request.path == "/v1/traces"
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            role = next(it.value.string_value for it in batch.resource.attributes if it.key == "aenv.role")
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                subject = next((it.value.string_value for it in span.attributes if it.key == "subject"), "")
                found[span.span_id.hex()] = (
                    f"{role} {span.name}",
                    span.trace_id.hex(),
                    span.parent_span_id.hex(),
                    subject,
                )
    return found


def line_up_from(found, span):
    """Absent until all of them have arrived."""
    names = []
    while span in found:
        names.insert(0, found[span][0])
        span = found[span][2]
    return names if span == CLIENTS_SPAN else None


def trace_a_start_and_a_command(server, collector, tmp_path):
    server.apply(FILE.format(image=busybox_image(tmp_path / "image")))
    headers = {"traceparent": f"00-{CREATE}-{CLIENTS_SPAN}-01"}
    sandbox = server.api("POST", "/sandboxes", json={"templateID": "box"}, headers=headers).json()["sandboxID"]
    headers = {"traceparent": f"00-{COMMAND}-{CLIENTS_SPAN}-01", "E2b-Sandbox-Id": sandbox}
    headers["Content-Type"] = "application/connect+json"
    command = frame({"process": {"cmd": "sh", "args": ["-c", "echo -n $TRACEPARENT"]}})
    answer = server.api("POST", "/process.Process/Start", content=command, headers=headers)
    _, output, *_ = frames([answer.content])
    _, trace, in_guest, _ = base64.b64decode(output["event"]["data"]["stdout"]).decode().split("-")
    assert trace == COMMAND

    def to_the_start():
        found = spans(collector)
        starts = [span for span, (_, trace, _, subject) in found.items() if (trace, subject) == (CREATE, "Start")]
        return starts and line_up_from(found, *starts)

    lines = eventually(to_the_start), eventually(lambda: line_up_from(spans(collector), in_guest))
    assert not any(server.key.encode() in request.body for request in collector.requests)
    return lines


@pytest.mark.quick
def test_a_trace_leads_from_a_request_into_its_guest(new_server, tmp_path):
    with stand_in(lambda _: (200, {}, b"")) as collector:
        server = new_server(otlp_endpoint=f"http://{collector.address}")
        lines = trace_a_start_and_a_command(server, collector, tmp_path)
    assert lines == (["server request", "server call"], ["server proxy", "server guest"])


def test_a_trace_passes_through_a_clusters_roles(tmp_path):
    with (
        stand_in(lambda _: (200, {}, b""), "0.0.0.0") as collector,
        running_cluster(otlp_endpoint=f"http://{HUB}:{collector.server_port}") as cluster,
    ):
        start, command = trace_a_start_and_a_command(cluster, collector, tmp_path)
    assert start == ["gateway gateway", "scheduler request", "node node", "node call"]
    assert command == ["gateway gateway", "node node", "node guest"]
