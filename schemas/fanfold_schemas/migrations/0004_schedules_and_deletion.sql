-- Where subscriptions start, schedules, and what keeps a run from being deleted.

-- By partition, for start="latest": the topic's end when it was first registered. Kafka forgets an idle group.
ALTER TABLE ns.subscriptions ADD COLUMN first_offsets bigint[] NOT NULL DEFAULT '{}';

CREATE INDEX ON ns.runs ((delivery ->> 'cause') COLLATE "C") WHERE delivery IS NOT NULL;

CREATE TABLE ns.schedules (
    workflow text NOT NULL,
    name text NOT NULL,
    cron text NOT NULL,
    timezone text NOT NULL,
    missed text NOT NULL CHECK (missed IN ('latest', 'all', 'skip')),
    overlap boolean NOT NULL,
    trigger text NOT NULL,  -- JSON: the input, priority, labels and budget of its runs
    settled_until float8 NOT NULL DEFAULT ns.now(),  -- every instant up to here has been fired or passed over
    due_at float8,          -- the next instant; null until an orchestrator has worked it out
    last_run text COLLATE "C",
    fired_at float8,
    PRIMARY KEY (workflow, name)
);
GRANT INSERT, UPDATE, DELETE ON ns.schedules TO fanfold_worker;

CREATE FUNCTION ns.is_deleted(run text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (SELECT true FROM ns.tombstones WHERE run_id = run) IS NOT NULL
        OR (SELECT deleting FROM ns.runs WHERE id = run) IS TRUE
$$;

-- Shadows count, and so does the undoing of a late effect.
CREATE FUNCTION ns.is_live(run text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT bool_or(ended_at IS NULL) FROM ns.generations WHERE run_id = run) IS TRUE
        OR (SELECT bool_or(state = 'open') FROM ns.visits WHERE run_id = run) IS TRUE;
END $$;

-- Null if the run, with its tree, may be deleted.
CREATE FUNCTION ns.reason_to_keep(run text) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    top text := (SELECT root FROM ns.runs WHERE id = run);
    tree text[] := ARRAY(SELECT id FROM ns.runs WHERE root = run) || run;
    other text;
BEGIN
    IF top IS NOT NULL THEN
        RETURN format('It is a child, and goes only with its whole tree. Delete %L.', top);
    ELSIF ns.is_live(run) THEN
        RETURN 'It has not ended, or a shadow of it has not. Wait for it, or cancel it.';
    END IF;
    SELECT child INTO other FROM unnest(tree) child WHERE child <> run AND ns.is_live(child) LIMIT 1;
    IF FOUND THEN
        RETURN format('Its child %L has not ended. Wait for it, or cancel it.', other);
    ELSIF (SELECT bool_or(closed_at IS NULL) FROM ns.letters WHERE run_id = ANY (tree)) THEN
        RETURN 'It has open dead letters. Resolve or discard them: fanfold dlq list';
    ELSIF EXISTS (SELECT FROM ns.effects_pending(ARRAY[run])) THEN
        RETURN 'One of its effects is in doubt or has yet to be undone. See: fanfold effects list';
    END IF;
    SELECT min(id) FILTER (WHERE ended_at IS NULL) INTO other FROM ns.runs
    WHERE delivery IS NOT NULL AND (delivery ->> 'cause') COLLATE "C" = ANY (tree);
    IF other IS NOT NULL THEN
        RETURN format('The delivery %L of one of its events has not ended. Wait for it, or cancel it.', other);
    END IF;
    RETURN NULL;
END $$;
