"""A server sends its spans to a collector."""

import sys

from harness import HERE, output_of, spacelet

TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"


def test_a_requests_span_continues_the_clients_trace() -> None:
    # The emulated host has no way out for traces, so the collector runs beside the server.
    job = [sys.executable, "-S", str(HERE / "collect_traces.py"), f"00-{TRACE}-{PARENT}-01"]
    exported = bytes.fromhex(output_of([spacelet(), "with-kvm", "--", *job]))
    # In OTLP's protobuf, a span's trace is field 1, its parent field 4 and its name field 5.
    span = exported[exported.index(b"\x0a\x10" + bytes.fromhex(TRACE)) :]
    assert b"\x22\x08" + bytes.fromhex(PARENT) in span and b"\x2a\x07request" in span
    assert b"/v1/key" in span and b"first" in span and b"spacelet" in exported
    assert b"a-secret-that-stays-here" not in exported
