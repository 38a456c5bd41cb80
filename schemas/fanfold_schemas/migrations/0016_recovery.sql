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

CREATE INDEX visits_with_held_items ON ns.visits (id) WHERE held > 0;
