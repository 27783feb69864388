-- Runs as it stands on SQLite and on PostgreSQL, after `0001.sql`.

-- Which host of a fleet a session is on.
ALTER TABLE sessions ADD COLUMN host TEXT;

-- The logins of people that have yet to expire. It is for plans and reviews only: no decision reads it.
CREATE TABLE logins (
    address TEXT NOT NULL,
    idp_groups TEXT NOT NULL,
    issued_ms BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL
);
CREATE INDEX logins_by_expiry ON logins (expires_ms);
INSERT INTO logins (address, idp_groups, issued_ms, expires_ms)
    SELECT address, idp_groups, last_login_ms, logins_expire_ms FROM people, cluster;

-- For a workload, the narrowest `join` that admits it. It is sealed, and opens only beside `id`.
ALTER TABLE components ADD COLUMN admitted_by BYTEA;
