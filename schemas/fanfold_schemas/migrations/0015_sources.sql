-- The digests of apps' files. Of the workers of one version, those whose files were deployed last get the steps.
CREATE TABLE ns.sources (digest text PRIMARY KEY, deployed_at float8 NOT NULL DEFAULT ns.now());
GRANT INSERT, UPDATE ON ns.sources TO fanfold_worker;

ALTER TABLE ns.workers ADD source text NOT NULL DEFAULT '';

CREATE OR REPLACE VIEW ns.live_workers AS
SELECT id, host, pid, started_at, expires_at, serving,
       (SELECT deployed_at FROM ns.sources WHERE digest = source) AS source_deployed_at
FROM ns.workers WHERE NOT stopped AND expires_at > ns.now();
