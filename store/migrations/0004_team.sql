-- A user with no `spec` has run a scheduler, and is an admin.
ALTER TABLE users ADD COLUMN spec BLOB;

CREATE TABLE roles (
    user_name TEXT NOT NULL REFERENCES users,
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    role      INTEGER NOT NULL,
    PRIMARY KEY (user_name, workspace)
);

CREATE TABLE user_tokens (
    hash       TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL,
    spec       BLOB NOT NULL
);

-- Of a join token. NULL means never.
ALTER TABLE tokens ADD COLUMN expires_at BIGINT;

CREATE TABLE audit (
    id        BIGINT PRIMARY KEY,
    workspace TEXT NOT NULL,
    user_name TEXT NOT NULL,
    spec      BLOB NOT NULL
);
CREATE INDEX audit_by_workspace ON audit (workspace, id);

-- What is `sealed` is encrypted with the key in the scheduler's home.
CREATE TABLE secrets (
    workspace TEXT NOT NULL REFERENCES workspaces,
    name      TEXT NOT NULL,
    spec      BLOB NOT NULL,
    sealed    BLOB NOT NULL,
    PRIMARY KEY (workspace, name)
);

CREATE TABLE webhooks (
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    name      TEXT NOT NULL,
    events    TEXT NOT NULL,
    spec      BLOB NOT NULL,
    sealed    BLOB NOT NULL,
    PRIMARY KEY (workspace, name)
);

-- Written in the commit that makes the event true, and removed once the webhook has answered.
CREATE TABLE deliveries (
    workspace  TEXT NOT NULL,
    webhook    TEXT NOT NULL,
    id         TEXT NOT NULL,
    body       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    due_at     BIGINT NOT NULL,
    error      TEXT NOT NULL,
    PRIMARY KEY (workspace, webhook, id),
    FOREIGN KEY (workspace, webhook) REFERENCES webhooks (workspace, name) ON DELETE CASCADE
);
CREATE INDEX deliveries_by_time ON deliveries (due_at);

-- Attempts that have ended and nodes that are gone, as JSON. It refers to nothing, so that it outlasts them.
CREATE TABLE charges (
    id       TEXT PRIMARY KEY,
    ended_at BIGINT NOT NULL,
    record   TEXT NOT NULL
);
CREATE INDEX charges_by_end ON charges (ended_at);
