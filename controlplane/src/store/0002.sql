-- Runs as it stands on SQLite and on PostgreSQL, after `0001.sql`.

-- Which host of a fleet a session is on.
ALTER TABLE sessions ADD COLUMN host TEXT;
