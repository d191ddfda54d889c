"""Admin keys, usage, metrics by key, lifecycle events and webhooks."""

import json
import re
from itertools import islice
from typing import Any

import httpx
import pytest
import spacelet
from calls import LIFECYCLE_LINE, Deliveries, crash, create, lines, ok, problem_of
from harness import CHECKOUT, TIMEOUT, Server
from standardwebhooks import Webhook


@pytest.mark.one_server
def test_an_admin_sees_and_stops_any_sandbox_but_cannot_enter_it(
    client: spacelet.Client, api: httpx.Client, server: Server
) -> None:
    box = client.sandboxes.create(env={"PASSWORD": "hidden"}, metadata={"job": "7"})
    owner = client.keys.own().id
    first = spacelet.Client(server.url, server.key)
    key = first.keys.create("support", admin=True)
    admin = spacelet.Client(server.url, key.secret)

    [listed] = admin.all_sandboxes.list(key=owner)
    assert (listed.id, listed.key, listed.metadata) == (box.id, owner, {"job": "7"})
    described = admin.all_sandboxes.get(box.id)
    assert described.usage and described.usage.cpu_seconds > 0
    assert not re.search(f"hidden|{box.info.token}", json.dumps(described.raw))
    assert owner in {each.id for each in admin.keys.list()}
    with pytest.raises(spacelet.NotFoundError):
        admin.sandboxes.get(box.id)
    with pytest.raises(spacelet.ForbiddenError):
        admin.keys.rotate(owner)

    events = admin.events(0, all_keys=True)
    assert next(events).type == "missed"
    assert admin.all_sandboxes.pause(box.id).state == "paused"
    admin.all_sandboxes.remove(box.id)
    assert ok(api.get("/v1/sandboxes"))["items"] == []
    changes = (event.change for event in events if event.sandbox == box.id)
    assert list(islice(changes, 3)) == ["created", "paused", "removed"]

    assert not first.keys.update(key.id, admin=False).admin
    assert list(changes) == []
    with pytest.raises(spacelet.ForbiddenError):
        next(admin.events(all_keys=True))
    first.keys.purge(key.id)


@pytest.mark.one_server
def test_usage_metrics_and_the_log_name_the_key(api: httpx.Client, server: Server) -> None:
    sandbox = create(api)
    ok(api.post("/v1/run", json={"code": ""}))
    key = ok(api.get("/v1/key"))
    usage = key["usage"]
    assert (usage["runs"], usage["sandboxes"]) == (1, 1)
    assert usage["vcpu_seconds"] == pytest.approx(2 * usage["memory_gib_seconds"]) != 0

    label = f'key="{key["id"]}"'
    assert server.metric(f"spacelet_key_runs_total{{{label}}}") == 1
    assert server.metric(f'spacelet_key_sandboxes{{{label},template="base",state="running"}}') == 1
    metrics = api.get("/metrics").text
    assert set(re.findall(r'key="\w+"', metrics)) == {label}
    dashboard = (CHECKOUT / "packaging/grafana-dashboard.json").read_text()
    names = set(re.findall(r"spacelet_\w+", dashboard))
    assert names and names <= set(re.findall(r"^\w+", metrics, re.MULTILINE))

    ok(api.get(sandbox, headers={"X-Request-Id": "named"}))
    span = json.loads(server.await_log(r'(.*"id":"named".*)\n'))["span"]
    assert (span["key"], f"/v1/sandboxes/{span['sandbox']}") == (key["id"], sandbox)


def test_a_keys_events_come_in_order_as_a_stream_and_as_signed_requests(
    api: httpx.Client, server: Server, receiver: tuple[int, Deliveries]
) -> None:
    port, deliveries = receiver
    beyond_ceiling = api.post("/v1/webhooks", json={"url": "https://elsewhere.test"})
    assert problem_of(beyond_ceiling) == (403, "forbidden")
    webhook = ok(api.post("/v1/webhooks", json={"url": f"http://web.test:{port}/in?a=1"}))
    with api.stream("GET", "/v1/events") as stream, server.client() as other_key:
        ok(other_key.delete(create(other_key)))
        sandbox = create(api)
        ok(api.post(f"{sandbox}/pause"))
        ok(api.post(f"{sandbox}/resume"))
        crash(api, sandbox)
        assert ok(api.get(sandbox))["state"] == "lost"
        ok(api.delete(sandbox))
        started, *events = islice(lines(stream, LIFECYCLE_LINE), 6)
    changes = ["created", "paused", "resumed", "lost", "removed"]
    assert [event["change"] for event in events] == changes
    assert [bool(event["reason"]) for event in events] == [change == "lost" for change in changes]
    for last, following in [(started, events[0]), (events[3], events[4])]:
        with api.stream("GET", "/v1/events", params={"position": last["position"]}) as stream:
            assert next(lines(stream, LIFECYCLE_LINE)) == following

    requests = [deliveries.get(timeout=TIMEOUT) for _ in range(6)]
    verified: list[Any] = [Webhook(webhook["secret"]).verify(body, head) for head, body in requests]
    assert verified == [events[0], *events]
    assert {head["path"] for head, _ in requests} == {"/in?a=1"}
    assert len({head["webhook-id"] for head, _ in requests}) == 5
    assert "secret" not in ok(api.get("/v1/webhooks"))["items"][0]
    ok(api.delete(f"/v1/webhooks/{webhook['id']}"))
    assert ok(api.get("/v1/webhooks"))["items"] == []
