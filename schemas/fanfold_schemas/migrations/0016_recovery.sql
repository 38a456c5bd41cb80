-- The steps that a worker took during a rebalance, until their group has read them. That reading is no replay.
CREATE TABLE ns.relieved_steps (
    visit bigint NOT NULL,
    index int NOT NULL,
    attempt int NOT NULL,
    taken_at float8 NOT NULL DEFAULT ns.now(),
    PRIMARY KEY (visit, index, attempt)
);
GRANT INSERT, DELETE ON ns.relieved_steps TO fanfold_worker;

CREATE INDEX visits_with_held_items ON ns.visits (id) WHERE held > 0;
