-- With its deployments. `sealed` holds an online endpoint's keys.
CREATE TABLE endpoints (
    workspace TEXT NOT NULL REFERENCES workspaces,
    name      TEXT NOT NULL,
    record    BLOB NOT NULL,
    sealed    BLOB,
    PRIMARY KEY (workspace, name)
);

-- Each has a compute of the same name.
CREATE TABLE instances (
    name      TEXT PRIMARY KEY,
    workspace TEXT NOT NULL REFERENCES workspaces,
    record    BLOB NOT NULL
);
