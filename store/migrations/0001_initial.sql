-- In SQLite's dialect, from which store/schema.rs derives PostgreSQL's. A flag is 0 or 1.
-- Times are Unix milliseconds. A `state` is the planner's record as JSON, and a `spec` a runyard.v1 message.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- One row. Every write checks `epoch`, which rises with each new leader.
CREATE TABLE lease (
    epoch    BIGINT PRIMARY KEY,
    holder   TEXT NOT NULL,
    renewals BIGINT NOT NULL
);
INSERT INTO lease (epoch, holder, renewals) VALUES (0, '', 0);

CREATE TABLE workspaces (
    name TEXT PRIMARY KEY
);
INSERT INTO workspaces (name) VALUES ('default');

CREATE TABLE users (
    name TEXT PRIMARY KEY
);

-- The leader and its standbys, each with the token in its home.
CREATE TABLE schedulers (
    id         TEXT PRIMARY KEY,
    addresses  TEXT NOT NULL,
    user_name  TEXT NOT NULL REFERENCES users,
    token_hash TEXT NOT NULL,
    seen_at    BIGINT NOT NULL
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

-- A node's credential, or a compute's join token.
CREATE TABLE tokens (
    hash    TEXT PRIMARY KEY,
    node    TEXT REFERENCES nodes ON DELETE CASCADE,
    compute TEXT REFERENCES computes ON DELETE CASCADE,
    CHECK ((node IS NULL) <> (compute IS NULL))
);
CREATE INDEX tokens_by_node ON tokens (node);

-- What the blob store holds. Until `kept_until`, a blob stays although nothing refers to it.
CREATE TABLE blobs (
    hash       TEXT PRIMARY KEY,
    size       BIGINT NOT NULL,
    kept_until BIGINT NOT NULL
) WITHOUT ROWID;

CREATE TABLE assets (
    id        INTEGER PRIMARY KEY,
    workspace TEXT NOT NULL REFERENCES workspaces,
    kind      TEXT NOT NULL,
    name      TEXT NOT NULL,
    version   TEXT NOT NULL,
    owner     TEXT NOT NULL REFERENCES users,
    archived  INTEGER NOT NULL,
    spec      BLOB NOT NULL,
    UNIQUE (workspace, kind, name, version)
);

-- Runs of the same job share a row, since the run's name is left out of it.
CREATE TABLE jobs (
    hash TEXT PRIMARY KEY,
    spec BLOB NOT NULL
);

-- A deleted run has the type `deleted` and no name that a job could have, until its other rows are gone.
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
CREATE INDEX runs_by_end ON runs (ended_at);
CREATE INDEX runs_by_job ON runs (job);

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

-- A value is kept as its 64 bits, because SQLite would store NaN as NULL. What a script names is kept as
-- bytes, because PostgreSQL's text cannot hold a NUL.
CREATE TABLE metrics (
    run        BIGINT NOT NULL REFERENCES runs,
    attempt    INTEGER NOT NULL,
    system     INTEGER NOT NULL,
    name       BLOB NOT NULL,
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
    name     BLOB NOT NULL,
    sequence BIGINT NOT NULL,
    value    BLOB NOT NULL,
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
    executable INTEGER NOT NULL,
    PRIMARY KEY (run, attempt, output, path)
) WITHOUT ROWID;
