"""Descriptions of what a server holds. Times are RFC 3339 text, and docs/openapi.json has more."""

from typing import Literal

from ._record import Record

Language = Literal["python", "javascript", "bash"]
State = Literal["running", "paused", "lost"]


class MountInfo(Record):
    path: str
    volume: str | None
    client_folder: str | None
    writable: bool


class SecretInfo(Record):
    host: str
    header: str


class PolicyInfo(Record):
    allow: list[str]
    deny: list[str]
    secrets: list[SecretInfo]


class SandboxInfo(Record):
    id: str
    state: State
    template: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    created_at: str
    expires_at: str | None
    timeout_seconds: float
    on_timeout: Literal["remove", "pause"]
    idle_timeout_seconds: float | None
    retention_seconds: float | None
    auto_resume: bool
    metadata: dict[str, str]
    mounts: list[MountInfo]
    policy: PolicyInfo
    reason: str | None
    """Why it is lost."""
    recoverable: bool
    saved_at: str | None
    token: str
    """Opens its ports without a key."""


class Usage(Record):
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int
    received_bytes: int
    sent_bytes: int


class AuditEvent(Record):
    number: int
    time_ms: int
    event: str
    connection: int
    destination: str
    address: str | None
    request: str | None
    rule: str | None
    reason: str | None
    bytes_sent: int
    bytes_received: int
    duration_ms: int
    dropped: int


class VolumeFileInfo(Record):
    path: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified_at: str
    target: str | None
    """Where a link points."""


class FileInfo(VolumeFileInfo):
    owner: str
    group: str


class ProcessInfo(Record):
    id: int
    pid: int
    command: list[str]
    user: str
    folder: str
    label: str | None


class ContextInfo(Record):
    id: int
    language: Language
    user: str
    folder: str
    alive: bool
    """If not, it needs a restart."""


class Snapshot(Record):
    id: str
    name: str | None
    sandbox: str
    created_at: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    mounts: list[MountInfo]


class Template(Record):
    name: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    shared_with: list[str] | None


class BuiltTemplate(Template):
    log: list[str]


class Build(Record):
    id: str
    template: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    created_at: str
    error: str | None


class VolumeInfo(Record):
    id: str
    name: str
    created_at: str
    stored_bytes: int


class KeyUsage(Record):
    runs: int
    sandboxes: int
    vcpu_seconds: float
    memory_gib_seconds: float


class Key(Record):
    id: str
    name: str
    profile: str
    created_at: str
    revoked_at: str | None
    stored_bytes: int
    reserved_disk_bytes: int
    admin: bool
    usage: KeyUsage


class NewKey(Key):
    secret: str
    """What requests send. The server shows it only once."""


class SandboxSummary(Record):
    """Any key's sandbox, as an admin sees it."""

    id: str
    key: str
    state: State
    reason: str | None
    template: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    metadata: dict[str, str]
    policy: PolicyInfo
    created_at: str
    expires_at: str | None
    usage: Usage | None


class LifecycleEvent(Record):
    """The `type`s `started` and `missed` have only a `position`. At `missed`, events were lost."""

    type: str
    position: int
    time: str
    change: Literal["created", "paused", "resumed", "rolled_back", "lost", "removed"]
    sandbox: str
    key: str
    template: str
    reason: str | None


class Webhook(Record):
    id: str
    url: str
    created_at: str
    last_error: str | None


class NewWebhook(Webhook):
    secret: str
    """What its requests are signed with. The server shows it only once."""
