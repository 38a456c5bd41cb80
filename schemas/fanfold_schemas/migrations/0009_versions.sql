-- Versions of a workflow: which is current changes only by a deploy, and each has its own queues.

ALTER TABLE ns.graphs ADD version text;
UPDATE ns.graphs SET version = hash;
ALTER TABLE ns.graphs ALTER version SET NOT NULL;

CREATE TABLE ns.versions (
    id text PRIMARY KEY,
    workflow text NOT NULL,
    graph text NOT NULL,
    declaration bytea,
    created_at float8 NOT NULL DEFAULT ns.now(),
    rolled_out boolean NOT NULL DEFAULT false,
    deployed_at float8,
    deployed_by text
);
CREATE INDEX ON ns.versions (workflow);
GRANT INSERT, UPDATE ON ns.versions TO fanfold_worker;

-- 0.1.0 made every graph current when it registered it.
INSERT INTO ns.versions (id, workflow, graph, created_at, rolled_out, deployed_at)
SELECT g.hash, g.workflow, g.hash, g.first_registered_at, true, coalesce(w.registered_at, g.first_registered_at)
FROM ns.graphs g LEFT JOIN ns.workflows w ON w.graph = g.hash;

ALTER TABLE ns.visits ADD stands_aside boolean NOT NULL DEFAULT false;

UPDATE ns.visits v SET queue = v.queue || '/' || g.graph FROM ns.generations g
WHERE v.queue <> '' AND g.run_id = v.run_id AND g.number = v.generation;
