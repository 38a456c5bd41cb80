-- The whole schema, for reading. Databases are built by `migrations/`, and a test checks that they add up to this.
--
-- `ns` stands for the namespace's schema. Times are seconds since the epoch, by the database's clock.
-- A cause is JSON text with a code and fields. Where it is null, the error or the reason beside it has to do.
-- Values are bytea: JSON, or a reference. Nothing has a foreign key, so that rows are written and deleted in bulk.

CREATE FUNCTION ns.now() RETURNS float8 LANGUAGE sql VOLATILE AS 'SELECT date_part(''epoch'', clock_timestamp())';

-- The parts of a step's id, 'visit.index.attempt'.
CREATE FUNCTION ns.step_visit(step_id text) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 1)::bigint $$;
CREATE FUNCTION ns.step_index(step_id text) RETURNS int LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 2)::int $$;
CREATE FUNCTION ns.step_attempt(step_id text) RETURNS int LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(step_id, '.', 3)::int $$;

-- The registry: what deployed code declares. Workers write it.

CREATE TABLE ns.graphs (
    hash text PRIMARY KEY,
    workflow text NOT NULL,
    spec bytea NOT NULL,
    first_registered_at float8 NOT NULL DEFAULT ns.now(),
    version text NOT NULL  -- graphs that differ only in their descriptions share one
);

CREATE TABLE ns.versions (
    id text PRIMARY KEY,
    workflow text NOT NULL,
    graph text NOT NULL,
    declaration bytea,  -- JSON: its retention, schedules, subscription and consumers. Null for a graph of 0.1.0.
    created_at float8 NOT NULL DEFAULT ns.now(),
    rolled_out boolean NOT NULL DEFAULT false,  -- by a deploy or a worker, so no worker makes it current again
    deployed_at float8,  -- when it last became current
    deployed_by text
);
CREATE INDEX ON ns.versions (workflow);
GRANT INSERT, UPDATE ON ns.versions TO fanfold_worker;

-- The digests of apps' files. Of the workers of one version, those whose files were deployed last get the steps.
CREATE TABLE ns.sources (digest text PRIMARY KEY, deployed_at float8 NOT NULL DEFAULT ns.now());
GRANT INSERT, UPDATE ON ns.sources TO fanfold_worker;

CREATE TABLE ns.workflows (
    name text PRIMARY KEY,
    graph text NOT NULL,  -- of the current version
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
    node text,
    -- By partition, for start="latest": the topic's end when it was first registered. Kafka forgets an idle group.
    first_offsets bigint[] NOT NULL DEFAULT '{}'
);

-- Every subscriber that has ever been registered, so that a renamed one is not taken for a new one.
CREATE TABLE ns.known_subscribers (
    name text PRIMARY KEY,
    identity text NOT NULL,  -- the name under which its effects are recorded: its first
    topic text NOT NULL,
    effects text[] NOT NULL,
    replaced boolean NOT NULL DEFAULT false,  -- by a subscriber with the same identity
    earlier_effects text[] NOT NULL DEFAULT '{}'  -- those that it listed in any earlier version
);
GRANT INSERT, UPDATE ON ns.known_subscribers TO fanfold_worker;

-- The subjects of the events that subscribers have read, so that one which is new can be compared with those that are gone.
CREATE TABLE ns.subjects (
    id text COLLATE "C" PRIMARY KEY,
    subscriber text NOT NULL,        -- its identity
    tree text COLLATE "C" NOT NULL,  -- the top of the causing run's tree
    era text COLLATE "C" NOT NULL,   -- of its first event: what the subscriber selected, and when the latest rerun began
    workflow text NOT NULL,
    type text NOT NULL,
    stops jsonb NOT NULL,            -- for each run from the top down: the node's first name, its lap, and the item's key
    nodes jsonb NOT NULL,            -- for each stop: the node's name in the first event, and that run's graph
    first_at float8 NOT NULL,
    replaced_at float8,              -- when it was gone, and a person said that another subject was new
    may_send boolean NOT NULL DEFAULT false  -- its messages have been found to repeat no other subject's
);
CREATE INDEX ON ns.subjects (tree, subscriber, era);
GRANT INSERT, UPDATE ON ns.subjects TO fanfold_worker;

-- The ids of a delivery's messages are made from its subject. 0.1.0 made them from the delivery's id, which is kept here.
CREATE TABLE ns.first_senders (subject text COLLATE "C" PRIMARY KEY, sender text NOT NULL);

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
    -- By consumer: {"slots": calls at a time, "partitions": [owned now], "versions": {workflow: version},
    -- "trial": the only one that it serves, if any, "needed_at": when it last saw work, if it must take turns,
    -- "replays": the replayed calls that it holds, if any}.
    serving jsonb NOT NULL DEFAULT '{}',
    beaten_at float8 NOT NULL DEFAULT ns.now(),
    steady_since float8 NOT NULL DEFAULT ns.now(),  -- since when no gap between its beats has been a third of its timeout
    source text NOT NULL DEFAULT ''  -- the digest of its app's files, if it has a process of its own
);

CREATE VIEW ns.live_workers AS
SELECT id, host, pid, started_at, expires_at, serving,
       (SELECT deployed_at FROM ns.sources WHERE digest = source) AS source_deployed_at
FROM ns.workers WHERE NOT stopped AND expires_at > ns.now();

-- A range of one work record's steps.
CREATE TABLE ns.claims (
    visit bigint NOT NULL,
    index int NOT NULL,                   -- of its first item
    count int NOT NULL DEFAULT 1,
    attempt int NOT NULL,
    done boolean NOT NULL DEFAULT false,  -- Kafka has all its results
    batch bigint NOT NULL,                -- the worker's count of claim calls, which makes one safe to repeat
    worker text NOT NULL,
    PRIMARY KEY (visit, index, attempt)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_truncate = false);

-- The steps that a worker took during a rebalance, until their group has read them. That reading is no replay.
CREATE TABLE ns.relieved_steps (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,
    taken_at float8 NOT NULL DEFAULT ns.now(),
    PRIMARY KEY (visit, index, attempt)
);
GRANT INSERT, DELETE ON ns.relieved_steps TO fanfold_worker;

-- The work records that a worker has read for a replay and not finished. If it dies, another copies them to the topic.
CREATE TABLE ns.held_replays (
    worker text NOT NULL,
    consumer text NOT NULL,
    partition int NOT NULL,
    position bigint NOT NULL,
    PRIMARY KEY (worker, consumer, partition, position)
);
GRANT INSERT, DELETE ON ns.held_replays TO fanfold_worker;

CREATE TABLE ns.blobs (
    run_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    part int NOT NULL,
    data bytea NOT NULL,
    keys text NOT NULL,  -- of a chunk's elements; or the path of a stored file that holds the value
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
    generation int NOT NULL,  -- the latest that is not a shadow; 0 for a child that exists only in shadow.
                              -- For a run that has only been sampled, its first sample
    version bigint NOT NULL,  -- rises with every transaction that changes the run
    priority int NOT NULL,
    labels jsonb NOT NULL,
    parent text COLLATE "C",
    root text COLLATE "C",    -- null at the top of a tree
    traceparent text NOT NULL,
    budget_dollars float8,
    budget_tokens bigint,
    delivery jsonb,           -- for a subscriber's run: the fields of `commands.Delivery`
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    ended_at float8,
    deleting boolean NOT NULL,
    output_is_unread boolean NOT NULL DEFAULT false  -- of a child: no handler in the runs above is given its output
) WITH (fillfactor = 80);
CREATE INDEX ON ns.runs (created_at, id);
CREATE INDEX ON ns.runs (workflow, status, created_at);
CREATE INDEX ON ns.runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX ON ns.runs (root) WHERE root IS NOT NULL;
CREATE INDEX ON ns.runs USING gin (labels jsonb_path_ops) WHERE labels <> '{}';
CREATE INDEX ON ns.runs (id) WHERE deleting;
CREATE INDEX ON ns.runs ((delivery ->> 'cause') COLLATE "C") WHERE delivery IS NOT NULL;
-- The deliveries that are not in line behind others with their key.
CREATE INDEX ON ns.runs (workflow) WHERE delivery IS NOT NULL AND status = 'running' AND reason = '';

CREATE TABLE ns.generations (
    run_id text COLLATE "C" NOT NULL,
    number int NOT NULL,
    graph text NOT NULL,
    input bytea NOT NULL,
    output bytea,
    status text NOT NULL,
    reason text NOT NULL,      -- its ending cause and its standing cause in words, a line each
    standing_cause text,       -- why it is not moving
    shadow boolean NOT NULL,
    sample int,                -- of a shadow: how many items it takes of each list
    base int,                  -- the generation that it runs again
    scope jsonb,               -- of that rerun: what was asked for, and what its plan says of items and children
    effects text,              -- 'keep' or 'redo': what to do about effects that differ from an earlier generation's
    defer float8,              -- the seconds for which its model calls may wait for a provider's batch
    paused boolean NOT NULL,
    halt text,                 -- the cause for which nothing is dispatched until a resume, such as a spent budget
    ending text,               -- 'failed' or 'cancelled', once that is decided
    ending_cause text,
    undo boolean NOT NULL,     -- whether that ending undoes its effects
    concurrency jsonb NOT NULL,  -- by node, where it was changed
    early jsonb NOT NULL,      -- signals that came before their wait
    parent_step text,          -- in the parent run
    parent_generation int,
    reported text,             -- the state that the parent was last told
    place_request bigint,      -- of a child with no place in its parent: the version that asked for one, or else 0
    released_at float8 NOT NULL DEFAULT 0,  -- the last resume, or resolving of an effect
    resumed_at float8 NOT NULL DEFAULT 0,   -- the last resume that named this run
    identities jsonb NOT NULL DEFAULT '{}',  -- by node, or '*': whether effects that may be repeats are 'same' or 'new'
    rechecked jsonb NOT NULL DEFAULT '[]',   -- the visits whose held items have been run once more by themselves
    corrected boolean NOT NULL DEFAULT false,  -- a person has had an item with effects tried again
    input_as_sent text,        -- its fingerprint before its type's code had run, if that changed it
    awaits_admission boolean NOT NULL DEFAULT false,  -- no worker has yet passed its input through that code
    code text,                 -- of a child that a refresh may skip: what all its work so far was signed with
    pruning text,              -- 'begun' or 'done', once retention drops the generations before it
    may_undo_many boolean NOT NULL DEFAULT false,  -- a person has let this refresh undo over a fifth of the effects
    started_by text NOT NULL,
    created_at float8 NOT NULL,
    ended_at float8,
    PRIMARY KEY (run_id, number)
) WITH (fillfactor = 80);
CREATE INDEX generations_to_prune ON ns.generations (run_id, number)
WHERE base IS NOT NULL AND NOT shadow AND pruning IS DISTINCT FROM 'done';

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
    data bigint NOT NULL,      -- the visit that holds its items: itself, or the one that a rerun reuses or a refresh finds unchanged
    carry bigint,              -- the visit whose unchanged items a rerun of single items takes over
    basis bigint,              -- or the one whose unchanged items a refresh keeps. It is also `data` if it kept all at once.
    unchanged int NOT NULL DEFAULT 0,  -- how many it has kept. They count as succeeded.
    arguments jsonb NOT NULL,  -- by parameter: the text of a value
    output bytea,
    label text,
    route text,                -- the node that it chose, or '@end'
    error text,                -- of the item that failed or was held last
    cause text,
    failure text,              -- the error of the item that failed last, whatever has been held since
    signals jsonb NOT NULL,    -- of a wait: payload, by, at. Of an admission: the command that awaits its verdict
    digest text NOT NULL,      -- of a fan-out's outputs, if a wait's question arises from them
    ordering text NOT NULL DEFAULT '',     -- likewise, of the order of its items
    code text NOT NULL DEFAULT '',         -- what all its successes are signed with, if it may skip unchanged items
    corrected int NOT NULL DEFAULT 0,      -- which of the run's corrections last gave it an input or output by hand
    timer boolean NOT NULL DEFAULT false,  -- a wait that needs no answer
    deadline float8,           -- when a wait times out; a rerun that asks the same keeps it
    source bytea,              -- the list that a fan-out is over
    upstream bigint,           -- or the fan-out visit
    streaming boolean NOT NULL,  -- that visit was still open when this one began
    sample jsonb,              -- if it takes a sample: the list's length and parts so far, and the places chosen
    part int NOT NULL,         -- how far the source has been read
    cursor bigint NOT NULL,
    drained boolean NOT NULL,
    total int,                 -- items, once that is known
    made int NOT NULL,         -- items so far. The next counters say how many are in each state.
    parked int NOT NULL,       -- behind others with its concurrency key
    ready int NOT NULL,
    running int NOT NULL,      -- dispatched
    delayed int NOT NULL,      -- before a retry
    deferred int NOT NULL DEFAULT 0,  -- until a provider's batch has answered
    waiting int NOT NULL,
    held int NOT NULL,         -- for a person
    succeeded int NOT NULL,
    failed int NOT NULL,
    discarded int NOT NULL,
    unevaluated int NOT NULL,
    cancelled int NOT NULL,
    calls int NOT NULL,        -- in flight: one for each running item, or batch
    woken int NOT NULL DEFAULT 0,  -- children in line for a place, apart from those that are parked
    retries int NOT NULL,
    streak int NOT NULL,       -- failed attempts since the last success
    breaker_overridden boolean NOT NULL,  -- a person resumed the run although nearly all its items failed
    child_halted boolean NOT NULL,        -- so no more children are started until a resume
    bulk_action text,          -- cancel, pause or resume: what is being done to all its items, a page at a time
    bulk_cursor int NOT NULL,
    stands_aside boolean NOT NULL DEFAULT false,  -- no worker fits its version, so it holds no concurrency key
    queue text COLLATE "C",    -- 'consumer/workflow/node/version' while it has work to dispatch; '' if that needs no worker
    priority int NOT NULL,
    turn float8 NOT NULL,      -- when it was last served
    started_at float8 NOT NULL,
    ended_at float8
) WITH (fillfactor = 80);
CREATE INDEX ON ns.visits (run_id, generation, sequence);
CREATE INDEX ON ns.visits (run_id, corrected) WHERE corrected > 0;
CREATE INDEX ON ns.visits (queue, priority DESC, turn) WHERE queue IS NOT NULL;
CREATE INDEX ON ns.visits (kind, started_at) WHERE state = 'open';
CREATE INDEX ON ns.visits (id) WHERE calls > 0;
CREATE INDEX visits_with_held_items ON ns.visits (id) WHERE held > 0;

CREATE TABLE ns.items (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,      -- never resets. A step's id is 'visit.index.attempt'.
    failures int NOT NULL DEFAULT 0,  -- attempts used since the last redrive
    losses int NOT NULL DEFAULT 0,    -- workers that died holding it
    free_retries int NOT NULL DEFAULT 0,  -- steps in a row that were lost or handed back
    redrives int NOT NULL DEFAULT 0,
    partition int NOT NULL,
    leads_call boolean NOT NULL,  -- it is alone in its call, or the first of its batch
    state text COLLATE "C" NOT NULL,  -- one of the counters of its visit
    key text COLLATE "C" NOT NULL,
    input bytea NOT NULL,      -- the item, or what a wait shows; empty for a task
    output bytea,
    error text,
    reason text,               -- of its last failure
    cause text,
    letter bigint,
    unanswered jsonb,          -- attempts that were superseded before any result
    position text COLLATE "C", -- input order in a chained fan-out, whose indexes follow arrival
    serial int,                -- order of success, where a chained fan-out reads it
    concurrency_key text COLLATE "C",
    child_version bigint,      -- of its child run, when that last reported
    woken_at float8,           -- since when its child run has been in line for a place
    borrows_place boolean NOT NULL DEFAULT false,  -- its child counts as a call, although the item is not running
    worker text,               -- then '+' and a digest of its code, if it signs its results
    ran_in int,                -- if a refresh kept it: the generation in which it last ran
    due_at float8,             -- of a retry, a deadline or a wait's timer
    queued_at float8 NOT NULL, -- its last dispatch
    started_at float8,
    seconds float8,
    PRIMARY KEY (visit, index)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 50000);
CREATE INDEX ON ns.items (visit, state, index) WHERE state <> 'succeeded';
CREATE INDEX items_signed ON ns.items (visit, hashtext(key)) WHERE strpos(worker, '+') > 0;
CREATE INDEX ON ns.items (state, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ON ns.items (visit, position) WHERE position IS NOT NULL;
CREATE INDEX ON ns.items (visit, serial) WHERE serial IS NOT NULL;
CREATE INDEX ON ns.items (concurrency_key, state, queued_at, visit, index) WHERE concurrency_key IS NOT NULL;
CREATE INDEX ON ns.items (visit, woken_at, index) WHERE woken_at IS NOT NULL AND state <> 'parked';

-- A range of items that were dispatched together for the first time. Each gets its row when anything happens to it.
CREATE TABLE ns.leases (
    visit bigint NOT NULL,
    first_index int NOT NULL,
    count int NOT NULL,
    open int NOT NULL,  -- how many have no row yet. The lease is deleted with the last.
    partition int NOT NULL,
    queued_at float8 NOT NULL,
    due_at float8,      -- their deadline
    -- The rest have an element for each item.
    leads_call boolean[] NOT NULL,
    keys text[] NOT NULL,
    inputs bytea[] NOT NULL,
    positions text[] NOT NULL,
    PRIMARY KEY (visit, first_index)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = false,
        toast.autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_threshold = 5000, toast.vacuum_truncate = false);

-- The items that have only a lease. All are running, at their first attempt.
CREATE VIEW ns.leased_items AS
SELECT l.visit, l.first_index, l.count, l.first_index + e.place::int - 1 AS index, l.partition, l.queued_at, l.due_at,
       e.leads_call, e.key COLLATE "C" AS key, e.input, e.position COLLATE "C" AS position
FROM ns.leases l, unnest(l.leads_call, l.keys, l.inputs, l.positions) WITH ORDINALITY e (leads_call, key, input, position, place)
WHERE (SELECT true FROM ns.items i WHERE i.visit = l.visit AND i.index = l.first_index + e.place::int - 1) IS NULL;

-- Every item, for reading a visit that may be open. To look up many single items, use `item_step`.
CREATE VIEW ns.all_items AS
SELECT visit, index, state, attempt, key, input, output, error, reason, cause, letter, failures, losses, redrives, serial,
       worker, due_at, queued_at, started_at, seconds
FROM ns.items
UNION ALL
SELECT visit, index, 'running' COLLATE "C", 1, key, input, NULL, NULL, NULL, NULL, NULL, 0, 0, 0, NULL,
       NULL, due_at, queued_at, NULL, NULL
FROM ns.leased_items;

-- The steps in flight, without reading their inputs.
CREATE VIEW ns.running_steps AS
SELECT visit, index, attempt, partition, queued_at, due_at FROM ns.items WHERE state = 'running'
UNION ALL
SELECT l.visit, e.index, 1, l.partition, l.queued_at, l.due_at
FROM ns.leases l, generate_series(l.first_index, l.first_index + l.count - 1) e (index)
WHERE (SELECT true FROM ns.items i WHERE i.visit = l.visit AND i.index = e.index) IS NULL;

-- One item's state and attempt, given how many items its visit has made. One that was made and has no row is leased.
CREATE FUNCTION ns.item_step(visit_id bigint, item int, made int) RETURNS TABLE (state text, attempt int)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(i.state, 'running'), coalesce(i.attempt, 1) FROM (SELECT) one
    LEFT JOIN LATERAL (SELECT state, attempt FROM ns.items WHERE visit = visit_id AND index = item LIMIT 1) i ON true
    WHERE item < made
$$;

-- How many steps of a range are current: those whose rows say so, and those that are still leased. None if `made` is null.
CREATE FUNCTION ns.running_in_range(visit_id bigint, first_item int, item_count int, wanted_attempt int, made int)
RETURNS TABLE (steps int) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN made IS NULL THEN 0 ELSE count(*) FILTER (WHERE state = 'running' AND attempt = wanted_attempt)
        + CASE wanted_attempt WHEN 1 THEN greatest(0, least(item_count, made - first_item) - count(*)) ELSE 0 END END::int
    FROM ns.items WHERE made IS NOT NULL AND visit = visit_id AND index >= first_item AND index < first_item + item_count
$$;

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
    printed text NOT NULL DEFAULT '',  -- the end of what its handler printed and logged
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
    summary text NOT NULL,  -- the error's first line with its numbers and quoted data blanked, to group by
    error text NOT NULL,
    cause text,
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
    given text,             -- the start of the input or output that resolved it
    replaces bigint,        -- the letter of the same failure, which a rerun carried over
    waiting_since float8,   -- then, when the first such letter was made: the response time runs from there
    UNIQUE (consumer, origin)
);
CREATE INDEX ON ns.letters (consumer, class, created_at) INCLUDE (waiting_since) WHERE closed_at IS NULL;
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
    cause text,    -- of the refusal
    answer jsonb NOT NULL,
    at float8 NOT NULL
);
CREATE INDEX ON ns.commands (run_id) WHERE run_id IS NOT NULL;
CREATE INDEX ON ns.commands (at) WHERE kind = 'control_consumer';

-- The console's sessions that were signed out of. Each is kept until its cookie has expired.
CREATE TABLE ns.ended_sessions (
    id text PRIMARY KEY,
    at float8 NOT NULL DEFAULT ns.now()
);
GRANT INSERT, DELETE ON ns.ended_sessions TO fanfold_worker;

-- Commands that came before their run. Each is applied when the run starts, or refused once it is known not to be coming.
CREATE TABLE ns.deferred_commands (
    id text COLLATE "C" PRIMARY KEY,
    place bigint GENERATED ALWAYS AS IDENTITY,  -- the order of arrival
    run_id text COLLATE "C" NOT NULL,
    step_id text NOT NULL,
    traceparent text NOT NULL,
    origin text NOT NULL,
    record bytea NOT NULL,   -- as it came, for its dead letter
    command bytea NOT NULL,  -- in its envelope
    awaited boolean NOT NULL,
    at float8 NOT NULL
);
CREATE INDEX ON ns.deferred_commands (run_id);

-- Deleted runs, so that replaying their records does nothing.
CREATE TABLE ns.tombstones (run_id text COLLATE "C" PRIMARY KEY, deleted_at float8 NOT NULL DEFAULT ns.now());

-- A child is deleted with the top of its tree, before its own row says so.
CREATE FUNCTION ns.is_deleted(run text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (SELECT true FROM ns.tombstones WHERE run_id = run) IS NOT NULL
        OR (SELECT deleting OR ended_at IS NOT NULL AND (SELECT top.deleting FROM ns.runs top WHERE top.id = r.root)
            FROM ns.runs r WHERE id = run) IS TRUE
$$;

-- One row for each transaction with records to publish.
CREATE TABLE ns.outbox (
    id bigint PRIMARY KEY,
    created_at float8 NOT NULL,
    records bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- Records that Kafka has not taken from the orchestrator.
CREATE TABLE ns.unsent (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    topic text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    visit bigint,            -- of a work record
    record bytea NOT NULL,
    cause text NOT NULL,
    alone boolean NOT NULL,  -- it or its batch was refused, and not its topic, so other records do not queue behind it
    created_at float8 NOT NULL DEFAULT ns.now(),
    due_at float8 NOT NULL DEFAULT 0  -- later only once it has been refused by itself
);
CREATE INDEX ON ns.unsent (topic, due_at, id);
CREATE INDEX ON ns.unsent (run_id);
CREATE INDEX ON ns.unsent (visit) WHERE visit IS NOT NULL;

-- Results that have been read, and are applied once their long lists have been checked.
CREATE TABLE ns.unchecked_results (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    visit bigint NOT NULL,
    step_id text NOT NULL,
    traceparent text NOT NULL,
    origin text NOT NULL,
    record bytea NOT NULL,
    taken_until float8 NOT NULL DEFAULT 0  -- by the orchestrator that is checking it
);

-- The lasting faults that services have met. One that is over stays for a day, because deadlines stood still for it.
CREATE TABLE ns.faults (
    subject text NOT NULL,
    consumer text NOT NULL,            -- whose steps it holds up: '' for none, '*' for all
    run_id text COLLATE "C" NOT NULL,  -- '' unless it holds up only one
    cause text NOT NULL,
    began_at float8 NOT NULL,
    expires_at float8 NOT NULL,        -- each report moves it
    PRIMARY KEY (subject, consumer, run_id)
);

GRANT INSERT, UPDATE ON ns.faults TO fanfold_worker;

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
CREATE TABLE ns.concurrency_wakeups (concurrency_key text COLLATE "C" NOT NULL, places int NOT NULL);

-- Minute 0 holds the totals of all time. Shadow generations are left out.
CREATE TABLE ns.node_stats (
    workflow text NOT NULL,
    node text NOT NULL,
    minute bigint NOT NULL,        -- since the epoch
    succeeded bigint NOT NULL,     -- items
    failed bigint NOT NULL,        -- dead letters
    redriven bigint NOT NULL DEFAULT 0,  -- of those, the ones whose item was tried again, whenever that was
    retries bigint NOT NULL,
    repeats bigint NOT NULL,       -- results for settled steps, replays included
    replay_stopped bigint NOT NULL,  -- replays that would have needed a new model call
    replay_failed bigint NOT NULL,
    work_seconds float8 NOT NULL,
    queue_seconds float8 NOT NULL,
    work bigint[] NOT NULL,        -- histograms
    queue bigint[] NOT NULL,
    PRIMARY KEY (minute, workflow, node)
) WITH (fillfactor = 30, toast_tuple_target = 8160);

-- A histogram is an array that starts at its first count. Its empty buckets are null, which takes no room.
CREATE FUNCTION ns.add_counts(counts bigint[], more bigint[]) RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    bucket int := array_lower(more, 1);
    added bigint;
BEGIN
    FOREACH added IN ARRAY more LOOP
        IF added <> 0 THEN
            counts[bucket] := coalesce(counts[bucket], 0) + added;
        END IF;
        bucket := bucket + 1;
    END LOOP;
    RETURN counts;
END $$;
CREATE AGGREGATE ns.sum_counts(bigint[]) (SFUNC = ns.add_counts, STYPE = bigint[], INITCOND = '{}');

-- Hot statements of workers and clients. They are functions so that each is planned once, as index look-ups: these
-- tables grow faster than their statistics, and planning costs more than running.

-- Claims each range that has a current step. Range n is counts[n] steps from firsts[n], at attempts[n], of
-- visits[named[n]], which must belong to the run at that place in `runs`. Returns the steps that are not the claimant's
-- to run, by their range's position from 0. Safe to repeat with the same batch.
CREATE FUNCTION ns.claim(
    claimant text, claim_batch bigint, visits bigint[], runs jsonb, named int[], firsts int[], counts int[], attempts int[]
) RETURNS TABLE (place bigint, item int, verdict text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    are_open boolean[];
    made int[];
    live int[];
    won int;
BEGIN
    SELECT array_agg(v.state = 'open' ORDER BY p.n), array_agg(v.made ORDER BY p.n) INTO are_open, made
    FROM unnest(visits) WITH ORDINALITY p (visit, n)
    LEFT JOIN LATERAL (SELECT * FROM ns.visits WHERE id = p.visit AND run_id = runs ->> (p.n::int - 1) LIMIT 1) v ON true;
    live := ARRAY(
        SELECT r.steps FROM unnest(named, firsts, counts, attempts) s (p, first, count, attempt),
        ns.running_in_range(visits[s.p], s.first, s.count, s.attempt, CASE WHEN are_open[s.p] THEN made[s.p] END) r);
    INSERT INTO ns.claims (visit, index, count, attempt, batch, worker)
    SELECT visits[s.p], s.first, s.count, s.attempt, claim_batch, claimant
    FROM unnest(named, firsts, counts, attempts, live) s (p, first, count, attempt, live) WHERE s.live > 0
    ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS won = ROW_COUNT;
    IF won = cardinality(named) AND live = counts THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT s.n - 1, e.index, CASE
        WHEN are_open[s.p] IS NULL THEN
            CASE WHEN EXISTS (SELECT FROM ns.tombstones WHERE run_id = runs ->> (s.p - 1)) THEN 'skip' ELSE 'orphan' END
        WHEN i.state = 'succeeded' AND i.attempt = s.attempt
         AND (SELECT true FROM ns.runs r
              JOIN ns.generations g ON g.run_id = r.id AND g.number = r.generation
              JOIN ns.visits v ON v.run_id = r.id AND v.generation = r.generation AND v.data = visits[s.p]
              WHERE r.id = runs ->> (s.p - 1) AND NOT r.deleting AND g.ending IS NULL LIMIT 1) THEN 'replay'
        ELSE 'skip' END
    FROM unnest(named, firsts, counts, attempts) WITH ORDINALITY s (p, first, count, attempt, n)
    LEFT JOIN LATERAL (
        SELECT c.worker = claimant AND c.batch = claim_batch AS is_ours FROM ns.claims c
        WHERE c.visit = visits[s.p] AND c.index = s.first AND c.attempt = s.attempt LIMIT 1) claimed ON true
    CROSS JOIN generate_series(s.first, s.first + s.count - 1) e (index)
    LEFT JOIN ns.item_step(visits[s.p], e.index, made[s.p]) i ON true
    WHERE (claimed.is_ours AND are_open[s.p] AND i.state = 'running' AND i.attempt = s.attempt) IS NOT TRUE;
END $$;

-- A run's status, its output and the answer to its trigger, once the status is a wanted one or `patience` seconds have passed.
CREATE FUNCTION ns.await_run(
    run text, wanted_generation bigint, trigger_id text, wanted text[], patience float8,
    OUT found_status text, OUT found_generation int, OUT answered boolean, OUT found_refusal text,
    OUT found_output bytea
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
        SELECT status, number, output INTO found_status, found_generation, found_output
        FROM ns.generations WHERE run_id = run AND number = (
            SELECT coalesce(wanted_generation, generation) FROM ns.runs
            WHERE id = run AND NOT deleting AND (root IS NULL OR NOT ns.is_deleted(id)));
        EXIT WHEN found_refusal IS NOT NULL OR found_status = ANY (wanted) OR ns.now() >= until;
        PERFORM pg_sleep(0.001);
    END LOOP;
END $$;

CREATE FUNCTION ns.run_output(run text, wanted_generation bigint) RETURNS bytea LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT output FROM ns.generations WHERE run_id = run AND number = (
        SELECT coalesce(wanted_generation, generation) FROM ns.runs
        WHERE id = run AND NOT deleting AND (root IS NULL OR NOT ns.is_deleted(id))));
END $$;

-- Far quicker than the default, where this Postgres was built with it.
DO $$ BEGIN
    ALTER TABLE ns.blobs ALTER data SET COMPRESSION lz4, ALTER keys SET STORAGE EXTERNAL;
    ALTER TABLE ns.items ALTER input SET COMPRESSION lz4, ALTER output SET COMPRESSION lz4;
    ALTER TABLE ns.leases ALTER inputs SET COMPRESSION lz4, ALTER keys SET COMPRESSION lz4;
    ALTER TABLE ns.outbox ALTER records SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;

-- The ledger of effects. fanfold_schemas.effects decides every change to it, and workers save those only through the
-- SECURITY DEFINER functions.

CREATE TABLE ns.effects (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    root text COLLATE "C",       -- null at the top of a tree
    workflow text NOT NULL,
    node text COLLATE "C" NOT NULL,
    consumer text NOT NULL,
    name text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    -- A call is under way in claimed, updating and undoing. Manual awaits a person's undo. Kept is made, and stays.
    state text NOT NULL CHECK (
        state IN ('claimed', 'in_doubt', 'not_made', 'made', 'updating', 'undoing', 'manual', 'undone', 'kept')),
    version int NOT NULL DEFAULT 1,  -- rises with every change
    seed text NOT NULL,          -- of its idempotency keys
    round int NOT NULL DEFAULT 0,  -- undos and updates so far, each of which changes those keys
    repeatable boolean NOT NULL, -- idempotent or transactional
    transactional boolean NOT NULL,
    remedy text NOT NULL CHECK (remedy IN ('undo', 'manual', 'keep')),
    instructions text,           -- for a manual undo

    made_in int NOT NULL,        -- the generation that first made it
    seen_in int NOT NULL,        -- the latest that asked for it and was answered
    redo_in int,                 -- the latest that undid it
    lap int NOT NULL,            -- its owner: the visit's number,
    item_key text COLLATE "C" NOT NULL,  -- and the item; in a batch, empty unless the effect has an item's key
    batch int4multirange,        -- the indexes of that batch's items
    step_id text NOT NULL,
    traceparent text NOT NULL,

    arguments bytea NOT NULL,
    result bytea,
    new_arguments bytea,         -- of an update that has not ended
    differing_arguments bytea,   -- of the latest retry that asked for something else, and got the recorded result
    kept_arguments bytea,        -- of a rerun that was told to keep it as it is
    error text,                  -- of its last call

    holder text,                 -- names the latest call
    worker text,                 -- set while that call is under way
    holder_step text,            -- null if only what a restore lost may have made the call
    held_since float8,
    made_by text,                -- the holder whose completion was recorded
    owed_run text COLLATE "C",   -- the generation whose compensation has yet to undo it
    owed_generation int,

    claimed_at float8 NOT NULL,
    made_at float8,
    undone_at float8,
    needs_person_since float8,
    resolved_by text,
    why text,

    -- Of the latest call that it answered. They tell a plain retry from one after a change, and 0.1.0 left them empty.
    era text COLLATE "C" NOT NULL DEFAULT '',  -- a digest of the app's code, a slash, and when the latest rerun began
    handler_code text NOT NULL DEFAULT '',
    effect_code text NOT NULL DEFAULT '',
    asked_at float8 NOT NULL,
    formerly text,               -- its run, node, name and key before it was last taken over

    subject text COLLATE "C",    -- for a delivery: what the effect belongs to. Each later event takes the row over.
    cause text COLLATE "C",      -- the run of those events. The row outlives its delivery for as long as that is kept.
    event_id text,               -- the latest of them
    event_at float8,
    UNIQUE (run_id, node, name, key)
);
CREATE INDEX ON ns.effects (run_id, item_key);
CREATE INDEX ON ns.effects (root) WHERE root IS NOT NULL;
CREATE INDEX ON ns.effects (run_id) WHERE state IN ('claimed', 'in_doubt', 'updating', 'undoing', 'manual');
CREATE INDEX ON ns.effects (owed_run, owed_generation, made_at) WHERE owed_run IS NOT NULL;
CREATE INDEX ON ns.effects (coalesce(subject, root, run_id), era);
CREATE UNIQUE INDEX ON ns.effects (subject, name, key) WHERE subject IS NOT NULL;
CREATE INDEX ON ns.effects (cause) WHERE cause IS NOT NULL;
CREATE INDEX ON ns.effects (left(seed, 32)) WHERE formerly IS NOT NULL;

-- Whether the call that holds an effect may still report.
CREATE FUNCTION ns.effect_is_held(e ns.effects) RETURNS boolean LANGUAGE sql AS $$
    SELECT e.worker IS NOT NULL AND EXISTS (SELECT FROM ns.live_workers w WHERE w.id = e.worker)
$$;

-- How many seconds that call has been under way. Null if there is none.
CREATE FUNCTION ns.effect_held_for(worker_id text, since float8) RETURNS float8 LANGUAGE sql AS $$
    SELECT CASE WHEN worker_id IS NOT NULL THEN (SELECT ns.now() - since FROM ns.live_workers WHERE id = worker_id) END
$$;

-- A generation, and the child generations under it.
CREATE FUNCTION ns.generation_tree(run text, generation int) RETURNS TABLE (run_id text, number int)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (run_id, number) AS (
        SELECT run COLLATE "C", generation
        UNION ALL
        SELECT g.run_id, g.number
        FROM tree JOIN ns.runs r ON r.parent = tree.run_id
        JOIN ns.generations g ON g.run_id = r.id AND g.parent_generation = tree.number AND NOT g.shadow
    )
    SELECT * FROM tree
$$;

-- The nearest generation, at or above this one, that has ended or is ending with undo. No row if there is none.
CREATE FUNCTION ns.compensating_generation(start_run text, start_generation int)
RETURNS TABLE (run text, generation int) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE line (run_id, number, undoes, above) AS (
        SELECT g.run_id, g.number, g.ending IS NOT NULL AND g.undo, g.parent_generation
        FROM ns.generations g WHERE g.run_id = start_run AND g.number = start_generation
        UNION ALL
        SELECT parent.* FROM line, LATERAL (
            SELECT g.run_id, g.number, g.ending IS NOT NULL AND g.undo, g.parent_generation FROM ns.generations g
            WHERE g.run_id = (SELECT r.parent FROM ns.runs r WHERE r.id = line.run_id) AND g.number = line.above
            LIMIT 1) parent
        WHERE NOT line.undoes AND line.above IS NOT NULL
    )
    SELECT run_id, number FROM line WHERE undoes
$$;

-- What a generation's tree first made, or may have, and no generation outside it has come to rely on.
CREATE FUNCTION ns.effects_to_undo(run text, generation int) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT e.id
    FROM (SELECT run_id, array_agg(number) AS numbers FROM ns.generation_tree(run, generation) GROUP BY run_id) tree
    JOIN ns.effects e ON e.run_id = tree.run_id AND e.made_in = ANY (numbers) AND e.seen_in = ANY (numbers)
    WHERE e.remedy <> 'keep' AND e.state IN ('claimed', 'in_doubt', 'made', 'updating', 'undoing')
$$;

-- When the latest rerun began that this generation is, or is under. Null if there is none.
CREATE FUNCTION ns.latest_rerun(start_run text, start_generation int)
RETURNS TABLE (began_at float8) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE line (run_id, number, created_at, above) AS (
        SELECT g.run_id, g.number, g.created_at, g.parent_generation
        FROM ns.generations g WHERE g.run_id = start_run AND g.number = start_generation
        UNION ALL
        SELECT parent.* FROM line, LATERAL (
            SELECT g.run_id, g.number, g.created_at, g.parent_generation FROM ns.generations g
            WHERE g.run_id = (SELECT r.parent FROM ns.runs r WHERE r.id = line.run_id) AND g.number = line.above
            LIMIT 1) parent
    )
    SELECT max(created_at) FROM line WHERE number > 1
$$;

-- Whether a person closed the letter by having its item tried again, and so may have fixed something.
CREATE FUNCTION ns.is_correction(l ns.letters) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT l.action IN ('redrive', 'retry', 'input') AND l.closed_by <> 'policy'
$$;

CREATE FUNCTION ns.has_other_eras(own ns.subjects) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM ns.subjects s WHERE s.tree = own.tree AND s.subscriber = own.subscriber AND s.era < own.era)
        OR EXISTS (SELECT FROM ns.subjects s WHERE s.tree = own.tree AND s.subscriber = own.subscriber AND s.era > own.era)
$$;

-- The identities of the subscribers that have read a tree's events, and have stopped listing this effect or are gone.
CREATE FUNCTION ns.former_makers(top text, effect text) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT DISTINCT k.identity FROM ns.known_subscribers k
    WHERE effect = ANY (k.effects || k.earlier_effects)
      AND NOT EXISTS (SELECT FROM ns.known_subscribers live JOIN ns.subscriptions USING (name)
                      WHERE live.identity = k.identity AND effect = ANY (live.effects))
      AND (SELECT true FROM ns.subjects s WHERE s.tree = top COLLATE "C" AND s.subscriber = k.identity LIMIT 1);
END $$;

-- Whether a subject's effect may have been made for another subject, or by other code in the causing tree of runs.
CREATE FUNCTION ns.has_kin(own_subject text, effect text, app_code text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM ns.subjects s WHERE s.id = own_subject COLLATE "C" AND (
        ns.has_other_eras(s) OR EXISTS (SELECT FROM ns.former_makers(s.tree, effect))
        OR (SELECT true FROM ns.effects e
            WHERE coalesce(e.subject, e.root, e.run_id) = s.tree AND e.era < (app_code || '/') COLLATE "C" LIMIT 1)
        OR (SELECT true FROM ns.effects e  -- '0' follows '/'
            WHERE coalesce(e.subject, e.root, e.run_id) = s.tree AND e.era > (app_code || '0') COLLATE "C" LIMIT 1)));
END $$;

-- Whether the effects of a delivery's earlier events may have been deleted.
CREATE FUNCTION ns.may_be_forgotten(delivery jsonb) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN (delivery ->> 'generation')::int > 1 THEN ns.is_deleted(delivery ->> 'cause') ELSE false END
$$;

-- A step's place in its run. It is `allowed` to change effects if it is current, or replays a step that counts.
CREATE FUNCTION ns.effect_fence(step text, mode text) RETURNS TABLE (
    allowed boolean, run_id text, root text, created_at float8, workflow text, node text, consumer text, lap int,
    generation int, policy text, corrected boolean, delivery jsonb, rerun_at float8
) LANGUAGE sql STABLE AS $$
    SELECT NOT r.deleting AND NOT g.shadow AND (g.ending IS NULL OR v.node = '@undo')
           AND i.attempt = ns.step_attempt(step)
           AND CASE mode
               WHEN 'live' THEN i.state = 'running' AND v.state = 'open'
               WHEN 'replay' THEN
                   i.state = 'succeeded' AND NOT EXISTS (SELECT FROM ns.compensating_generation(r.id, g.number))
               ELSE false END,
           r.id, r.root, r.created_at, r.workflow, v.node, v.consumer, v.number, g.number, g.effects, g.corrected,
           r.delivery,
           CASE WHEN r.root IS NOT NULL THEN (SELECT began_at FROM ns.latest_rerun(r.id, g.number))
                WHEN g.number > 1 THEN g.created_at END
    -- Each LIMIT makes a look-up by primary key, whatever the statistics say.
    FROM (SELECT * FROM ns.visits WHERE id = ns.step_visit(step) LIMIT 1) v,
    ns.item_step(v.id, ns.step_index(step), v.made) i,
    LATERAL (SELECT * FROM ns.runs WHERE id = v.run_id LIMIT 1) r,
    LATERAL (SELECT * FROM ns.generations
             WHERE run_id = r.id AND number = CASE mode WHEN 'replay' THEN r.generation ELSE v.generation END LIMIT 1) g
$$;

-- A worker writes -1 for a time that the database's clock is to fill in.
CREATE FUNCTION ns.effect_time(given float8) RETURNS float8 LANGUAGE sql AS $$
    SELECT CASE given WHEN -1 THEN ns.now() ELSE given END
$$;

-- For one request: whether it was saved, what the fence says of its step, and the effect as it now is.
CREATE TYPE ns.effect_answer AS (
    request text, saved boolean, allowed boolean, generation int, policy text, effect ns.effects
);

-- The next three functions are plpgsql only so that their one statement is planned once. That plan is made while the
-- tables are small, and must stay good as they grow.

-- Inserts the claimed effects that the ledger lacks. Each answer's `request` is the claim's holder.
-- A claim that loses to another in its own group, or to one that commits meanwhile, gets no effect and asks again.
-- So does one that may be an earlier effect under another identity, until its worker has found that it `is_new`.
CREATE FUNCTION ns.claim_effects(claims json) RETURNS TABLE (
    request text, saved boolean, allowed boolean, generation int, policy text, effect ns.effects, era text,
    has_past boolean, corrected_at float8, event_id text, event_at float8
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH fenced AS MATERIALIZED (
        SELECT *, (c.app_code || '/' || coalesce(fence.rerun_at::text, '')) COLLATE "C" AS era,
               coalesce(fence.delivery ->> 'subject', fence.root, fence.run_id) COLLATE "C" AS family,
               (fence.delivery ->> 'subject') COLLATE "C" AS subject, fence.delivery ->> 'event_id' AS event_id,
               (fence.delivery ->> 'event_at')::float8 AS event_at,
               -- Derived, so that the idempotency keys survive a restore that loses the claim, or even the run.
               left(encode(sha256(convert_to(json_build_array(fence.run_id, CASE
                   WHEN fence.created_at < (SELECT date_part('epoch', at) FROM ns.migrations WHERE name = '0010_effect_ledger')
                   THEN to_json(fence.created_at)
                   ELSE (SELECT to_json(encode(sha256(value), 'hex')) FROM ns.secrets WHERE name = 'signal_tokens') END,
                   fence.node, c.name, c.key)::text, 'UTF8')), 'hex'), 32) AS seed
        FROM json_to_recordset(claims) AS c (
            holder text, step_id text, worker text, traceparent text, mode text, name text, key text, item_key text,
            batch int4multirange, arguments text, repeatable boolean, transactional boolean, remedy text,
            instructions text, app_code text, handler_code text, effect_code text, is_new boolean)
        LEFT JOIN LATERAL (SELECT * FROM ns.effect_fence(c.step_id, c.mode) LIMIT 1) fence ON true
    ), asked AS MATERIALIZED (
        SELECT f.*,
               coalesce((SELECT true FROM ns.effects e
                         WHERE coalesce(e.subject, e.root, e.run_id) = f.family AND e.era < f.era LIMIT 1),
                        (SELECT true FROM ns.effects e
                         WHERE coalesce(e.subject, e.root, e.run_id) = f.family AND e.era > f.era LIMIT 1),
                        ns.may_be_forgotten(f.delivery)
                        OR CASE WHEN f.event_id IS NOT NULL THEN ns.has_kin(f.subject, f.name, f.app_code)
                                WHEN f.rerun_at IS NOT NULL THEN EXISTS (SELECT FROM ns.former_makers(f.family, f.name))
                                ELSE false END) AS has_past,
               CASE WHEN f.corrected THEN (
                   SELECT max(l.closed_at) FROM ns.letters l
                   WHERE l.visit = ns.step_visit(f.step_id) AND ns.is_correction(l)
                     AND l.index >= coalesce(lower(f.batch), ns.step_index(f.step_id))
                     AND l.index < coalesce(upper(f.batch), ns.step_index(f.step_id) + 1)
                     AND (l.index <@ f.batch) IS NOT FALSE) END AS corrected_at,
               CASE WHEN f.allowed AND NOT f.repeatable AND EXISTS (SELECT FROM ns.doubted_runs)
                    THEN ns.may_be_lost(f.run_id, f.root, f.subject, f.step_id, f.item_key, f.batch IS NOT NULL, 0)
                    ELSE false END AS may_be_lost
        FROM fenced f
    ), inserted AS (
        INSERT INTO ns.effects AS e (
            run_id, root, workflow, node, consumer, name, key, state, seed, repeatable, transactional, remedy,
            instructions, made_in, seen_in, lap, item_key, batch, step_id, traceparent, arguments, holder, worker,
            holder_step, held_since, claimed_at, era, handler_code, effect_code, asked_at, subject, cause, event_id,
            event_at, needs_person_since, error)
        SELECT run_id, root, workflow, node, consumer, name, key,
               CASE WHEN may_be_lost THEN 'in_doubt' ELSE 'claimed' END,
               -- An effect that had this identity before it was taken over has kept the seed.
               a.seed || coalesce((SELECT '+' || max(e.id) FROM ns.effects e
                                   WHERE e.formerly IS NOT NULL AND left(e.seed, 32) = a.seed), ''),
               repeatable, transactional, remedy, instructions, generation, generation, lap, item_key, batch, step_id,
               traceparent, convert_to(arguments, 'UTF8'), holder, CASE WHEN NOT may_be_lost THEN worker END,
               CASE WHEN NOT may_be_lost THEN step_id END, ns.now(), ns.now(), era,
               handler_code, effect_code, ns.now(), subject,
               CASE WHEN event_id IS NOT NULL THEN delivery ->> 'cause' END, event_id, event_at,
               CASE WHEN may_be_lost THEN ns.now() END, CASE WHEN may_be_lost THEN 'Postgres was restored.' END
        FROM asked a WHERE allowed AND (is_new OR NOT has_past AND corrected_at IS NULL)
        ON CONFLICT DO NOTHING RETURNING e.holder, e.seen_in, e AS effect
    )
    SELECT holder, true, true, seen_in, NULL, effect, NULL, NULL, NULL, NULL, NULL FROM inserted
    UNION ALL
    SELECT a.holder, false, coalesce(a.allowed, false), a.generation, a.policy, coalesce(
        (SELECT e FROM ns.effects e
         WHERE e.run_id = a.run_id COLLATE "C" AND e.node = a.node COLLATE "C" AND e.name = a.name AND e.key = a.key
         LIMIT 1),
        (SELECT e FROM ns.effects e WHERE e.subject = a.subject AND e.name = a.name AND e.key = a.key LIMIT 1)),
        a.era, a.has_past, a.corrected_at, a.event_id, a.event_at
    FROM asked a WHERE a.holder NOT IN (SELECT holder FROM inserted);
END $$;

-- Saves the `changed` columns of each effect that is still at the `version` that its step saw.
-- A step may change only the effects of its own tree of runs, and none that awaits a person.
CREATE FUNCTION ns.change_effects(changes json) RETURNS SETOF ns.effect_answer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH asked AS MATERIALIZED (
        SELECT c.*, coalesce(fence.allowed, false) AS allowed, fence.generation, fence.policy,
               coalesce(fence.root, fence.run_id) AS tree
        FROM json_to_recordset(changes) AS c (
            request text, id bigint, version int, changed jsonb, step_id text, mode text, seen_generation int)
        LEFT JOIN LATERAL (SELECT * FROM ns.effect_fence(c.step_id, c.mode) LIMIT 1) fence ON true
        ORDER BY c.id  -- so that groups lock their rows in one order
    ), updated AS (
        UPDATE ns.effects e SET version = e.version + 1, (
            state, repeatable, transactional, remedy, instructions, made_in, seen_in, redo_in, lap, item_key, batch,
            step_id, traceparent, arguments, result, new_arguments, differing_arguments, kept_arguments, error, holder,
            worker, holder_step, owed_run, owed_generation, made_at, held_since, claimed_at, needs_person_since,
            era, handler_code, effect_code, asked_at
        ) = (
            SELECT n.state, n.repeatable, n.transactional, n.remedy, n.instructions, n.made_in, n.seen_in, n.redo_in,
                   n.lap, n.item_key, n.batch, n.step_id, n.traceparent,
                   CASE WHEN a.changed ? 'arguments' THEN n.arguments ELSE e.arguments END,  -- not stored anew if large
                   n.result, n.new_arguments, n.differing_arguments, n.kept_arguments, n.error, n.holder, n.worker,
                   n.holder_step, n.owed_run, n.owed_generation, n.made_at, ns.effect_time(n.held_since),
                   ns.effect_time(n.claimed_at), ns.effect_time(n.needs_person_since), n.era, n.handler_code,
                   n.effect_code, ns.effect_time(n.asked_at)
            FROM jsonb_populate_record(e, a.changed || CASE
                WHEN NOT EXISTS (SELECT FROM ns.doubted_runs) OR (a.changed ->> 'state' IN ('claimed', 'updating')
                     AND NOT coalesce((a.changed ->> 'repeatable')::boolean, e.repeatable)) IS NOT TRUE THEN '{}'
                WHEN NOT ns.may_be_lost(e.run_id, e.root, e.subject, a.step_id, e.item_key, e.batch IS NOT NULL,
                                        e.held_since) THEN '{}'
                ELSE jsonb_build_object('state', 'in_doubt', 'worker', NULL, 'holder_step', NULL,
                                        'needs_person_since', -1, 'error', 'Postgres was restored.') END) n)
        FROM asked a
        WHERE e.id = a.id AND e.id = ANY (ARRAY(SELECT id FROM asked)) AND e.version = a.version
          AND a.allowed AND a.generation = a.seen_generation AND coalesce(e.root, e.run_id) = a.tree COLLATE "C"
          AND e.needs_person_since IS NULL
        RETURNING a.request, a.generation, a.policy, e AS effect
    )
    SELECT request, true, true, generation, policy, effect FROM updated
    UNION ALL
    SELECT a.request, false, a.allowed, a.generation, a.policy, (SELECT e FROM ns.effects e WHERE e.id = a.id)
    FROM asked a WHERE a.request NOT IN (SELECT request FROM updated);
END $$;

-- Saves how calls ended, on the same condition of `version`. No step need be current, since what has happened must be
-- known. But only the call that holds an effect is heard, or one that was given up for lost and made it after all.
-- With `unless_compensating`, the effect's generation must not have begun to undo. Answers for those it did not save.
CREATE FUNCTION ns.complete_effects(reports json)
RETURNS TABLE (request text, compensating_run text, compensating_generation int, effect ns.effects)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH asked AS MATERIALIZED (
        SELECT * FROM json_to_recordset(reports) AS r (
            holder text, id bigint, version int, changed jsonb, unless_compensating boolean)
        ORDER BY r.id
    ), updated AS (
        UPDATE ns.effects e SET version = e.version + 1, worker = NULL, (
            state, round, arguments, result, new_arguments, kept_arguments, error, made_by, owed_run, owed_generation,
            made_at, undone_at, needs_person_since
        ) = (
            SELECT n.state, n.round, CASE WHEN a.changed ? 'arguments' THEN n.arguments ELSE e.arguments END, n.result,
                   n.new_arguments, n.kept_arguments, n.error, n.made_by, n.owed_run, n.owed_generation,
                   ns.effect_time(n.made_at), ns.effect_time(n.undone_at), ns.effect_time(n.needs_person_since)
            FROM jsonb_populate_record(e, a.changed) n)
        FROM asked a
        WHERE e.id = a.id AND e.id = ANY (ARRAY(SELECT id FROM asked)) AND e.version = a.version
          AND (e.holder = a.holder AND e.worker IS NOT NULL
               OR a.changed ->> 'state' = 'made' AND a.changed ->> 'made_by' = a.holder AND e.state <> 'manual')
          AND NOT (a.unless_compensating AND EXISTS (SELECT FROM ns.compensating_generation(e.run_id, e.made_in)))
        RETURNING a.holder
    )
    SELECT a.holder, c.run, c.generation, found.effect
    FROM asked a
    LEFT JOIN LATERAL (SELECT e AS effect FROM ns.effects e WHERE e.id = a.id LIMIT 1) found ON true
    LEFT JOIN LATERAL ns.compensating_generation((found.effect).run_id, (found.effect).made_in) c ON true
    WHERE a.holder NOT IN (SELECT holder FROM updated);
END $$;

-- Gives an effect of the step's tree of runs, or of another delivery with its subject, to the step. Here the deliveries
-- of a tree's events count as part of it. A built-in node leaves the effect its node. It does nothing if the effect is
-- no longer at `seen_version`, or if another has the new identity.
CREATE FUNCTION ns.take_over_effect(
    step text, mode text, effect_id bigint, seen_version int, new_name text, new_key text, new_item_key text,
    new_batch int4multirange
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    f record;
    old ns.effects;
    same_run boolean;
    is_of_kin boolean;
BEGIN
    SELECT * INTO f FROM ns.effect_fence(step, mode);
    SELECT * INTO old FROM ns.effects e WHERE e.id = effect_id AND e.version = seen_version FOR UPDATE;
    is_of_kin := old.subject IS DISTINCT FROM f.delivery ->> 'subject' AND
        coalesce((SELECT tree FROM ns.subjects WHERE id = old.subject), old.root, old.run_id) =
        coalesce((SELECT tree FROM ns.subjects WHERE id = f.delivery ->> 'subject' COLLATE "C"), f.root, f.run_id)
        COLLATE "C" AND (old.subject IS NOT NULL OR old.run_id <> f.run_id);
    IF (f.allowed AND (is_of_kin OR coalesce(old.root, old.run_id) = coalesce(f.root, f.run_id) COLLATE "C"
                       OR old.subject = f.delivery ->> 'subject')) IS NOT TRUE THEN
        RETURN;
    END IF;
    IF is_of_kin THEN
        old.subject := f.delivery ->> 'subject';
    END IF;
    same_run := old.run_id = f.run_id;
    IF f.node LIKE '@%' THEN
        f.node := old.node;
    END IF;
    DELETE FROM ns.effects e
    WHERE e.name = new_name AND e.key = new_key AND e.id <> effect_id AND e.state IN ('not_made', 'undone')
      AND (e.run_id = f.run_id COLLATE "C" AND e.node = f.node COLLATE "C" OR e.subject = old.subject);
    UPDATE ns.effects e SET
        version = e.version + 1, formerly = concat_ws('/', e.run_id, e.node, e.name, e.key), run_id = f.run_id,
        root = f.root, workflow = f.workflow, node = f.node, consumer = f.consumer, name = new_name, key = new_key,
        lap = f.lap, item_key = new_item_key, batch = new_batch, step_id = step, era = '', asked_at = ns.now(),
        made_in = CASE WHEN same_run THEN e.made_in ELSE 0 END, seen_in = CASE WHEN same_run THEN e.seen_in ELSE 0 END,
        redo_in = CASE WHEN same_run THEN e.redo_in END, event_id = f.delivery ->> 'event_id',
        event_at = greatest(e.event_at, (f.delivery ->> 'event_at')::float8), subject = old.subject,
        cause = CASE WHEN is_of_kin THEN f.delivery ->> 'cause' ELSE e.cause END
    WHERE e.id = effect_id;
EXCEPTION WHEN unique_violation THEN
    NULL;
END $$;

-- For a worker that has ended the process in which a step was running.
CREATE FUNCTION ns.abandon_effects(step text, worker_id text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE ns.effects SET worker = NULL, version = version + 1
    WHERE state IN ('claimed', 'updating', 'undoing') AND holder_step = step AND worker = worker_id
$$;

-- Marks what a generation that ends with undo has to undo.
CREATE FUNCTION ns.begin_compensation(run text, generation int) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE ns.effects SET owed_run = run, owed_generation = generation, version = version + 1
    WHERE id IN (SELECT ns.effects_to_undo(run, generation))
      AND (owed_run, owed_generation) IS DISTINCT FROM (run, generation)
      AND EXISTS (SELECT FROM ns.generations g
                  WHERE g.run_id = run AND g.number = generation AND g.ending IS NOT NULL AND g.undo)
$$;

-- For the orchestrator and for people.

CREATE FUNCTION ns.undoable(run_ids text[]) RETURNS SETOF text LANGUAGE sql STABLE SET jit = off AS $$
    SELECT r.id FROM ns.runs r
    WHERE r.id = ANY (run_ids) AND EXISTS (SELECT FROM ns.effects_to_undo(r.id, r.generation))
$$;

CREATE VIEW ns.late_effects AS
SELECT g.run_id, g.number AS generation
FROM (SELECT DISTINCT owed_run, owed_generation FROM ns.effects
      WHERE owed_run IS NOT NULL
        AND (state IN ('made', 'undoing') OR state = 'in_doubt' AND needs_person_since IS NULL)) owed
JOIN ns.generations g ON g.run_id = owed.owed_run AND g.number = owed.owed_generation
WHERE g.ended_at IS NOT NULL;

-- What can be called again is left out for as long as its run may still do so.
CREATE VIEW ns.effects_to_triage AS
SELECT e.id, e.run_id, e.root, e.workflow, e.node, e.consumer, e.name, e.key,
       CASE WHEN e.state IN ('manual', 'undoing') THEN 'manual' ELSE 'in_doubt' END AS state,
       coalesce(e.needs_person_since, e.held_since) AS since,
       e.error
FROM ns.effects e
WHERE e.state IN ('claimed', 'in_doubt', 'updating', 'undoing', 'manual')
  AND (e.needs_person_since IS NOT NULL
       OR NOT ns.effect_is_held(e)
          AND (NOT e.repeatable AND e.state <> 'undoing'
               OR (NOT e.transactional OR e.state = 'undoing') AND e.owed_run IS NULL
                  AND EXISTS (SELECT FROM ns.runs r WHERE r.id = e.run_id AND r.ended_at IS NOT NULL)));

-- A run counts if it, or a run in its tree, has such an effect.
CREATE FUNCTION ns.effects_pending(run_ids text[]) RETURNS SETOF text LANGUAGE sql AS $$
    SELECT id FROM unnest(run_ids) id
    INTERSECT
    SELECT unnest(ARRAY[e.run_id, e.root]) FROM ns.effects e
    WHERE (e.run_id = ANY (run_ids) OR e.root = ANY (run_ids))
      AND (e.owed_run IS NOT NULL OR e.state IN ('in_doubt', 'undoing', 'manual')
           OR e.state IN ('claimed', 'updating') AND NOT e.transactional)
$$;

-- Stored files. Each content is kept once, for as long as any run has a reference to it. Whoever adds a reference locks
-- the file's row, and so does the collector before it counts them.

CREATE TABLE ns.stored_files (
    digest text COLLATE "C" PRIMARY KEY CHECK (digest ~ '^[0-9a-f]+$'),  -- SHA-256
    size bigint NOT NULL,
    place text NOT NULL,  -- the object store; empty if the content is in file_parts
    nonce uuid NOT NULL DEFAULT gen_random_uuid(),  -- in the object's name, so that no later upload has that name
    is_whole boolean NOT NULL DEFAULT false  -- the upload has finished
);

CREATE TABLE ns.file_parts (
    digest text COLLATE "C" NOT NULL REFERENCES ns.stored_files ON DELETE CASCADE,
    part int NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (digest, part)
);
ALTER TABLE ns.file_parts ALTER data SET STORAGE EXTERNAL;  -- most files are compressed already

CREATE TABLE ns.file_references (
    run_id text COLLATE "C" NOT NULL,  -- the top of a tree of runs. It may be yet to start.
    digest text COLLATE "C" NOT NULL REFERENCES ns.stored_files,
    used_at float8 NOT NULL DEFAULT ns.now(),  -- when the run was last given the file
    PRIMARY KEY (run_id, digest)
);
CREATE INDEX ON ns.file_references (digest);

-- The collector's queues: trees that have dropped old generations, files that have lost a reference, and objects whose
-- files are gone.
CREATE TABLE ns.pruned_trees (run_id text COLLATE "C" PRIMARY KEY, due_at float8 NOT NULL);
CREATE TABLE ns.released_files (digest text COLLATE "C" NOT NULL);
CREATE TABLE ns.discarded_objects (
    place text NOT NULL,
    digest text COLLATE "C" NOT NULL,
    nonce uuid NOT NULL,
    PRIMARY KEY (place, nonce)
);

CREATE FUNCTION ns.release_files() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ns.released_files SELECT DISTINCT digest FROM released;
    RETURN NULL;
END $$;
CREATE TRIGGER release_files AFTER DELETE ON ns.file_references REFERENCING OLD TABLE AS released
    FOR EACH STATEMENT EXECUTE FUNCTION ns.release_files();

GRANT INSERT, UPDATE ON ns.stored_files, ns.file_references TO fanfold_worker;
GRANT INSERT ON ns.file_parts TO fanfold_worker;

-- Model calls, their sums, and the limits that all workers share. Workers write all of it.

CREATE TABLE ns.model_calls (
    run_id text COLLATE "C" NOT NULL,
    node text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,  -- of the item; in a batch, of its first item
    id text COLLATE "C" NOT NULL,   -- sorts by time
    root text COLLATE "C" NOT NULL, -- the top of the run's tree, which may be the run itself
    cause text,                     -- for a delivery: the run whose event it delivers
    generation int NOT NULL,
    workflow text NOT NULL,
    visit bigint NOT NULL,
    step_id text NOT NULL,
    traceparent text NOT NULL,
    url text NOT NULL,              -- without user or query; empty for a model that is not behind HTTP
    model text NOT NULL,
    status int,                     -- HTTP's; null if there was no response
    error text,                     -- null if the answer came whole
    cached boolean NOT NULL,        -- answered from the record, so it used no tokens and cost nothing
    source text,                    -- if cached: the call that holds the bodies
    input_tokens bigint,            -- null is unknown. Includes those read from the provider's cache.
    output_tokens bigint,
    cost float8,                    -- dollars; null is unknown
    started_at float8 NOT NULL,
    seconds float8 NOT NULL,
    request bytea NOT NULL,
    response bytea NOT NULL,
    content_type text NOT NULL,     -- of the response
    cache_key text COLLATE "C",     -- the request and its scope, if the answer can be used again
    shared_key text COLLATE "C",    -- that, the workflow and the account, if other runs may use it. They copy its bodies.
    rejected boolean NOT NULL DEFAULT false,  -- a handler could not parse or validate the answer
    withheld boolean NOT NULL DEFAULT false,  -- its bodies were not to be stored, so they are empty
    truncated boolean NOT NULL DEFAULT false, -- a limit or a filter cut the answer short
    estimated_tokens bigint,        -- what a budget counts, if the tokens are unknown
    estimated_cost float8,          -- the same, if the cost is
    job text COLLATE "C",           -- the provider's id for a call that is going on in the background
    -- A batch's answers have these in place of a cache_key, since its items may be grouped otherwise next time.
    pool text COLLATE "C",          -- the request and its node
    holder text,                    -- the call that last used the answer; empty if no retry may take it
    holder_visit bigint,            -- that call's visit
    holder_items int4multirange,    -- the indexes of that call's items
    PRIMARY KEY (run_id, node, key, id)
);
CREATE INDEX ON ns.model_calls (run_id, cache_key) WHERE cache_key IS NOT NULL;
CREATE INDEX model_calls_shared ON ns.model_calls (shared_key, coalesce(source, id)) WHERE shared_key IS NOT NULL;
CREATE INDEX model_calls_truncated ON ns.model_calls (run_id, node, key) WHERE truncated AND NOT rejected;
CREATE INDEX model_calls_jobs ON ns.model_calls (root, job) WHERE job IS NOT NULL;
CREATE INDEX model_calls_pools ON ns.model_calls (run_id, pool, holder_visit, upper(holder_items), id)
WHERE holder_visit IS NOT NULL AND NOT rejected;

DO $$ BEGIN
    ALTER TABLE ns.model_calls ALTER request SET COMPRESSION lz4, ALTER response SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;

-- Gives a batch an answer that its visit has used for no other items: one that its own items held in an earlier attempt,
-- or else one that another visit holds, if possible for the same items.
CREATE FUNCTION ns.take_pooled_answer(
    run text, wanted text, taker text, taker_visit bigint, items int4multirange, is_fresh boolean
) RETURNS SETOF ns.model_calls LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    place tid;
    other bigint;
BEGIN
    SELECT ctid INTO place FROM ns.model_calls
    WHERE run_id = run AND pool = wanted AND holder_visit = taker_visit AND NOT rejected
      AND upper(holder_items) > lower(items) AND holder_items && items
      AND (holder = taker OR split_part(holder, '.', 1) NOT IN ('', split_part(taker, '.', 1)))
    ORDER BY upper(holder_items), id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    IF place IS NULL AND NOT is_fresh THEN
        other := coalesce(
            (SELECT holder_visit FROM ns.model_calls WHERE run_id = run AND pool = wanted AND NOT rejected
             AND holder_visit < taker_visit ORDER BY holder_visit DESC LIMIT 1),
            (SELECT holder_visit FROM ns.model_calls WHERE run_id = run AND pool = wanted AND NOT rejected
             AND holder_visit > taker_visit ORDER BY holder_visit LIMIT 1));
        FOR pass IN 1..2 LOOP
            EXIT WHEN other IS NULL OR place IS NOT NULL;
            SELECT ctid INTO place FROM ns.model_calls
            WHERE run_id = run AND pool = wanted AND holder_visit = other AND NOT rejected
              AND upper(holder_items) > CASE pass WHEN 1 THEN lower(items) ELSE 0 END
            ORDER BY upper(holder_items), id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
        END LOOP;
    END IF;
    RETURN QUERY UPDATE ns.model_calls SET holder = taker, holder_visit = taker_visit, holder_items = items
    WHERE ctid = place RETURNING *;
END $$;

-- In the three sums, `calls` includes the cached ones. `cost` leaves out the `unpriced_calls`, whose cost is unknown,
-- and the tokens leave out the `unmeasured_calls`.

CREATE TABLE ns.model_totals (
    run_id text COLLATE "C" NOT NULL,
    generation int NOT NULL,
    node text COLLATE "C" NOT NULL,
    root text COLLATE "C" NOT NULL,
    calls bigint NOT NULL,
    cached_calls bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost float8 NOT NULL,
    unpriced_calls bigint NOT NULL,
    unmeasured_calls bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (run_id, generation, node)
) WITH (fillfactor = 70);

-- What a budget is held against: a run and its children, across generations.
CREATE TABLE ns.model_tree_totals (
    root text COLLATE "C" PRIMARY KEY,
    calls bigint NOT NULL,
    cached_calls bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost float8 NOT NULL,
    unpriced_calls bigint NOT NULL,
    unmeasured_calls bigint NOT NULL DEFAULT 0,
    estimated_tokens bigint NOT NULL,  -- of the calls whose tokens or cost are unknown. A budget counts these too.
    estimated_cost float8 NOT NULL
) WITH (fillfactor = 70);

-- Minute 0 holds the totals of all time. Shadow generations are included, because they are paid for.
CREATE TABLE ns.model_stats (
    minute bigint NOT NULL,  -- since the epoch
    workflow text NOT NULL,
    node text NOT NULL,
    calls bigint NOT NULL,
    cached_calls bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost float8 NOT NULL,
    unpriced_calls bigint NOT NULL,
    unmeasured_calls bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (minute, workflow, node)
) WITH (fillfactor = 30);

-- Each time is when everything granted so far will have been earned at the quota's rate.
CREATE TABLE ns.model_quotas (
    name text PRIMARY KEY,
    requests_until float8 NOT NULL,
    tokens_until float8 NOT NULL,
    waiting jsonb NOT NULL DEFAULT '{}'  -- by consumer: when its calls were last seen to wait for this quota
) WITH (fillfactor = 20);

-- A provider asked this consumer to wait.
CREATE TABLE ns.model_slowdowns (
    consumer text NOT NULL,
    target text NOT NULL DEFAULT '',  -- the endpoint and the model
    until float8 NOT NULL,
    status int NOT NULL DEFAULT 429,
    reason text NOT NULL,
    PRIMARY KEY (consumer, target)
) WITH (fillfactor = 20);

-- What one process has reserved of a budget for its calls in flight.
CREATE TABLE ns.model_reservations (
    root text COLLATE "C" NOT NULL,
    holder text NOT NULL,
    expires_at float8 NOT NULL,      -- after this the holder is taken for dead, and the likely amounts for spent
    calls int NOT NULL,              -- those that are worth waiting for
    dollars float8 NOT NULL,         -- the most that its calls may use
    tokens float8 NOT NULL,
    likely_dollars float8 NOT NULL,
    likely_tokens float8 NOT NULL,
    PRIMARY KEY (root, holder)
) WITH (fillfactor = 20);

GRANT INSERT, UPDATE, DELETE ON ns.model_reservations TO fanfold_worker;
GRANT INSERT, UPDATE ON ns.model_calls, ns.model_totals, ns.model_tree_totals, ns.model_stats, ns.model_quotas,
    ns.model_slowdowns TO fanfold_worker;

-- What survives a server that forgets: Kafka its offsets, or Postgres its latest commits.

-- A copy of each group's offsets, a few seconds old. It is used only where Kafka has none.
CREATE TABLE ns.group_positions (
    group_id text NOT NULL,
    topic text NOT NULL,
    partition int NOT NULL,
    topic_id text NOT NULL,  -- Kafka's, which changes when the topic is made again
    position bigint NOT NULL,
    lost_at float8,          -- when Kafka was last found to have forgotten it
    PRIMARY KEY (group_id, topic, partition)
) WITH (fillfactor = 50);
GRANT INSERT, UPDATE ON ns.group_positions TO fanfold_worker;

-- The groups that have records to read which are no dispatched step's: those of a subscription, or of a replay.
CREATE TABLE ns.unread_records (
    group_id text PRIMARY KEY,
    consumer text NOT NULL,
    records bigint  -- null if Kafka does not show the topic or the group
);

-- The time of each orchestrator's latest transaction. It also goes to Kafka with the offsets, as a witness.
CREATE TABLE ns.marks (writer text PRIMARY KEY, at float8 NOT NULL) WITH (fillfactor = 50);

-- Each time that the database was found to have gone back. Nothing moves until it has been recovered.
CREATE TABLE ns.restores (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    noticed_at float8 NOT NULL DEFAULT ns.now(),
    backup_at float8 NOT NULL,   -- the latest moment that the database is known to reflect
    lost_until float8 NOT NULL,  -- marks up to here are accounted for
    approved_by text,            -- who asked for the recovery. The orchestrator then carries it out.
    takes_in boolean NOT NULL DEFAULT true,       -- whether the lost triggers and commands are applied again
    has_gaps boolean NOT NULL DEFAULT false,      -- Kafka no longer shows all the steps that were sent since
    first_new_id bigint,         -- visits with lower ids were in the backup
    inbox_ends jsonb,            -- [topic, partition, offset]: only the recovery reads the records before these
    recoverer text,              -- the orchestrator that is at work on it,
    recoverer_until float8,      -- and when another may take over
    recovered_at float8,
    report jsonb NOT NULL DEFAULT '{}'  -- how many records were taken in, and how many set aside
);
CREATE UNIQUE INDEX ON ns.restores ((true)) WHERE recovered_at IS NULL;

-- Runs that may have made effects which a restore took from the ledger.
CREATE TABLE ns.doubted_runs (
    run_id text COLLATE "C" PRIMARY KEY,
    generation int NOT NULL,  -- the latest that was lost
    since float8 NOT NULL,
    whole boolean NOT NULL    -- any step of its tree may have run, and not only its `lost_steps`
);

-- The items that were running at the backup, or were sent to a worker after it.
CREATE TABLE ns.lost_steps (
    run_id text COLLATE "C" NOT NULL,
    node text COLLATE "C" NOT NULL,
    visit bigint NOT NULL,
    item_key text COLLATE "C" NOT NULL,
    family text COLLATE "C" NOT NULL,  -- the subject of a delivery, or else the top of the run's tree
    PRIMARY KEY (run_id, node, visit, item_key)
);
CREATE INDEX ON ns.lost_steps (family, node);

-- The doubt ends when a run has succeeded again as far as it had got, since it has then asked for all its effects.
CREATE VIEW ns.open_doubts AS
SELECT run_id, since, whole FROM ns.doubted_runs d
WHERE NOT EXISTS (SELECT FROM ns.generations g WHERE g.run_id = d.run_id AND g.number >= d.generation
                  AND g.status = 'succeeded' AND NOT g.shadow AND g.ended_at > d.since);

-- Begins each of an orchestrator's transactions. It fails if one that was committed at `seen` is gone.
CREATE FUNCTION ns.leave_mark(who text, seen float8, mark float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF seen = 0 THEN
        INSERT INTO ns.marks VALUES (who, mark) ON CONFLICT DO NOTHING;
    END IF;
    UPDATE ns.marks SET at = greatest(at, mark) WHERE writer = who AND at >= seen;
    IF NOT FOUND OR EXISTS (SELECT FROM ns.restores WHERE recovered_at IS NULL) THEN
        RAISE 'The database has lost commits.' USING ERRCODE = 'FF001';
    END IF;
END $$;

-- Fails unless all that an orchestrator took for granted is so, and locks the runs that it took from memory.
-- `store/assumptions.py` describes the argument.
CREATE FUNCTION ns.check_assumptions(assumed jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    holds boolean := true;
    ids text[];
BEGIN
    IF assumed ? 'versions' THEN
        ids := ARRAY(SELECT jsonb_object_keys(assumed -> 'versions'));
        holds := assumed -> 'versions' = (SELECT jsonb_object_agg(id, version) FROM (
            SELECT id, version FROM ns.runs WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE) locked);
    END IF;
    IF holds AND assumed ? 'new_runs' THEN
        ids := ARRAY(SELECT jsonb_array_elements_text(assumed -> 'new_runs'));
        holds := NOT EXISTS (SELECT FROM ns.runs WHERE id = ANY (ids))
             AND NOT EXISTS (SELECT FROM ns.tombstones WHERE run_id = ANY (ids));
    END IF;
    IF holds AND assumed ? 'new_commands' THEN
        ids := ARRAY(SELECT jsonb_array_elements_text(assumed -> 'new_commands'));
        holds := NOT EXISTS (SELECT FROM ns.commands WHERE id = ANY (ids));
    END IF;
    IF holds AND assumed ? 'loads' THEN
        holds := (SELECT min(queue) FROM ns.visits WHERE queue IS NOT NULL) IS NULL
             AND NOT EXISTS (SELECT FROM ns.concurrency_wakeups)
             AND assumed -> 'loads' = (
                 SELECT coalesce(jsonb_object_agg(consumer || '/' || partition, calls), '{}') FROM ns.loads WHERE calls <> 0);
    END IF;
    IF holds IS NOT TRUE THEN
        RAISE 'Another orchestrator has been at work. This one reads the state again.' USING ERRCODE = 'FF002';
    END IF;
END $$;

-- Whether a step's call of an effect may also have been made in what a restore lost. `asked_since` is when the ledger
-- last heard of such a call. An item is cleared by its key only in a visit that the backup holds: any other gets its
-- items anew, perhaps under other keys.
CREATE FUNCTION ns.may_be_lost(run text, top text, subject text, step text, key text, is_batch boolean, asked_since float8)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    v ns.visits := (SELECT one FROM ns.visits one WHERE id = ns.step_visit(step));
    stem text COLLATE "C" := split_part(key, '/', 1);
BEGIN
    IF asked_since > (SELECT max(noticed_at) FROM ns.restores) THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM ns.open_doubts d WHERE d.run_id IN (run, top) AND d.whole) THEN
        RETURN true;
    ELSIF EXISTS (SELECT FROM ns.open_doubts d WHERE d.run_id = run) AND (
        EXISTS (SELECT FROM ns.lost_steps s WHERE s.run_id = run AND s.node = v.node AND s.visit < v.id)
        OR EXISTS (SELECT FROM ns.lost_steps s WHERE s.run_id = run AND s.node = v.node AND s.visit > v.id)
        OR EXISTS (SELECT FROM ns.lost_steps s WHERE s.run_id = run AND s.node = v.node AND s.visit = v.id
                   AND s.item_key >= CASE WHEN is_batch THEN '' WHEN v.upstream IS NULL THEN key ELSE stem END
                   AND s.item_key <= CASE WHEN is_batch THEN chr(1114111) WHEN v.upstream IS NULL THEN key
                                          ELSE stem || '/' || chr(1114111) END)) THEN
        RETURN true;
    ELSIF subject IS NOT NULL THEN
        RETURN EXISTS (SELECT FROM ns.lost_steps s JOIN ns.open_doubts d USING (run_id)
                       WHERE s.family = subject AND s.node = v.node AND s.run_id <> run);
    END IF;
    -- A child run is named after an item of its parent.
    RETURN EXISTS (SELECT FROM ns.open_doubts d WHERE d.run_id = top)
       AND EXISTS (SELECT FROM ns.lost_steps s WHERE s.family = top AND s.node = v.node AND s.run_id <> run)
       AND NOT EXISTS (SELECT FROM ns.generations g JOIN ns.visits p ON p.id = ns.step_visit(g.parent_step)
                       WHERE g.run_id = run AND g.number = v.generation AND NOT p.streaming
                         AND p.id < (SELECT min(first_new_id) FROM ns.restores r, ns.doubted_runs d
                                     WHERE d.run_id = top AND r.noticed_at >= d.since));
END $$;

-- The deferred calls of one tree of runs that may share a batch. A process that has their credentials takes turns at it.
CREATE TABLE ns.batch_queues (
    id text COLLATE "C" PRIMARY KEY,
    root text COLLATE "C" NOT NULL,
    account text COLLATE "C" NOT NULL,  -- a slow hash of the endpoint and the credentials, which keeps accounts apart
    url text NOT NULL,
    model text NOT NULL,
    patience float8 NOT NULL,           -- seconds after which a call is made at the ordinary price
    parked_at float8 NOT NULL,          -- when its latest call came
    due_at float8,                      -- of the next turn, or the end of the holder's lease; null if there is nothing to do
    holder text,                        -- the turn that is under way
    tended_at float8 NOT NULL DEFAULT 0,
    wakes int NOT NULL DEFAULT 0,       -- how often in a row steps were woken to bring credentials, and none came
    woken_at float8 NOT NULL,
    most_requests int,                  -- in a batch, if the provider has refused a larger one
    refusals int NOT NULL DEFAULT 0,    -- submissions in a row that did not go through
    retry_at float8 NOT NULL DEFAULT 0,
    note text,                          -- why its submissions are held up
    halt text,                          -- the cause for which nothing is submitted until a resume
    halted_at float8,                   -- when a step first halted its run for that
    changed_at float8,                  -- when a step last came back with another request than it had waited for
    strangers text[] NOT NULL DEFAULT '{}'  -- accounts to which the provider does not show its batches
) WITH (fillfactor = 50);
CREATE INDEX ON ns.batch_queues (root);
CREATE INDEX ON ns.batch_queues (due_at) WHERE due_at IS NOT NULL;

-- A provider's batch. Its row is written before it is sent.
CREATE TABLE ns.model_batches (
    id text COLLATE "C" PRIMARY KEY,
    queue text COLLATE "C" NOT NULL,
    root text COLLATE "C" NOT NULL,
    state text NOT NULL,                -- preparing, submitting, validating, running, cancelling, in_doubt, or how it ended
    provider_id text COLLATE "C",
    input_file text,
    requests int NOT NULL,
    answered int NOT NULL DEFAULT 0,
    parked_at float8 NOT NULL,          -- when its earliest call came
    created_at float8 NOT NULL,
    sent_at float8,
    doubted_at float8,                  -- since when the reply to its submission is known to be lost
    polled_at float8 NOT NULL DEFAULT 0,
    unwanted_at float8,                 -- since when no step waits for any of its calls
    cancelled_as text,                  -- 'overdue' or 'unwanted'
    downloads int NOT NULL DEFAULT 0,   -- that came to their end with lines missing
    note text,                          -- its last trouble
    ended_at float8
);
CREATE INDEX ON ns.model_batches (root);
CREATE INDEX ON ns.model_batches (queue) WHERE ended_at IS NULL;
CREATE INDEX ON ns.model_batches (provider_id) WHERE provider_id IS NOT NULL;

-- A request that has no answer yet. The transaction that records its answer in model_calls deletes it.
CREATE TABLE ns.deferred_calls (
    id text COLLATE "C" PRIMARY KEY,    -- the same for all steps that would share its answer
    queue text COLLATE "C" NOT NULL,
    batch text COLLATE "C",
    run_id text COLLATE "C" NOT NULL,
    parked_at float8 NOT NULL,
    refusals int NOT NULL DEFAULT 0,
    inputs int NOT NULL,                -- what it counts as towards a batch's limit on requests
    input_tokens bigint NOT NULL,       -- an estimate
    max_output_tokens bigint,
    is_open_ended boolean NOT NULL,     -- its size and its limit say little about its cost
    facts text NOT NULL,                -- JSON: what is already known of its row in model_calls
    request bytea NOT NULL
);
CREATE INDEX ON ns.deferred_calls (queue, parked_at) WHERE batch IS NULL;
CREATE INDEX ON ns.deferred_calls (batch, id) WHERE batch IS NOT NULL;
CREATE INDEX ON ns.deferred_calls (run_id);

-- An item's wait for a deferred call. It is kept until a step of the item fails, since each step asks again in turn.
CREATE TABLE ns.deferred_waits (
    visit bigint NOT NULL,
    index int NOT NULL,
    cache_key text COLLATE "C" NOT NULL,
    attempt int NOT NULL,               -- of the last step that parked for it
    call text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    root text COLLATE "C" NOT NULL,
    parked_at float8 NOT NULL,
    outcome text,                       -- 'answered', 'failed', or 'overdue': to be made at the ordinary price
    status int,                         -- of a failure
    response bytea,
    is_due boolean NOT NULL,            -- the orchestrator has yet to wake the item for its outcome
    is_guest boolean NOT NULL DEFAULT false, -- the step does not defer, and waits only because another has
    PRIMARY KEY (visit, index, cache_key)
);
CREATE INDEX ON ns.deferred_waits (call) WHERE outcome IS NULL;
CREATE INDEX ON ns.deferred_waits (queue) WHERE outcome IS NULL;
CREATE INDEX ON ns.deferred_waits (root) WHERE is_due;

GRANT INSERT, UPDATE, DELETE ON ns.batch_queues, ns.model_batches, ns.deferred_calls, ns.deferred_waits
    TO fanfold_worker;

-- Schedules, and what keeps a run from being deleted.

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

-- Shadows count, and so does the undoing of a late effect.
CREATE FUNCTION ns.is_live(run text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT bool_or(ended_at IS NULL) FROM ns.generations WHERE run_id = run) IS TRUE
        OR (SELECT bool_or(state = 'open') FROM ns.visits WHERE run_id = run) IS TRUE;
END $$;

-- Nulls if the run, with its tree, may be deleted.
CREATE FUNCTION ns.obstacle_to_deletion(run text, OUT obstacle text, OUT other_run text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    tree text[] := ARRAY(SELECT id FROM ns.runs WHERE root = run) || run;
BEGIN
    other_run := (SELECT root FROM ns.runs WHERE id = run);
    IF other_run IS NOT NULL THEN
        obstacle := 'is_child';
        RETURN;
    ELSIF ns.is_live(run) THEN
        obstacle := 'live';
        RETURN;
    END IF;
    SELECT child INTO other_run FROM unnest(tree) child WHERE child <> run AND ns.is_live(child) LIMIT 1;
    IF FOUND THEN
        obstacle := 'live_child';
    ELSIF (SELECT bool_or(closed_at IS NULL) FROM ns.letters WHERE run_id = ANY (tree)) THEN
        obstacle := 'open_letters';
    ELSIF EXISTS (SELECT FROM ns.effects_pending(ARRAY[run])) THEN
        obstacle := 'unsettled_effects';
    ELSE
        SELECT min(id) FILTER (WHERE ended_at IS NULL) INTO other_run FROM ns.runs
        WHERE delivery IS NOT NULL AND (delivery ->> 'cause') COLLATE "C" = ANY (tree);
        obstacle := CASE WHEN other_run IS NOT NULL THEN 'live_delivery' END;
    END IF;
END $$;
