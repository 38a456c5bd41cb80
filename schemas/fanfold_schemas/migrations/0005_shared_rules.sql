-- Rules that several queries had each written out.

CREATE VIEW ns.live_workers AS
SELECT id, host, pid, started_at, expires_at, serving FROM ns.workers WHERE NOT stopped AND expires_at > ns.now();

CREATE FUNCTION ns.step_visit(step_id text) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 1)::bigint $$;
CREATE FUNCTION ns.step_index(step_id text) RETURNS int LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 2)::int $$;
CREATE FUNCTION ns.step_attempt(step_id text) RETURNS int LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 3)::int $$;
