"""Turns keyword arguments into the bodies of requests."""

from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any

from .options import (
    BuildOptions,
    CellOptions,
    PolicyOptions,
    ProcessOptions,
    Run,
    SandboxOptions,
)

Options = Mapping[str, Any]
Body = dict[str, Any]


def checked(options: Options, kind: Any) -> Body:
    """The options that have a value. `kind` is the TypedDict that lists them."""
    known = kind.__optional_keys__
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; choose from {', '.join(sorted(known))}")
    return {name: value for name, value in options.items() if value is not None}


def base64_of(content: object, name: str) -> str:
    if isinstance(content, str):
        content = content.encode()
    if not isinstance(content, (bytes, bytearray, memoryview)):
        raise TypeError(f"{name} must be str or bytes, not {type(content).__name__}")
    return b2a_base64(content, newline=False).decode()


def files_in(body: Body) -> Mapping[str, object]:
    files = body.pop("files", {})
    if not isinstance(files, Mapping):
        raise TypeError(f"files must map paths to contents, and not be a {type(files).__name__}")
    return files


def with_policy(body: Body) -> Body:
    rules = {name: body.pop(name) for name in ("allow", "deny", "secrets") if name in body}
    return body | {"policy": rules} if rules else body


def run(options: Options) -> Body:
    body = with_policy(checked(options, Run))
    if not isinstance(body.get("stdin", ""), str):
        body["stdin_base64"] = base64_of(body.pop("stdin"), "stdin")
    for path, content in files_in(body).items():
        if isinstance(content, str):
            body.setdefault("files", {})[path] = content
        else:
            body.setdefault("files_base64", {})[path] = base64_of(content, f"the file {path!r}")
    return body


def sandbox(options: Options) -> Body:
    return with_policy(checked(options, SandboxOptions))


def policy(options: Options) -> Body:
    return checked(options, PolicyOptions)


def process(command: str | Sequence[str], options: Options) -> Body:
    words = ["sh", "-c", command] if isinstance(command, str) else command
    return checked(options, ProcessOptions) | {"command": words}


def cell(code: str, options: Options) -> Body:
    return checked(options, CellOptions) | {"code": code}


def build(options: Options) -> Body:
    body = checked(options, BuildOptions)
    if "from_" in body:
        body["from"] = body.pop("from_")
    files = files_in(body)
    executable = body.pop("executable", ())
    for path in executable:
        if path not in files:
            raise ValueError(f"{path!r} is in executable, but not in files")
    body["files"] = [
        {
            "path": path,
            "content_base64": base64_of(content, f"the file {path!r}"),
            "executable": path in executable,
        }
        for path, content in files.items()
    ]
    return body
