CREATE INDEX runs_at_top ON runs (workspace, id) WHERE parent = '';

-- A parallel step's, from when each is first handed out. `state` is JSON.
CREATE TABLE mini_batches (
    run    BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number BIGINT NOT NULL,
    state  TEXT NOT NULL,
    PRIMARY KEY (run, number)
) WITHOUT ROWID;

-- Steps that have ended, as JSON: the last of each fingerprint that completed, and the last of each name. A row outlives
-- its run, so that the next step can say why it is not reused.
CREATE TABLE past_steps (
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    hash      TEXT NOT NULL,
    step      TEXT NOT NULL,
    PRIMARY KEY (workspace, hash)
);

CREATE TABLE schedules (
    workspace TEXT NOT NULL REFERENCES workspaces,
    name      TEXT NOT NULL,
    spec      BLOB NOT NULL,
    PRIMARY KEY (workspace, name)
);
