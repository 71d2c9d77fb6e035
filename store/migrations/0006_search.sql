-- What lists filter and sort by. The first two repeat `state`, and the others the job. `title` and `words` are in lower
-- case. store/schema.rs fills them in for older runs.
ALTER TABLE runs ADD COLUMN status INTEGER;
ALTER TABLE runs ADD COLUMN last_attempt INTEGER;
ALTER TABLE runs ADD COLUMN title TEXT;
ALTER TABLE runs ADD COLUMN words TEXT;
CREATE INDEX runs_to_fill_in ON runs (id) WHERE words IS NULL;
