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

-- Idempotency keys no longer depend on when a run was made, and a call that may have been lost is held in doubt.

CREATE OR REPLACE FUNCTION ns.claim_effects(claims json) RETURNS TABLE (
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
                   WHEN fence.created_at < (SELECT date_part('epoch', at) FROM ns.migrations WHERE name = '0016_servers')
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

CREATE OR REPLACE FUNCTION ns.change_effects(changes json) RETURNS SETOF ns.effect_answer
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
