-- `ns` stands for the namespace's schema. Times are seconds since the epoch, by the database's clock.
-- Values are bytea: JSON, or a reference. Nothing has a foreign key, so that rows are written and deleted in bulk.

CREATE FUNCTION ns.now() RETURNS float8 LANGUAGE sql VOLATILE AS 'SELECT date_part(''epoch'', clock_timestamp())';

-- The registry: what deployed code declares. Workers write it.

CREATE TABLE ns.graphs (
    hash text PRIMARY KEY,
    workflow text NOT NULL,
    spec bytea NOT NULL,
    first_registered_at float8 NOT NULL DEFAULT ns.now()
);

CREATE TABLE ns.workflows (
    name text PRIMARY KEY,
    graph text NOT NULL,  -- registered last
    retain float8,        -- seconds to keep an ended run; null keeps it
    registered_at float8 NOT NULL DEFAULT ns.now()
);

CREATE TABLE ns.consumers (
    name text PRIMARY KEY,  -- 'orchestrator' is one too
    owner text NOT NULL,
    respond_within float8 NOT NULL,
    partitions int NOT NULL,  -- of its work topic
    redrive_limit int NOT NULL DEFAULT 3,
    redrive_after float8,     -- set: exhausted letters are redriven after this long, up to the limit
    external_slots int        -- set: served without Fanfold's worker, this many calls at a time
);

CREATE TABLE ns.subscriptions (
    name text PRIMARY KEY,  -- also the name of its one-node workflow
    consumer text NOT NULL,
    topic text NOT NULL,
    workflow text,          -- whose events; null for any other topic
    types text[] NOT NULL DEFAULT '{}',
    node text
);

CREATE TABLE ns.secrets (name text PRIMARY KEY, value bytea NOT NULL);
INSERT INTO ns.secrets VALUES ('signal_tokens', uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));

-- What workers keep for themselves.

CREATE TABLE ns.workers (
    id text PRIMARY KEY,
    host text NOT NULL,
    pid int NOT NULL,
    started_at float8 NOT NULL DEFAULT ns.now(),
    expires_at float8 NOT NULL,  -- each heartbeat moves it
    stopped boolean NOT NULL DEFAULT false,
    -- By consumer: {"slots": calls at a time, "partitions": [owned now], "nodes": ["workflow/node"]}.
    serving jsonb NOT NULL DEFAULT '{}'
);

CREATE TABLE ns.claims (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,
    done boolean NOT NULL DEFAULT false,  -- Kafka has its result
    batch bigint NOT NULL,                -- the worker's count of claim calls, which makes one safe to repeat
    worker text NOT NULL,
    PRIMARY KEY (visit, index, attempt)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_truncate = false);

CREATE TABLE ns.blobs (
    run_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    part int NOT NULL,
    data bytea NOT NULL,
    keys text NOT NULL,
    PRIMARY KEY (run_id, id, part)
);

GRANT INSERT ON ns.graphs, ns.blobs TO fanfold_worker;
GRANT INSERT, UPDATE, DELETE ON ns.workflows, ns.consumers, ns.subscriptions, ns.workers, ns.claims TO fanfold_worker;

-- Run state. The orchestrator alone writes it, holding the run's row lock.

CREATE SEQUENCE ns.ids INCREMENT 1000;  -- each call takes a block

CREATE TABLE ns.runs (
    id text COLLATE "C" PRIMARY KEY,
    workflow text NOT NULL,
    status text NOT NULL,     -- of the current generation
    reason text NOT NULL,     -- why it is waiting, blocked, failed or cancelled
    generation int NOT NULL,  -- the latest that is not a shadow; 0 for a child that exists only in shadow
    version bigint NOT NULL,  -- rises with every transaction that changes the run
    priority int NOT NULL,
    labels jsonb NOT NULL,
    parent text COLLATE "C",
    root text COLLATE "C",    -- null at the top of a tree
    traceparent text NOT NULL,
    budget_dollars float8,
    budget_tokens bigint,
    delivery jsonb,           -- for a subscriber's run: origin, cause and lane
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    ended_at float8,
    deleting boolean NOT NULL
) WITH (fillfactor = 80);
CREATE INDEX ON ns.runs (created_at, id);
CREATE INDEX ON ns.runs (workflow, status, created_at);
CREATE INDEX ON ns.runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX ON ns.runs (root) WHERE root IS NOT NULL;
CREATE INDEX ON ns.runs USING gin (labels jsonb_path_ops) WHERE labels <> '{}';
CREATE INDEX ON ns.runs (id) WHERE deleting;

CREATE TABLE ns.generations (
    run_id text COLLATE "C" NOT NULL,
    number int NOT NULL,
    graph text NOT NULL,
    input bytea NOT NULL,
    output bytea,
    status text NOT NULL,
    reason text NOT NULL,
    shadow boolean NOT NULL,
    base int,                  -- the generation that it runs again
    scope jsonb,               -- of that rerun: start, items, reuse
    effects text,              -- 'keep' or 'redo': what to do about effects that differ from an earlier generation's
    paused boolean NOT NULL,
    halt text,                 -- why nothing is dispatched until a resume: a budget, an account's quota
    ending text,               -- 'failed' or 'cancelled', once that is decided
    undo boolean NOT NULL,     -- whether that ending undoes its effects
    concurrency jsonb NOT NULL,  -- by node, where it was changed
    early jsonb NOT NULL,      -- signals that came before their wait
    parent_step text,          -- in the parent run
    parent_generation int,
    reported text,             -- the state that the parent was last told
    released_at float8 NOT NULL DEFAULT 0,  -- the last resume, or resolving of an effect
    started_by text NOT NULL,
    created_at float8 NOT NULL,
    ended_at float8,
    PRIMARY KEY (run_id, number)
) WITH (fillfactor = 80);

CREATE TABLE ns.visits (
    id bigint PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    generation int NOT NULL,
    node text NOT NULL,
    number int NOT NULL,       -- which visit to the node, from 1; 0 if it was skipped
    sequence int NOT NULL,     -- its place among the generation's visits
    kind text NOT NULL,
    consumer text NOT NULL,
    state text NOT NULL,       -- open, succeeded, skipped, routed (by an error or a timeout), unevaluated, cancelled
    cleared boolean NOT NULL,  -- a later lap has begun
    data bigint NOT NULL,      -- the visit that holds its items: itself, or the one that a rerun reuses
    carry bigint,              -- the visit whose unchanged items a rerun of single items takes over
    arguments jsonb NOT NULL,  -- by parameter: the text of a value
    output bytea,
    label text,
    route text,                -- the node that it chose, or '@end'
    error text,
    signals jsonb NOT NULL,    -- of a wait: payload, by, at
    digest text NOT NULL,      -- of a fan-out's outputs, or of what a wait shows
    source bytea,              -- the list that a fan-out is over
    upstream bigint,           -- or the fan-out visit
    streaming boolean NOT NULL,  -- that visit was still open when this one began
    part int NOT NULL,         -- how far the source has been read
    cursor bigint NOT NULL,
    drained boolean NOT NULL,
    total int,                 -- items, once that is known
    made int NOT NULL,         -- item rows so far. The next counters say how many are in each state.
    parked int NOT NULL,       -- behind others with its concurrency key
    ready int NOT NULL,
    running int NOT NULL,      -- dispatched
    delayed int NOT NULL,      -- before a retry
    waiting int NOT NULL,
    held int NOT NULL,         -- for a person
    succeeded int NOT NULL,
    failed int NOT NULL,
    discarded int NOT NULL,
    unevaluated int NOT NULL,
    cancelled int NOT NULL,
    calls int NOT NULL,        -- in flight: one for each running item, or batch
    retries int NOT NULL,
    streak int NOT NULL,       -- failed attempts since the last success
    press_on boolean NOT NULL, -- a person lifted the early block
    halted boolean NOT NULL,   -- a child run halted, so no more are started until a resume
    chore text,                -- what is being done to all its items, a batch at a time
    chore_cursor int NOT NULL,
    queue text COLLATE "C",    -- 'consumer/workflow/node' while it has work to dispatch; '' for work that needs no worker
    priority int NOT NULL,
    turn float8 NOT NULL,      -- when it was last served
    started_at float8 NOT NULL,
    ended_at float8
) WITH (fillfactor = 80);
CREATE INDEX ON ns.visits (run_id);
CREATE INDEX ON ns.visits (queue, priority DESC, turn) WHERE queue IS NOT NULL;
CREATE INDEX ON ns.visits (kind, started_at) WHERE state = 'open';
CREATE INDEX ON ns.visits (id) WHERE calls > 0;

CREATE TABLE ns.items (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,      -- never resets. A step's id is 'visit.index.attempt'.
    failures int NOT NULL DEFAULT 0,  -- attempts used since the last redrive
    losses int NOT NULL DEFAULT 0,    -- workers that died holding it
    redrives int NOT NULL DEFAULT 0,
    partition int NOT NULL,
    leads boolean NOT NULL,    -- the first of its batch
    state text COLLATE "C" NOT NULL,  -- one of the counters of its visit
    key text COLLATE "C" NOT NULL,
    input bytea NOT NULL,      -- the item, or what a wait shows; empty for a task
    output bytea,
    error text,
    reason text,               -- of its last failure
    letter bigint,
    unanswered jsonb,          -- attempts that were superseded before any result
    position text COLLATE "C", -- input order in a chained fan-out, whose indexes follow arrival
    serial int,                -- order of success, where a chained fan-out reads it
    lane text COLLATE "C",     -- its concurrency key
    heard bigint,              -- the version of the child run that it last heard of
    worker text,
    due_at float8,             -- of a retry, a deadline or a wait's timer
    queued_at float8 NOT NULL, -- its last dispatch
    started_at float8,
    seconds float8,
    PRIMARY KEY (visit, index)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 50000);
CREATE INDEX ON ns.items (visit, state, index) WHERE state <> 'succeeded';
CREATE INDEX ON ns.items (state, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ON ns.items (visit, position) WHERE position IS NOT NULL;
CREATE INDEX ON ns.items (visit, serial) WHERE serial IS NOT NULL;
CREATE INDEX ON ns.items (lane, state, queued_at, visit, index) WHERE lane IS NOT NULL;

-- Steps that did not succeed. The one that did is on its item.
CREATE TABLE ns.attempts (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,
    outcome text NOT NULL,  -- an outcome's kind, or lost, or deadline
    error text NOT NULL,
    worker text,
    queued_at float8 NOT NULL,
    started_at float8,
    ended_at float8 NOT NULL,
    PRIMARY KEY (visit, index, attempt)
);

-- The latest repeat of a step whose output differed from the one that counts.
CREATE TABLE ns.repeats (
    visit bigint NOT NULL,
    index int NOT NULL,
    output bytea NOT NULL,
    at float8 NOT NULL,
    PRIMARY KEY (visit, index)
);

CREATE TABLE ns.letters (
    id bigint PRIMARY KEY,
    consumer text NOT NULL,
    class text NOT NULL CHECK (class IN ('poison', 'invalid', 'exhausted')),
    reason text NOT NULL,
    summary text NOT NULL,  -- the error's first line with its numbers and quotations blanked, to group by
    error text NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    root text COLLATE "C",
    step_id text NOT NULL,
    traceparent text NOT NULL,
    workflow text NOT NULL,
    node text NOT NULL,
    key text NOT NULL,
    visit bigint,           -- set if it is an item's own failure
    index int,
    redrives int NOT NULL,  -- of that item, before this letter
    origin text NOT NULL,
    record bytea NOT NULL,
    created_at float8 NOT NULL,
    closed_at float8,
    action text,            -- a triage action, or cancelled, routed, rerun, answered
    closed_by text,
    why text,
    dlq_offset bigint,
    UNIQUE (consumer, origin)
);
CREATE INDEX ON ns.letters (consumer, class, created_at) WHERE closed_at IS NULL;
CREATE INDEX ON ns.letters (run_id);
CREATE INDEX ON ns.letters (root) WHERE root IS NOT NULL;
CREATE INDEX ON ns.letters (visit, index) WHERE visit IS NOT NULL;

CREATE TABLE ns.commands (
    id text COLLATE "C" PRIMARY KEY,
    kind text NOT NULL,
    run_id text COLLATE "C",
    sender text NOT NULL,
    why text NOT NULL,
    refusal text,  -- null if it was accepted
    answer jsonb NOT NULL,
    at float8 NOT NULL
);
CREATE INDEX ON ns.commands (run_id) WHERE run_id IS NOT NULL;

-- Deleted runs, so that replaying their records does nothing.
CREATE TABLE ns.tombstones (run_id text COLLATE "C" PRIMARY KEY, deleted_at float8 NOT NULL DEFAULT ns.now());

-- One row for each transaction with records to publish.
CREATE TABLE ns.outbox (
    id bigint PRIMARY KEY,
    created_at float8 NOT NULL,
    records bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

CREATE TABLE ns.consumer_controls (
    name text PRIMARY KEY,
    paused boolean NOT NULL,
    step_out_until float8 NOT NULL
);

-- Calls in flight on each partition of a work topic.
CREATE TABLE ns.loads (
    consumer text NOT NULL,
    partition int NOT NULL,
    calls int NOT NULL,
    PRIMARY KEY (consumer, partition)
) WITH (fillfactor = 20);

-- Concurrency keys in which an item was parked or a place came free.
CREATE TABLE ns.lane_wakeups (lane text COLLATE "C" NOT NULL, places int NOT NULL);

-- Minute 0 holds the totals of all time. Shadow generations are left out.
CREATE TABLE ns.node_stats (
    workflow text NOT NULL,
    node text NOT NULL,
    minute bigint NOT NULL,        -- since the epoch
    succeeded bigint NOT NULL,     -- items
    failed bigint NOT NULL,        -- dead letters
    retries bigint NOT NULL,
    repeats bigint NOT NULL,       -- results for settled steps, replays included
    replay_stopped bigint NOT NULL,  -- replays that would have needed a new model call
    replay_failed bigint NOT NULL,
    work_seconds float8 NOT NULL,
    queue_seconds float8 NOT NULL,
    work bigint[] NOT NULL,        -- histograms
    queue bigint[] NOT NULL,
    PRIMARY KEY (minute, workflow, node)
) WITH (fillfactor = 30);

-- Hot statements of workers and clients. They are functions so that each is planned once, as index look-ups: these
-- tables grow faster than their statistics, and planning costs more than running.

-- Claims the steps that are current. Step n is indexes[n], attempts[n] of visits[named[n]], which must belong to the
-- run at that place in `runs`. Returns the others, by position from 0. Safe to repeat with the same batch.
CREATE FUNCTION ns.claim(
    claimant text, claim_batch bigint, visits bigint[], runs jsonb, named int[], indexes int[], attempts int[]
) RETURNS TABLE (place bigint, verdict text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    states text[] := ARRAY(
        SELECT (SELECT state FROM ns.visits WHERE id = p.visit AND run_id = runs ->> (p.n::int - 1))
        FROM unnest(visits) WITH ORDINALITY p (visit, n));
    are_open boolean[] := ARRAY(SELECT coalesce(state = 'open', false) FROM unnest(states) state);
    won int;
BEGIN
    INSERT INTO ns.claims (visit, index, attempt, batch, worker)
    SELECT visits[s.p], s.index, s.attempt, claim_batch, claimant FROM unnest(named, indexes, attempts) s (p, index, attempt)
    WHERE are_open[s.p] AND (
        SELECT i.state = 'running' AND i.attempt = s.attempt FROM ns.items i WHERE i.visit = visits[s.p] AND i.index = s.index)
    ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS won = ROW_COUNT;
    IF won = cardinality(named) THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT s.n - 1, CASE
        WHEN states[s.p] IS NULL THEN
            CASE WHEN EXISTS (SELECT FROM ns.tombstones WHERE run_id = runs ->> (s.p - 1)) THEN 'skip' ELSE 'orphan' END
        WHEN (SELECT i.state = 'succeeded' AND i.attempt = s.attempt FROM ns.items i
              WHERE i.visit = visits[s.p] AND i.index = s.index)
         AND (SELECT true FROM ns.runs r
              JOIN ns.generations g ON g.run_id = r.id AND g.number = r.generation
              JOIN ns.visits v ON v.run_id = r.id AND v.generation = r.generation AND v.data = visits[s.p]
              WHERE r.id = runs ->> (s.p - 1) AND NOT r.deleting AND g.ending IS NULL LIMIT 1) THEN 'replay'
        ELSE 'skip' END
    FROM unnest(named, indexes, attempts) WITH ORDINALITY s (p, index, attempt, n)
    WHERE (SELECT c.worker = claimant AND c.batch = claim_batch FROM ns.claims c
           WHERE c.visit = visits[s.p] AND c.index = s.index AND c.attempt = s.attempt) IS NOT TRUE;
END $$;

-- A run's status and the answer to its trigger, once the status is a wanted one or `patience` seconds have passed.
CREATE FUNCTION ns.await_run(
    run text, wanted_generation bigint, trigger_id text, wanted text[], patience float8,
    OUT found_status text, OUT found_generation int, OUT answered boolean, OUT found_refusal text
) LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    until float8 := ns.now() + patience;
BEGIN
    answered := false;
    LOOP
        IF NOT answered AND trigger_id IS NOT NULL THEN
            SELECT refusal INTO found_refusal FROM ns.commands WHERE id = trigger_id;
            answered := FOUND;
        END IF;
        SELECT status, number INTO found_status, found_generation FROM ns.generations WHERE run_id = run AND number = (
            SELECT coalesce(wanted_generation, generation) FROM ns.runs WHERE id = run AND NOT deleting);
        EXIT WHEN found_refusal IS NOT NULL OR found_status = ANY (wanted) OR ns.now() >= until;
        PERFORM pg_sleep(0.001);
    END LOOP;
END $$;

CREATE FUNCTION ns.run_output(run text, wanted_generation bigint) RETURNS bytea LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT output FROM ns.generations WHERE run_id = run AND number = (
        SELECT coalesce(wanted_generation, generation) FROM ns.runs WHERE id = run AND NOT deleting));
END $$;

-- Far quicker than the default, where this Postgres was built with it.
DO $$ BEGIN
    ALTER TABLE ns.blobs ALTER data SET COMPRESSION lz4, ALTER keys SET STORAGE EXTERNAL;
    ALTER TABLE ns.items ALTER input SET COMPRESSION lz4, ALTER output SET COMPRESSION lz4;
    ALTER TABLE ns.outbox ALTER records SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;
