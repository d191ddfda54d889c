"""The keyword arguments of runs, sandboxes, processes and builds.

They are named as in docs/openapi.json, which gives their defaults and limits.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from .models import Language


class Secret(TypedDict):
    """A header that the proxy adds to HTTPS requests. The guest never sees its value."""

    host: str
    header: str
    value: str


class Mount(TypedDict, total=False):
    path: str
    volume: str
    client_folder: str
    writable: bool


class PolicyOptions(TypedDict, total=False):
    allow: Sequence[str]
    """Rules such as `example.com` or `*.example.com:22`."""
    deny: Sequence[str]
    secrets: Sequence[Secret]


class SizeOptions(TypedDict, total=False):
    cpus: int
    memory_bytes: int
    disk_bytes: int


class GuestOptions(PolicyOptions, SizeOptions, total=False):
    template: str
    """A template's name, or a snapshot's id or name."""
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    timeout_seconds: float


class RunOptions(GuestOptions, total=False):
    language: Language
    args: Sequence[str]
    stdin: str | bytes
    files: Mapping[str, str | bytes]
    """Files to write first, by path."""
    outputs: Sequence[str]
    """Patterns such as `*.png` or `out/**`, for the files to bring back."""
    output_limit_bytes: int
    stream_limit_bytes: int
    cpu_timeout_seconds: float
    rewind: bool


class Run(RunOptions, total=False):
    """One run of a batch."""

    code: str


class SandboxOptions(GuestOptions, total=False):
    metadata: Mapping[str, str]
    on_timeout: Literal["remove", "pause"]
    idle_timeout_seconds: float
    retention_seconds: float
    auto_resume: bool
    entrypoint: bool
    public_ports: bool
    recover: bool


class TerminalSize(TypedDict):
    columns: int
    rows: int


class CellOptions(TypedDict, total=False):
    env: Mapping[str, str]
    timeout_seconds: float


class ProcessOptions(CellOptions, total=False):
    user: str
    folder: str
    label: str
    open_input: bool
    terminal: TerminalSize


class Credentials(TypedDict):
    user: str
    password: str


class BuildOptions(SizeOptions, total=False):
    dockerfile: str
    recipe: str
    from_: str
    files: Mapping[str, str | bytes]
    """What the build may copy, by path."""
    executable: Sequence[str]
    """The paths in `files` that are programs."""
    args: Mapping[str, str]
    target: str
    secrets: Mapping[str, str]
    credentials: Credentials
    only_allowed: bool
    no_cache: bool
