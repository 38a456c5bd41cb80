-- A child run that wakes asks its parent for a place, and a subscriber counts its deliveries that are not in line.

ALTER TABLE ns.generations ADD place_request bigint;
UPDATE ns.generations SET place_request = 0 WHERE parent_step IS NOT NULL AND ended_at IS NULL AND reported <> 'running';

ALTER TABLE ns.visits ADD woken int NOT NULL DEFAULT 0;
ALTER TABLE ns.items ADD woken_at float8, ADD borrows_place boolean NOT NULL DEFAULT false;
CREATE INDEX ON ns.items (visit, woken_at, index) WHERE woken_at IS NOT NULL AND state <> 'parked';

CREATE INDEX ON ns.runs (workflow) WHERE delivery IS NOT NULL AND status = 'running' AND reason = '';
