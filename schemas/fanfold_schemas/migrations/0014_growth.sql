-- One generation's visits, the latest laps of a loop, and a run's corrections are read without the run's other visits.

DROP INDEX ns.visits_run_id_idx;
CREATE INDEX ON ns.visits (run_id, generation, sequence);
CREATE INDEX ON ns.visits (run_id, corrected) WHERE corrected > 0;
