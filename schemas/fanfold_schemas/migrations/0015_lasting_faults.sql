-- What cannot be done now is set aside and shown, so that everything else goes on.

ALTER TABLE ns.items ADD free_retries int NOT NULL DEFAULT 0;

CREATE TABLE ns.unsent (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    topic text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    visit bigint,
    record bytea NOT NULL,
    cause text NOT NULL,
    alone boolean NOT NULL,
    created_at float8 NOT NULL DEFAULT ns.now(),
    due_at float8 NOT NULL DEFAULT 0
);
CREATE INDEX ON ns.unsent (topic, due_at, id);
CREATE INDEX ON ns.unsent (run_id);
CREATE INDEX ON ns.unsent (visit) WHERE visit IS NOT NULL;

CREATE TABLE ns.unchecked_results (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    visit bigint NOT NULL,
    step_id text NOT NULL,
    traceparent text NOT NULL,
    origin text NOT NULL,
    record bytea NOT NULL,
    taken_until float8 NOT NULL DEFAULT 0
);

CREATE TABLE ns.faults (
    subject text NOT NULL,
    consumer text NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    cause text NOT NULL,
    began_at float8 NOT NULL,
    expires_at float8 NOT NULL,
    PRIMARY KEY (subject, consumer, run_id)
);

GRANT INSERT, UPDATE ON ns.faults TO fanfold_worker;
