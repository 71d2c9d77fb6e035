-- Times are Unix milliseconds. A `state` is the planner's record as JSON, and a `spec` a runyard.v1 message.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE workspaces (
    name TEXT PRIMARY KEY
);
INSERT INTO workspaces (name) VALUES ('default');

CREATE TABLE users (
    name TEXT PRIMARY KEY
);

CREATE TABLE computes (
    name  TEXT PRIMARY KEY,
    spec  BLOB NOT NULL,
    state TEXT NOT NULL
);

CREATE TABLE nodes (
    name    TEXT PRIMARY KEY,
    compute TEXT NOT NULL REFERENCES computes,
    state   TEXT NOT NULL
);

CREATE TABLE tokens (
    hash      TEXT PRIMARY KEY,
    user_name TEXT REFERENCES users,
    node      TEXT REFERENCES nodes ON DELETE CASCADE,
    CHECK ((user_name IS NULL) <> (node IS NULL))
);
CREATE INDEX tokens_by_node ON tokens (node);

CREATE TABLE assets (
    id        INTEGER PRIMARY KEY,
    workspace TEXT NOT NULL REFERENCES workspaces,
    kind      TEXT NOT NULL,
    name      TEXT NOT NULL,
    version   TEXT NOT NULL,
    owner     TEXT NOT NULL REFERENCES users,
    archived  BOOLEAN NOT NULL DEFAULT FALSE,
    spec      BLOB NOT NULL,
    UNIQUE (workspace, kind, name, version)
);

-- Runs of the same job share a row, since the run's name is left out of it.
CREATE TABLE jobs (
    hash TEXT PRIMARY KEY,
    spec BLOB NOT NULL
);

CREATE TABLE runs (
    id              INTEGER PRIMARY KEY,
    workspace       TEXT NOT NULL REFERENCES workspaces,
    owner           TEXT NOT NULL REFERENCES users,
    name            TEXT NOT NULL,
    type            TEXT NOT NULL,
    job             TEXT NOT NULL REFERENCES jobs,
    idempotency_key TEXT,
    warnings        TEXT NOT NULL,
    created_at      BIGINT NOT NULL,
    ended_at        BIGINT,
    state           TEXT NOT NULL,
    UNIQUE (workspace, name),
    UNIQUE (workspace, idempotency_key)
);
CREATE INDEX runs_by_type ON runs (workspace, type, id);
CREATE INDEX live_runs ON runs (id) WHERE ended_at IS NULL;

-- A segment holds the log's bytes from start_offset up to end_offset: in the row if short, else in a blob.
CREATE TABLE log_segments (
    run          BIGINT NOT NULL REFERENCES runs,
    attempt      INTEGER NOT NULL,
    rank         INTEGER NOT NULL,
    stream       INTEGER NOT NULL,
    end_offset   BIGINT NOT NULL,
    start_offset BIGINT NOT NULL,
    data         BLOB,
    blob_hash    TEXT,
    PRIMARY KEY (run, attempt, rank, stream, end_offset)
);

-- A value is kept as its 64 bits, because SQLite would store NaN as NULL.
CREATE TABLE metrics (
    run        BIGINT NOT NULL REFERENCES runs,
    attempt    INTEGER NOT NULL,
    system     BOOLEAN NOT NULL,
    name       TEXT NOT NULL,
    sequence   BIGINT NOT NULL,
    step       BIGINT NOT NULL,
    value_bits BIGINT NOT NULL,
    logged_at  BIGINT NOT NULL,
    PRIMARY KEY (run, attempt, system, name, sequence)
) WITHOUT ROWID;

-- Parameters and tags that a script logged.
CREATE TABLE labels (
    run      BIGINT NOT NULL REFERENCES runs,
    attempt  INTEGER NOT NULL,
    kind     TEXT NOT NULL,
    name     TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    value    TEXT NOT NULL,
    PRIMARY KEY (run, attempt, kind, name)
);

-- `output` is empty for the run's artifacts.
CREATE TABLE files (
    run        BIGINT NOT NULL REFERENCES runs,
    attempt    INTEGER NOT NULL,
    output     TEXT NOT NULL,
    path       TEXT NOT NULL,
    sequence   BIGINT NOT NULL,
    size       BIGINT NOT NULL,
    hash       TEXT NOT NULL,
    executable BOOLEAN NOT NULL,
    PRIMARY KEY (run, attempt, output, path)
) WITHOUT ROWID;
