"""Fails when the Python client falls behind docs/openapi.json."""

import ast
import json
import re
import typing
from collections.abc import Iterator
from typing import Any

import pytest
from harness import CHECKOUT
from python_client import SOURCE
from spacelet import _bodies, events, models, options, results
from spacelet._batching import Packer
from spacelet._record import Record, fields_of
from spacelet.errors import ERRORS_BY_CODE

Schema = dict[str, Any]

DOCUMENT = json.loads((CHECKOUT / "docs/openapi.json").read_text())
SCHEMAS: dict[str, Schema] = DOCUMENT["components"]["schemas"]
OPERATIONS: dict[str, Schema] = {
    f"{method.upper()} {path}": operation
    for path, methods in DOCUMENT["paths"].items()
    for method, operation in methods.items()
    if method != "parameters"
}
# These carry the mount protocol, which only `spacelet sandbox create --mount` speaks.
WEBSOCKETS = {
    "GET /v1/client-folders/{folder}",
    "GET /v1/client-folders/{folder}/streams/{stream}",
}
RECORDS: dict[str, type[Record]] = {
    "AuditEvent": models.AuditEvent,
    "Build": models.Build,
    "BuiltTemplate": models.BuiltTemplate,
    "CellResult": results.CellResult,
    "Context": models.ContextInfo,
    "Ending": results.Ending,
    "ExecResult": results.ExecResult,
    "FileInfo": models.FileInfo,
    "Key": models.Key,
    "NewKey": models.NewKey,
    "NewWebhook": models.NewWebhook,
    "ProcessInfo": models.ProcessInfo,
    "RunResult": results.RunResult,
    "Sandbox": models.SandboxInfo,
    "SandboxSummary": models.SandboxSummary,
    "Snapshot": models.Snapshot,
    "Template": models.Template,
    "Usage": models.Usage,
    "Volume": models.VolumeInfo,
    "VolumeFileInfo": models.VolumeFileInfo,
    "Webhook": models.Webhook,
}
# The responses that become handles, with the fields that those read.
HANDLES = {"Forks": {"items"}, "Process": {"id", "pid", "ended"}, "Watch": {"id"}}
# The fields that a record gives decoded, under another name or type.
PROPERTIES = {
    "base64": "data",
    "files": "files",
    "stderr_base64": "stderr_bytes",
    "stdout_base64": "stdout_bytes",
}


def parts(schema: Schema) -> Iterator[Schema]:
    """The schema and all that it refers to or combines. An array stands for its items."""
    yield schema
    if "$ref" in schema:
        yield from parts(SCHEMAS[schema["$ref"].rpartition("/")[2]])
    if "items" in schema:
        yield from parts(schema["items"])
    for part in schema.get("allOf", []) + schema.get("oneOf", []):
        yield from parts(part)


def properties(schema: Schema) -> dict[str, Schema]:
    return {name: of for part in parts(schema) for name, of in part.get("properties", {}).items()}


def choices(schema: Schema) -> set[str]:
    return {choice for part in parts(schema) for choice in part.get("enum", [])}


def hints_in(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in typing.get_args(hint):
        yield from hints_in(argument)


def check_type(hint: Any, schema: Schema) -> None:
    """Compares the choices of a Literal, and the fields of a Record or a TypedDict."""
    for inner in hints_in(hint):
        if typing.get_origin(inner) is typing.Literal:
            assert set(typing.get_args(inner)) == choices(schema)
        elif typing.is_typeddict(inner):
            assert set(typing.get_type_hints(inner)) == set(properties(schema))
        elif isinstance(inner, type) and issubclass(inner, Record):
            check_record(inner, properties(schema))


def check_record(record: type[Record], fields: dict[str, Schema]) -> None:
    decoded = {name for name in fields if hasattr(record, PROPERTIES.get(name, ""))}
    assert set(fields_of(record)) | decoded == set(fields), record
    for name in fields_of(record):
        check_type(typing.get_type_hints(record)[name], fields[name])


def requests_in_source() -> Iterator[tuple[str, dict[str, ast.expr]]]:
    """The route and keyword arguments of each `Request(...)`, with local variables resolved."""
    for path in SOURCE.glob("spacelet/_async/*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef)):
                continue
            assignments = [node for node in function.body if isinstance(node, ast.Assign)]
            values = {ast.unparse(node.targets[0]): node.value for node in assignments}
            for node in ast.walk(function):
                match node:
                    case ast.Call(ast.Name("Request"), [ast.Constant(str(route)), *_], keywords):
                        given = {str(keyword.arg): keyword.value for keyword in keywords}
                        yield route, {k: values.get(ast.unparse(v), v) for k, v in given.items()}


def every_option(kind: type, **values: object) -> dict[str, Any]:
    return dict.fromkeys(typing.get_type_hints(kind), "") | values


def fields_sent(expression: ast.expr | None) -> set[str]:
    """The keys of a dict, or all that a function of `_bodies` can return."""
    if expression is None:
        return set()
    if isinstance(expression, ast.Dict):
        return {ast.literal_eval(key) for key in expression.keys if key}
    binary_run = _bodies.run({"stdin": b"", "files": {"a": b""}})
    bodies = {
        "build": _bodies.build(every_option(options.BuildOptions, files={})),
        "cell": _bodies.cell("", every_option(options.CellOptions)),
        "policy": _bodies.policy(every_option(options.PolicyOptions)),
        "process": _bodies.process("", every_option(options.ProcessOptions)),
        "run": _bodies.run(every_option(options.Run, files={"a": ""})) | binary_run,
        "sandbox": _bodies.sandbox(every_option(options.SandboxOptions)),
    }
    return set(bodies[re.findall(r"^_bodies\.(\w+)", ast.unparse(expression))[0]])


def test_every_operation_is_sent_with_all_its_fields() -> None:
    requests = list(requests_in_source())
    assert {route for route, _ in requests} == set(OPERATIONS) - WEBSOCKETS
    for route, arguments in requests:
        operation = OPERATIONS[route]
        parameters = operation.get("parameters", [])
        expected = {each["name"] for each in parameters if each["in"] != "path"}
        sent = fields_sent(arguments.get("query"))
        if "idempotent" in arguments:
            sent.add("Idempotency-Key")
        assert sent == expected - {"limit", "after"}, route

        sent = fields_sent(arguments.get("json"))
        if route == "POST /v1/batch":
            sent = set(json.loads(Packer({}, 1).body([])))
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        assert sent == set(properties(body.get("schema", {}))), route


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (options.Run, "RunRequest"),
        (options.SandboxOptions, "SandboxRequest"),
        (options.ProcessOptions, "ProcessRequest"),
        (options.PolicyOptions, "Policy"),
        (options.BuildOptions, "BuildRequest"),
    ],
)
def test_options_have_the_servers_choices_and_nested_fields(kind: type, name: str) -> None:
    fields = properties(SCHEMAS[name])
    hints = typing.get_type_hints(kind)
    assert set(hints) & set(fields)
    for option in set(hints) & set(fields):
        check_type(hints[option], fields[option])


def test_every_response_has_all_its_fields() -> None:
    names = {
        reply["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for operation in OPERATIONS.values()
        for status, reply in operation["responses"].items()
        if status.startswith("2") and "application/json" in reply.get("content", {})
    }
    assert {name.removeprefix("Page_") for name in names} <= set(RECORDS) | set(HANDLES)
    for name, record in RECORDS.items():
        page = properties(SCHEMAS.get(f"Page_{name}", {}))
        check_record(record, properties(SCHEMAS.get(name) or page["items"]))
    for name, fields in HANDLES.items():
        assert set(properties(SCHEMAS[name])) == fields


def test_every_event_has_all_its_fields() -> None:
    variants = [properties(variant) for variant in SCHEMAS["Event"]["oneOf"]]
    by_type = {choices(fields["type"]).pop(): fields for fields in variants}
    assert set(by_type) == {*events.EVENTS_BY_TYPE, "problem"}
    for name, record in events.EVENTS_BY_TYPE.items():
        check_record(record, by_type[name] | {"position": {}})


def test_a_lifecycle_event_has_all_its_fields() -> None:
    check_record(models.LifecycleEvent, properties(SCHEMAS["LifecycleLine"]))


def test_every_problem_code_has_an_exception() -> None:
    assert set(ERRORS_BY_CODE) == choices(SCHEMAS["ProblemCode"])


def test_a_batch_has_no_other_lines_or_fields() -> None:
    variants = [properties(variant) for variant in SCHEMAS["BatchLine"]["oneOf"]]
    by_type = {choices(fields["type"]).pop(): set(fields) - {"type"} for fields in variants}
    assert by_type == {
        "result": {"index", *properties(SCHEMAS["RunResult"])},
        "problem": {"index", "title", "status", "detail", "code"},
        "done": set(),
    }
