ALTER TABLE workspaces ADD COLUMN spec BLOB;

-- `experiment` is an id in `tracked`. Only a job's specification has the name, so store/schema.rs fills it in for
-- older runs. `parent` is a run's name, or empty.
ALTER TABLE runs ADD COLUMN experiment TEXT;
ALTER TABLE runs ADD COLUMN parent TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN archived INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_by_experiment ON runs (experiment, workspace, id);
CREATE INDEX runs_by_parent ON runs (workspace, parent, id) WHERE parent <> '';

CREATE TABLE asset_labels (
    workspace TEXT NOT NULL REFERENCES workspaces,
    kind      TEXT NOT NULL,
    name      TEXT NOT NULL,
    label     TEXT NOT NULL,
    version   TEXT NOT NULL,
    PRIMARY KEY (workspace, kind, name, label)
);

CREATE TABLE datastores (
    workspace TEXT NOT NULL REFERENCES workspaces,
    name      TEXT NOT NULL,
    spec      BLOB NOT NULL,
    PRIMARY KEY (workspace, name)
);

-- Files that are not a run's. `root` is empty for the built-in datastore, and else a logged model's id.
CREATE TABLE paths (
    workspace  TEXT NOT NULL REFERENCES workspaces,
    root       TEXT NOT NULL,
    path       TEXT NOT NULL,
    size       BIGINT NOT NULL,
    hash       TEXT NOT NULL,
    executable INTEGER NOT NULL,
    PRIMARY KEY (workspace, root, path)
) WITHOUT ROWID;

-- What becomes of an output in the commit that completes its run: an asset, a path in the built-in datastore, or both.
CREATE TABLE publications (
    run     BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    attempt INTEGER NOT NULL,
    output  TEXT NOT NULL,
    asset   BLOB,
    path    TEXT NOT NULL,
    is_file INTEGER NOT NULL,
    PRIMARY KEY (run, attempt, output)
);

-- MLflow's experiments, registered models, logged models and the metrics of those, as its JSON.
CREATE TABLE tracked (
    workspace TEXT NOT NULL REFERENCES workspaces,
    kind      TEXT NOT NULL,
    id        TEXT NOT NULL,
    run       BIGINT REFERENCES runs ON DELETE CASCADE,
    body      TEXT NOT NULL,
    PRIMARY KEY (workspace, kind, id)
);
CREATE INDEX tracked_by_run ON tracked (run) WHERE run IS NOT NULL;

-- Of each metric that a script logged, the point with the highest step, and then time.
CREATE TABLE latest_metrics (
    run        BIGINT NOT NULL REFERENCES runs,
    attempt    INTEGER NOT NULL,
    name       BLOB NOT NULL,
    step       BIGINT NOT NULL,
    logged_at  BIGINT NOT NULL,
    value_bits BIGINT NOT NULL,
    PRIMARY KEY (run, attempt, name)
) WITHOUT ROWID;
INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits)
SELECT run, attempt, name, step, logged_at, value_bits FROM (
    SELECT *, ROW_NUMBER() OVER (PARTITION BY run, attempt, name ORDER BY step DESC, logged_at DESC, sequence DESC) AS place
    FROM metrics WHERE system = 0
) ranked WHERE place = 1;

-- What is known of environments, by a hash. store/environments.rs has the kinds.
CREATE TABLE environment_facts (
    kind  TEXT NOT NULL,
    hash  TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (kind, hash)
);
