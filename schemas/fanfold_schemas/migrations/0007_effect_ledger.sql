-- The state machine of effects moves to fanfold_schemas.effects. What stays here is fencing and compare-and-swap, for
-- a whole group of requests at a time. No row changes.

DROP FUNCTION ns.change_effects, ns.claim_effect, ns.complete_effect, ns.resolve_effect, ns.effect_after,
    ns.save_effect, ns.compensating_generation;
DROP TYPE ns.effect_request, ns.effect_answer;

-- Whether the call that holds an effect may still report.
CREATE OR REPLACE FUNCTION ns.effect_is_held(e ns.effects) RETURNS boolean LANGUAGE sql AS $$
    SELECT e.worker IS NOT NULL AND EXISTS (SELECT FROM ns.live_workers w WHERE w.id = e.worker)
$$;

-- How many seconds that call has been under way. Null if there is none.
CREATE FUNCTION ns.effect_held_for(worker_id text, since float8) RETURNS float8 LANGUAGE sql AS $$
    SELECT CASE WHEN worker_id IS NOT NULL THEN (SELECT ns.now() - since FROM ns.live_workers WHERE id = worker_id) END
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

-- A step's place in its run. It is `allowed` to change effects if it is current, or replays a step that counts.
CREATE FUNCTION ns.effect_fence(step text, mode text) RETURNS TABLE (
    allowed boolean, run_id text, root text, created_at float8, workflow text, node text, consumer text, lap int,
    generation int, policy text
) LANGUAGE sql STABLE AS $$
    SELECT NOT r.deleting AND NOT g.shadow AND (g.ending IS NULL OR v.node = '@undo')
           AND i.attempt = ns.step_attempt(step)
           AND CASE mode
               WHEN 'live' THEN i.state = 'running' AND v.state = 'open'
               WHEN 'replay' THEN
                   i.state = 'succeeded' AND NOT EXISTS (SELECT FROM ns.compensating_generation(r.id, g.number))
               ELSE false END,
           r.id, r.root, r.created_at, r.workflow, v.node, v.consumer, v.number, g.number, g.effects
    -- Each LIMIT makes a look-up by primary key, whatever the statistics say.
    FROM (SELECT * FROM ns.visits WHERE id = ns.step_visit(step) LIMIT 1) v,
    LATERAL (SELECT * FROM ns.items WHERE visit = v.id AND index = ns.step_index(step) LIMIT 1) i,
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
CREATE FUNCTION ns.claim_effects(claims json) RETURNS SETOF ns.effect_answer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH asked AS MATERIALIZED (
        SELECT * FROM json_to_recordset(claims) AS c (
            holder text, step_id text, worker text, traceparent text, mode text, name text, key text, item_key text,
            batch int4multirange, arguments text, repeatable boolean, transactional boolean, remedy text,
            instructions text)
        LEFT JOIN LATERAL (SELECT * FROM ns.effect_fence(c.step_id, c.mode) LIMIT 1) fence ON true
    ), inserted AS (
        INSERT INTO ns.effects AS e (
            run_id, root, workflow, node, consumer, name, key, state, seed, repeatable, transactional, remedy,
            instructions, made_in, seen_in, lap, item_key, batch, step_id, traceparent, arguments, holder, worker,
            holder_step, held_since, claimed_at)
        SELECT run_id, root, workflow, node, consumer, name, key, 'claimed',
               -- Derived, so that the idempotency keys survive a failover that loses the claim.
               left(encode(sha256(convert_to(
                   json_build_array(run_id, created_at, node, name, key)::text, 'UTF8')), 'hex'), 32),
               repeatable, transactional, remedy, instructions, generation, generation, lap, item_key, batch, step_id,
               traceparent, convert_to(arguments, 'UTF8'), holder, worker, step_id, ns.now(), ns.now()
        FROM asked WHERE allowed
        ON CONFLICT DO NOTHING RETURNING e.holder, e.seen_in, e AS effect
    )
    SELECT holder, true, true, seen_in, NULL, effect FROM inserted
    UNION ALL
    SELECT a.holder, false, coalesce(a.allowed, false), a.generation, a.policy, (
        SELECT e FROM ns.effects e
        WHERE e.run_id = a.run_id COLLATE "C" AND e.node = a.node COLLATE "C" AND e.name = a.name AND e.key = a.key
        LIMIT 1)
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
            worker, holder_step, owed_run, owed_generation, made_at, held_since, claimed_at, needs_person_since
        ) = (
            SELECT n.state, n.repeatable, n.transactional, n.remedy, n.instructions, n.made_in, n.seen_in, n.redo_in,
                   n.lap, n.item_key, n.batch, n.step_id, n.traceparent,
                   CASE WHEN a.changed ? 'arguments' THEN n.arguments ELSE e.arguments END,  -- not stored anew if large
                   n.result, n.new_arguments, n.differing_arguments, n.kept_arguments, n.error, n.holder, n.worker,
                   n.holder_step, n.owed_run, n.owed_generation, n.made_at, ns.effect_time(n.held_since),
                   ns.effect_time(n.claimed_at), ns.effect_time(n.needs_person_since)
            FROM jsonb_populate_record(e, a.changed) n)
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

-- Its readers word what a person must do.
DROP VIEW ns.effects_to_triage;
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
