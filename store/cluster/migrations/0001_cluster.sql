-- A release that has run this file keeps its checksum, so it must not change.

-- What all servers must agree on: the cluster's id, and the certificate of the link between them.
CREATE TABLE settings (
    name text PRIMARY KEY,
    value text NOT NULL
);

-- A writer locks its counter's row until it commits, so numbers become visible in order.
CREATE TABLE counters (
    name text PRIMARY KEY,
    value bigint NOT NULL
);
INSERT INTO counters VALUES
    ('records', 0), ('events', 0), ('trimmed_events', 0), ('departures', 0), ('collected_at', 0);

-- A row is a server's lease. The lease ends when the row is deleted.
CREATE TABLE servers (
    id text PRIMARY KEY,
    host_name text NOT NULL,
    address text NOT NULL,
    cpu text NOT NULL,
    expires_at timestamptz NOT NULL,
    is_draining boolean NOT NULL DEFAULT false,
    free_count bigint NOT NULL DEFAULT 0,
    free_memory bigint NOT NULL DEFAULT 0,
    templates text[] NOT NULL DEFAULT '{}',
    -- A key's id for each VM that is no sandbox, if the key has a quota of running VMs.
    run_keys text[] NOT NULL DEFAULT '{}',
    records_version bigint NOT NULL DEFAULT 0,
    usage_batch bigint NOT NULL DEFAULT 0
);

-- Keys, snapshots, templates, shares, volumes and webhooks. Every server follows all of them.
CREATE TABLE records (
    kind text,
    id text,
    version bigint NOT NULL UNIQUE,
    -- Null for a deleted record, until every server has seen that.
    body text,
    -- For a webhook, the position of the last event that it accepted.
    progress bigint,
    PRIMARY KEY (kind, id)
);

CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    key text NOT NULL,
    cursor text COLLATE "C" NOT NULL,
    state text NOT NULL,
    labels text[] NOT NULL,
    cpu text,
    memory bigint NOT NULL,
    disk bigint NOT NULL,
    -- When a server must look at it without a request, in microseconds since 1970.
    due_at bigint,
    body text NOT NULL,
    token text,
    server text REFERENCES servers ON DELETE SET NULL,
    fence bigint NOT NULL
);
CREATE INDEX ON sandboxes (cursor);
CREATE INDEX ON sandboxes (key, cursor);
CREATE INDEX ON sandboxes (key, state, cursor);
CREATE INDEX ON sandboxes USING gin (labels);
CREATE INDEX ON sandboxes (server) WHERE server IS NOT NULL;
CREATE INDEX ON sandboxes (due_at) WHERE server IS NULL AND due_at IS NOT NULL;

-- Whatever else one server at a time is in charge of.
CREATE TABLE leases (
    name text PRIMARY KEY,
    server text NOT NULL REFERENCES servers ON DELETE CASCADE
);
CREATE INDEX ON leases (server);

CREATE TABLE idempotency_keys (
    id text PRIMARY KEY,
    request text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- The server that is making an attempt.
    server text REFERENCES servers ON DELETE SET NULL,
    results text[]
);
CREATE INDEX ON idempotency_keys (created_at);
CREATE INDEX ON idempotency_keys (server) WHERE server IS NOT NULL;

CREATE TABLE events (
    position bigint PRIMARY KEY,
    body text NOT NULL
);

CREATE TABLE usage (
    key text PRIMARY KEY,
    runs bigint NOT NULL,
    sandboxes bigint NOT NULL,
    vcpu_seconds double precision NOT NULL,
    memory_gib_seconds double precision NOT NULL
);

-- A folder names files, and a file names blobs. The foreign keys keep anything that is named from
-- being collected, and anything that was collected from being named.
CREATE TABLE blobs (
    digest text PRIMARY KEY,
    object text NOT NULL UNIQUE,
    is_stored boolean NOT NULL DEFAULT false,
    unused_since timestamptz
);

CREATE TABLE files (
    id text PRIMARY KEY,
    unused_since timestamptz
);

CREATE TABLE file_blobs (
    file text REFERENCES files ON DELETE CASCADE,
    object text REFERENCES blobs (object),
    PRIMARY KEY (file, object)
);
CREATE INDEX ON file_blobs (object);

CREATE TABLE folders (
    name text PRIMARY KEY,
    key text NOT NULL,
    manifest bytea NOT NULL
);
CREATE INDEX ON folders (key);

CREATE TABLE folder_files (
    folder text REFERENCES folders ON DELETE CASCADE,
    file text REFERENCES files,
    -- What counts against the key's quota.
    bytes bigint NOT NULL,
    PRIMARY KEY (folder, file)
);
CREATE INDEX ON folder_files (file);

-- Objects that are yet to be deleted from the bucket.
CREATE TABLE garbage (
    object text PRIMARY KEY
);
