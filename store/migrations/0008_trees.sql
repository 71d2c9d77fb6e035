-- These three are as in the message File. A link or a folder has an empty hash.
ALTER TABLE files ADD COLUMN type INTEGER NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN mode INTEGER NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN target TEXT NOT NULL DEFAULT '';
CREATE INDEX links_of_runs ON files (run, attempt, output) WHERE target <> '';

-- It may be half written, so no attempt resumes from it.
ALTER TABLE files ADD COLUMN unfinished INTEGER NOT NULL DEFAULT 0;
UPDATE files SET unfinished = 1 WHERE path || '/' LIKE '%.partial/%';

ALTER TABLE paths ADD COLUMN type INTEGER NOT NULL DEFAULT 0;
ALTER TABLE paths ADD COLUMN mode INTEGER NOT NULL DEFAULT 0;
ALTER TABLE paths ADD COLUMN target TEXT NOT NULL DEFAULT '';
CREATE INDEX links_of_paths ON paths (workspace, root) WHERE target <> '';

-- 0 if it was uploaded. Otherwise the length of the path of the output that put it there, which a later one may replace.
ALTER TABLE paths ADD COLUMN published INTEGER NOT NULL DEFAULT 0;
UPDATE paths SET published = 1 WHERE root = '' AND hash IN (SELECT hash FROM files WHERE output <> '');

ALTER TABLE publications ADD COLUMN merges INTEGER NOT NULL DEFAULT 1;

-- What each node of an attempt on several has at a path. The attempt's rows in `files` are worked out from these.
CREATE TABLE node_files (
    run        BIGINT NOT NULL REFERENCES runs,
    attempt    INTEGER NOT NULL,
    output     TEXT NOT NULL,
    path       TEXT NOT NULL,
    node       INTEGER NOT NULL,
    sequence   BIGINT NOT NULL,
    size       BIGINT NOT NULL,
    hash       TEXT NOT NULL,
    executable INTEGER NOT NULL,
    type       INTEGER NOT NULL,
    mode       INTEGER NOT NULL,
    target     TEXT NOT NULL,
    unfinished INTEGER NOT NULL,
    PRIMARY KEY (run, attempt, output, path, node)
) WITHOUT ROWID;

-- Places in buckets and mounted folders that hold an output, by a hash, with the last run to write there.
-- No completed run has written a file that is newer than `written_until`, by the place's own clock.
CREATE TABLE places (
    workspace     TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    hash          TEXT NOT NULL,
    run           BIGINT NOT NULL,
    claimed_at    BIGINT NOT NULL,
    written_until BIGINT NOT NULL,
    PRIMARY KEY (workspace, hash)
);

-- Who may read a blob: a workspace, or for a time the user or node that has uploaded it.
-- Until `kept_until`, a grant stays although nothing of the grantee's refers to the blob.
CREATE TABLE blob_grants (
    hash       TEXT NOT NULL REFERENCES blobs ON DELETE CASCADE,
    grantee    TEXT NOT NULL,
    kept_until BIGINT NOT NULL,
    PRIMARY KEY (hash, grantee)
) WITHOUT ROWID;

-- What is known of builds is kept for each workspace apart.
INSERT INTO environment_facts (kind, hash, value)
SELECT kind, name || ' ' || hash, value FROM environment_facts, workspaces WHERE kind = 'built';
DELETE FROM environment_facts WHERE kind IN ('built', 'prepared', 'published', 'publisher') AND hash NOT LIKE '% %';

-- What is left for the scheduler to do, which has the blobs and the key.
INSERT INTO settings (name, value)
SELECT column1, '' FROM (VALUES ('blobs_lack_grants'), ('credentials_are_clear')) AS to_do WHERE EXISTS (SELECT 1 FROM users);
