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
    rejected boolean NOT NULL DEFAULT false,  -- a handler could not parse or validate the answer
    PRIMARY KEY (run_id, node, key, id)
);
CREATE INDEX ON ns.model_calls (run_id, cache_key) WHERE cache_key IS NOT NULL;

-- In the three sums, `calls` includes the cached ones. `cost` leaves out the `unpriced_calls`, whose cost is unknown.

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
    estimated_tokens bigint NOT NULL,  -- of the calls that reported no usage. A budget counts these too.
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
    consumer text PRIMARY KEY,
    until float8 NOT NULL,
    reason text NOT NULL
) WITH (fillfactor = 20);

GRANT INSERT, UPDATE ON ns.model_calls, ns.model_totals, ns.model_tree_totals, ns.model_stats, ns.model_quotas,
    ns.model_slowdowns TO fanfold_worker;
