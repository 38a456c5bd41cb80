-- The ledger of effects. Workers write it only through the SECURITY DEFINER functions.

CREATE TABLE ns.effects (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    root text COLLATE "C",       -- null at the top of a tree
    workflow text NOT NULL,
    node text COLLATE "C" NOT NULL,
    consumer text NOT NULL,
    name text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    -- A call is under way in claimed, updating and undoing. Manual awaits a person's undo. Kept is made, and stays.
    state text NOT NULL CHECK (
        state IN ('claimed', 'in_doubt', 'not_made', 'made', 'updating', 'undoing', 'manual', 'undone', 'kept')),
    version int NOT NULL DEFAULT 1,  -- rises with every change
    seed text NOT NULL,          -- of its idempotency keys
    round int NOT NULL DEFAULT 0,  -- undos and updates so far, each of which changes those keys
    repeatable boolean NOT NULL, -- idempotent or transactional
    transactional boolean NOT NULL,
    remedy text NOT NULL CHECK (remedy IN ('undo', 'manual', 'keep')),
    instructions text,           -- for a manual undo

    made_in int NOT NULL,        -- the generation that first made it
    seen_in int NOT NULL,        -- the latest that asked for it and was answered
    redo_in int,                 -- the latest that undid it
    lap int NOT NULL,            -- its owner: the visit's number,
    item_key text COLLATE "C" NOT NULL,  -- and the item; in a batch, empty unless the effect has an item's key
    batch int4multirange,        -- the indexes of that batch's items
    step_id text NOT NULL,
    traceparent text NOT NULL,

    arguments bytea NOT NULL,
    result bytea,
    new_arguments bytea,         -- of an update that has not ended
    differing_arguments bytea,   -- of the latest retry that asked for something else, and got the recorded result
    kept_arguments bytea,        -- of a rerun that was told to keep it as it is
    error text,                  -- of its last call

    holder text,                 -- names the latest call
    worker text,                 -- set while that call is under way
    holder_step text,
    held_since float8,
    made_by text,                -- the holder whose completion was recorded
    owed_run text COLLATE "C",   -- the generation whose compensation has yet to undo it
    owed_generation int,

    claimed_at float8 NOT NULL,
    made_at float8,
    undone_at float8,
    needs_person_since float8,
    resolved_by text,
    why text,
    UNIQUE (run_id, node, name, key)
);
CREATE INDEX ON ns.effects (run_id, item_key);
CREATE INDEX ON ns.effects (root) WHERE root IS NOT NULL;
CREATE INDEX ON ns.effects (run_id) WHERE state IN ('claimed', 'in_doubt', 'updating', 'undoing', 'manual');
CREATE INDEX ON ns.effects (owed_run, owed_generation, made_at) WHERE owed_run IS NOT NULL;

-- Whether the call that holds an effect may still report.
CREATE FUNCTION ns.effect_is_held(e ns.effects) RETURNS boolean LANGUAGE sql AS $$
    SELECT e.worker IS NOT NULL
       AND EXISTS (SELECT FROM ns.workers w WHERE w.id = e.worker AND NOT w.stopped AND w.expires_at > ns.now())
$$;

-- A generation, and the child generations under it.
CREATE FUNCTION ns.generation_tree(run text, generation int) RETURNS TABLE (run_id text, number int)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (run_id, number) AS (
        SELECT run COLLATE "C", generation
        UNION ALL
        SELECT g.run_id, g.number
        FROM tree JOIN ns.runs r ON r.parent = tree.run_id
        JOIN ns.generations g ON g.run_id = r.id AND g.parent_generation = tree.number AND NOT g.shadow
    )
    SELECT * FROM tree
$$;

-- The nearest generation, at or above this one, that has ended or is ending with undo. Nulls if there is none.
CREATE FUNCTION ns.compensating_generation(INOUT run text, INOUT generation int) LANGUAGE plpgsql AS $$
DECLARE
    undoes boolean;
    above int;
BEGIN
    LOOP
        SELECT g.ending IS NOT NULL AND g.undo, g.parent_generation INTO undoes, above
        FROM ns.generations g WHERE g.run_id = run AND g.number = generation;
        EXIT WHEN undoes;
        generation := above;
        IF above IS NULL THEN
            run := NULL;
            EXIT;
        END IF;
        run := (SELECT r.parent FROM ns.runs r WHERE r.id = run);
    END LOOP;
END $$;

-- What a generation's tree first made, or may have, and no generation outside it has come to rely on.
CREATE FUNCTION ns.effects_to_undo(run text, generation int) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT e.id
    FROM (SELECT run_id, array_agg(number) AS numbers FROM ns.generation_tree(run, generation) GROUP BY run_id) tree
    JOIN ns.effects e ON e.run_id = tree.run_id AND e.made_in = ANY (numbers) AND e.seen_in = ANY (numbers)
    WHERE e.remedy <> 'keep' AND e.state IN ('claimed', 'in_doubt', 'made', 'updating', 'undoing')
$$;

CREATE TYPE ns.effect_request AS (
    intent text, holder text, worker text, visit bigint, index int, attempt int, mode text, traceparent text,
    name text, key text, item_key text, batch int4multirange, arguments text,
    repeatable boolean, transactional boolean, remedy text, instructions text,
    effect bigint, version int, round int, action text, result text, error text
);

CREATE TYPE ns.effect_answer AS (
    granted boolean, allowed boolean, generation int, policy text, held_for float8, same_batch boolean,
    id bigint, version int, state text, seed text, round int, repeatable boolean, transactional boolean,
    instructions text, seen_in int, lap int, item_key text, in_batch boolean, owed boolean, needs_person boolean,
    arguments bytea, result bytea, new_arguments bytea, kept_arguments bytea
);

CREATE FUNCTION ns.save_effect(e ns.effects) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF e.state IN ('not_made', 'manual', 'undone', 'kept') THEN
        e.owed_run := NULL;
        e.owed_generation := NULL;
    END IF;
    UPDATE ns.effects SET (
        version, state, round, repeatable, transactional, remedy, instructions, made_in, seen_in, redo_in, lap,
        item_key, batch, step_id, traceparent, arguments, result, new_arguments, differing_arguments, kept_arguments,
        error, holder, worker, holder_step, held_since, made_by, owed_run, owed_generation, claimed_at, made_at,
        undone_at, needs_person_since, resolved_by, why
    ) = (
        e.version + 1, e.state, e.round, e.repeatable, e.transactional, e.remedy, e.instructions, e.made_in, e.seen_in,
        e.redo_in, e.lap, e.item_key, e.batch, e.step_id, e.traceparent, e.arguments, e.result, e.new_arguments,
        e.differing_arguments, e.kept_arguments, e.error, e.holder, e.worker, e.holder_step, e.held_since, e.made_by,
        e.owed_run, e.owed_generation, e.claimed_at, e.made_at, e.undone_at, e.needs_person_since, e.resolved_by, e.why
    ) WHERE id = e.id;
END $$;

-- `e` once its make, update or undo is known to be `done`, to have `failed`, or to be in `doubt`.
CREATE FUNCTION ns.effect_after(e ns.effects, action text, outcome text, result bytea) RETURNS ns.effects
LANGUAGE plpgsql AS $$
BEGIN
    e.worker := NULL;
    e.needs_person_since := NULL;
    IF action = 'undo' THEN
        IF outcome = 'done' THEN
            e.state := 'undone';
            e.round := e.round + 1;
            e.undone_at := ns.now();
        END IF;
        RETURN e;
    ELSIF outcome = 'doubt' THEN
        e.state := 'in_doubt';
        e.needs_person_since := CASE WHEN NOT e.repeatable THEN ns.now() END;
    ELSIF action = 'update' THEN
        e.state := 'made';
        IF outcome = 'done' THEN
            e.arguments := e.new_arguments;
            e.kept_arguments := NULL;
            e.result := coalesce(result, e.result);
            e.round := e.round + 1;
        END IF;
        e.new_arguments := NULL;
    ELSIF outcome = 'done' THEN
        e.state := 'made';
        e.result := result;
        e.made_at := ns.now();
    ELSE
        e.state := 'not_made';
    END IF;
    IF action = 'make' AND e.state <> 'not_made' AND e.remedy <> 'keep' AND e.owed_run IS NULL
       AND e.made_in = e.seen_in THEN
        SELECT * INTO e.owed_run, e.owed_generation FROM ns.compensating_generation(e.run_id, e.made_in);
    END IF;
    RETURN e;
END $$;

-- Records the end of a call. No fence applies: what has happened must be known.
CREATE FUNCTION ns.complete_effect(q ns.effect_request) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    e ns.effects;
BEGIN
    SELECT * INTO e FROM ns.effects WHERE id = q.effect FOR UPDATE;
    IF e.holder = q.holder AND e.worker IS NOT NULL THEN
        NULL;
    ELSIF q.intent <> 'done' OR q.transactional OR e.made_by = q.holder THEN
        RETURN false;
    -- The rest are calls that had been given up for dead, and took effect after all.
    ELSIF q.action = 'make' AND e.round = q.round AND e.new_arguments IS NULL
          AND e.state IN ('in_doubt', 'not_made', 'undoing') THEN
        NULL;
    ELSIF q.action = 'make' AND e.round = q.round + 1 AND e.state = 'undone' THEN
        e.round := q.round;  -- so the undo is repeated under the key that it had
    ELSIF q.action = 'update' AND e.holder = q.holder AND e.state = 'in_doubt' THEN
        NULL;
    ELSE
        RETURN false;
    END IF;
    e := ns.effect_after(e, q.action, q.intent, convert_to(q.result, 'UTF8'));
    e.error := q.error;
    IF q.intent = 'done' AND q.action <> 'undo' THEN
        e.made_by := q.holder;
    END IF;
    PERFORM ns.save_effect(e);
    RETURN true;
END $$;

-- Makes the first claim on an effect, or the change that a worker decided on after seeing `q.version` of it.
-- Either is refused unless the step is current, or is the replay of one that counts. The answer shows the effect.
CREATE FUNCTION ns.claim_effect(q ns.effect_request) RETURNS ns.effect_answer LANGUAGE plpgsql AS $$
DECLARE
    s record;
    e ns.effects;
    a ns.effect_answer;
    step text := concat_ws('.', q.visit, q.index, q.attempt);
    given bytea := convert_to(q.arguments, 'UTF8');
BEGIN
    SELECT v.run_id, v.node, v.number AS lap, v.consumer, r.root, r.workflow, r.created_at, g.number AS generation,
           g.effects AS policy,
           NOT r.deleting AND NOT g.shadow AND (g.ending IS NULL OR v.node = '@undo') AND i.attempt = q.attempt
           AND CASE q.mode WHEN 'live' THEN i.state = 'running' AND v.state = 'open'
                           WHEN 'replay' THEN i.state = 'succeeded' ELSE false END AS allowed
    INTO s
    FROM ns.visits v
    JOIN ns.runs r ON r.id = v.run_id
    JOIN ns.generations g ON g.run_id = v.run_id
         AND g.number = CASE q.mode WHEN 'replay' THEN r.generation ELSE v.generation END
    JOIN ns.items i ON i.visit = v.id AND i.index = q.index
    WHERE v.id = q.visit;
    a.granted := false;
    a.allowed := coalesce(s.allowed, false);
    a.generation := s.generation;
    a.policy := s.policy;
    IF a.allowed AND q.mode = 'replay' THEN
        a.allowed := (ns.compensating_generation(s.run_id, s.generation)).run IS NULL;
    END IF;

    IF q.intent = 'claim' AND a.allowed THEN
        INSERT INTO ns.effects (
            run_id, root, workflow, node, consumer, name, key, state, seed, repeatable, transactional, remedy,
            instructions, made_in, seen_in, lap, item_key, batch, step_id, traceparent, arguments, holder, worker,
            holder_step, held_since, claimed_at
        ) VALUES (
            s.run_id, s.root, s.workflow, s.node, s.consumer, q.name, q.key, 'claimed',
            -- Derived, so that it survives a failover that loses the claim.
            left(encode(sha256(convert_to(
                json_build_array(s.run_id, s.created_at, s.node, q.name, q.key)::text, 'UTF8')), 'hex'), 32),
            q.repeatable, q.transactional, q.remedy, q.instructions, s.generation, s.generation, s.lap, q.item_key,
            q.batch, step, q.traceparent, given, q.holder, q.worker, step, ns.now(), ns.now()
        ) ON CONFLICT DO NOTHING RETURNING id, seed, round INTO a.id, a.seed, a.round;
        IF FOUND THEN
            a.granted := true;
            RETURN a;
        END IF;
    END IF;

    IF q.effect IS NULL THEN
        SELECT * INTO e FROM ns.effects WHERE run_id = s.run_id AND node = s.node AND name = q.name AND key = q.key;
    ELSE
        SELECT * INTO e FROM ns.effects
        WHERE id = q.effect AND coalesce(root, run_id) = coalesce(s.root, s.run_id) FOR UPDATE;
    END IF;

    IF e.holder = q.holder AND e.worker IS NOT NULL THEN
        a.granted := true;  -- the answer to this very request was lost
    ELSIF a.allowed AND e.version = q.version THEN
        a.granted := true;
        IF q.intent IN ('make', 'adopt', 'accept') THEN
            IF e.owed_run IS NOT NULL OR q.intent = 'make' AND e.redo_in IS DISTINCT FROM s.generation THEN
                e.made_in := s.generation;
            END IF;
            e.owed_run := NULL;
            e.owed_generation := NULL;
            e.seen_in := s.generation;
            e.lap := s.lap;
            e.item_key := q.item_key;
            e.batch := q.batch;
            e.step_id := step;
            e.traceparent := q.traceparent;
            e.repeatable := q.repeatable;
            e.transactional := q.transactional;
            e.remedy := q.remedy;
            e.instructions := q.instructions;
        END IF;
        CASE q.intent
        WHEN 'make' THEN
            e.state := 'claimed';
            e.arguments := given;
            e.claimed_at := ns.now();
            SELECT INTO e.result, e.made_at, e.new_arguments, e.differing_arguments, e.kept_arguments
                NULL, NULL, NULL, NULL, NULL;
        WHEN 'again' THEN
            e.state := CASE WHEN e.new_arguments IS NULL THEN 'claimed' ELSE 'updating' END;
        WHEN 'update' THEN
            e.state := 'updating';
            e.new_arguments := given;
            e.repeatable := q.repeatable;
            e.transactional := q.transactional;
        WHEN 'undo', 'manual' THEN
            e.state := CASE q.intent WHEN 'undo' THEN 'undoing' ELSE 'manual' END;
            e.needs_person_since := CASE q.intent WHEN 'manual' THEN ns.now() END;
            e.worker := NULL;
            e.error := coalesce(q.error, e.error);
            e.kept_arguments := given;  -- counts only if a person then keeps it
            e.redo_in := CASE WHEN s.node NOT LIKE '@%' THEN s.generation END;
        WHEN 'adopt' THEN
            e.state := 'made';
        WHEN 'accept' THEN
            e.state := 'made';
            e.kept_arguments := given;
        WHEN 'differ' THEN
            e.differing_arguments := given;
        WHEN 'keep' THEN
            e.state := 'kept';
        WHEN 'release' THEN
            e := ns.effect_after(e, CASE WHEN e.new_arguments IS NULL THEN 'make' ELSE 'update' END, 'failed', NULL);
        WHEN 'escalate' THEN
            e.state := 'in_doubt';
            e.worker := NULL;
            e.error := coalesce(q.error, e.error);
            e.needs_person_since := coalesce(e.needs_person_since, ns.now());
        END CASE;
        IF q.intent IN ('make', 'again', 'update', 'undo') THEN
            e.holder := q.holder;
            e.worker := q.worker;
            e.holder_step := step;
            e.held_since := ns.now();
        END IF;
        PERFORM ns.save_effect(e);
        e.version := e.version + 1;
    END IF;

    RETURN (
        a.granted, a.allowed, a.generation, a.policy,
        CASE WHEN e.worker IS NULL THEN NULL WHEN ns.effect_is_held(e) THEN ns.now() - e.held_since END,
        e.batch && q.batch, e.id, e.version, e.state, e.seed, e.round, e.repeatable, e.transactional, e.instructions,
        e.seen_in, e.lap, e.item_key::text, e.batch IS NOT NULL, e.owed_run IS NOT NULL,
        e.needs_person_since IS NOT NULL, e.arguments, e.result, e.new_arguments, e.kept_arguments
    )::ns.effect_answer;
END $$;

-- Plans are cached while the tables are still small, and must stay good as they grow.
CREATE FUNCTION ns.change_effects(requests json) RETURNS SETOF ns.effect_answer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    q ns.effect_request;
    completion ns.effect_answer;
BEGIN
    FOR q IN SELECT * FROM json_populate_recordset(NULL::ns.effect_request, requests) LOOP
        IF q.intent IN ('done', 'failed', 'doubt') THEN
            completion.granted := ns.complete_effect(q);
            RETURN NEXT completion;
        ELSE
            RETURN NEXT ns.claim_effect(q);
        END IF;
    END LOOP;
END $$;

-- For a worker that has ended the process in which a step was running.
CREATE FUNCTION ns.abandon_effects(step text, worker_id text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE ns.effects SET worker = NULL, version = version + 1
    WHERE state IN ('claimed', 'updating', 'undoing') AND holder_step = step AND worker = worker_id
$$;

-- Marks what a generation that ends with undo has to undo.
CREATE FUNCTION ns.begin_compensation(run text, generation int) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE ns.effects SET owed_run = run, owed_generation = generation, version = version + 1
    WHERE id IN (SELECT ns.effects_to_undo(run, generation))
      AND (owed_run, owed_generation) IS DISTINCT FROM (run, generation)
      AND EXISTS (SELECT FROM ns.generations g
                  WHERE g.run_id = run AND g.number = generation AND g.ending IS NOT NULL AND g.undo)
$$;

-- For the orchestrator and for people.

CREATE FUNCTION ns.undoable(run_ids text[]) RETURNS SETOF text LANGUAGE sql STABLE SET jit = off AS $$
    SELECT r.id FROM ns.runs r
    WHERE r.id = ANY (run_ids) AND EXISTS (SELECT FROM ns.effects_to_undo(r.id, r.generation))
$$;

CREATE VIEW ns.late_effects AS
SELECT g.run_id, g.number AS generation
FROM (SELECT DISTINCT owed_run, owed_generation FROM ns.effects
      WHERE owed_run IS NOT NULL
        AND (state IN ('made', 'undoing') OR state = 'in_doubt' AND needs_person_since IS NULL)) owed
JOIN ns.generations g ON g.run_id = owed.owed_run AND g.number = owed.owed_generation
WHERE g.ended_at IS NOT NULL;

-- What can be called again is left out for as long as its run may still do so.
CREATE VIEW ns.effects_to_triage AS
SELECT e.id, e.run_id, e.root, e.workflow, e.node, e.consumer, e.name, e.key,
       CASE WHEN e.state IN ('manual', 'undoing') THEN 'manual' ELSE 'in_doubt' END AS state,
       coalesce(e.needs_person_since, e.held_since) AS since,
       CASE WHEN e.state IN ('manual', 'undoing')
            THEN format('%s Then: fanfold effects resolve %s undone (or kept, to leave it)',
                        regexp_replace(coalesce(e.instructions, 'Undo it by hand'), '([^.!?])$', '\1.'), e.id)
            ELSE format('Find out whether it was %s. Then: fanfold effects resolve %s made (or not_made)',
                        CASE WHEN e.new_arguments IS NULL THEN 'made' ELSE 'updated' END, e.id)
       END AS what_to_do,
       e.error
FROM ns.effects e
WHERE e.state IN ('claimed', 'in_doubt', 'updating', 'undoing', 'manual')
  AND (e.needs_person_since IS NOT NULL
       OR NOT ns.effect_is_held(e)
          AND (NOT e.repeatable AND e.state <> 'undoing'
               OR (NOT e.transactional OR e.state = 'undoing') AND e.owed_run IS NULL
                  AND EXISTS (SELECT FROM ns.runs r WHERE r.id = e.run_id AND r.ended_at IS NOT NULL)));

-- A run counts if it, or a run in its tree, has such an effect.
CREATE FUNCTION ns.effects_pending(run_ids text[]) RETURNS SETOF text LANGUAGE sql AS $$
    SELECT id FROM unnest(run_ids) id
    INTERSECT
    SELECT unnest(ARRAY[e.run_id, e.root]) FROM ns.effects e
    WHERE (e.run_id = ANY (run_ids) OR e.root = ANY (run_ids))
      AND (e.owed_run IS NOT NULL OR e.state IN ('in_doubt', 'undoing', 'manual')
           OR e.state IN ('claimed', 'updating') AND NOT e.transactional)
$$;

-- Returns null, or why it is refused. It runs with its caller's rights, which a worker's are not enough for.
CREATE FUNCTION ns.resolve_effect(effect bigint, run text, verdict text, result bytea, who text, why text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    e ns.effects;
BEGIN
    SELECT * INTO e FROM ns.effects WHERE id = effect AND run IN (run_id, root) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN format('Run %L has no effect %s. See: fanfold effects list', run, effect);
    ELSIF ns.effect_is_held(e) THEN
        RETURN format('Effect %s is under way in worker %s. Wait for it to end, or stop that worker.', effect, e.worker);
    ELSIF e.state IN ('claimed', 'updating', 'in_doubt') THEN
        IF verdict NOT IN ('made', 'not_made') THEN
            RETURN format('Effect %s is in doubt. Resolve it as made or not_made.', effect);
        END IF;
        e := ns.effect_after(e, CASE WHEN e.new_arguments IS NULL THEN 'make' ELSE 'update' END,
                             CASE verdict WHEN 'made' THEN 'done' ELSE 'failed' END, result);
    ELSIF e.state IN ('manual', 'undoing') THEN
        IF verdict NOT IN ('undone', 'kept') THEN
            RETURN format('Effect %s is waiting to be undone. Resolve it as undone or kept.', effect);
        END IF;
        e := ns.effect_after(e, 'undo', CASE verdict WHEN 'undone' THEN 'done' ELSE 'failed' END, NULL);
        e.state := verdict;
    ELSIF e.state IN ('made', 'kept') AND verdict = 'made' AND result IS DISTINCT FROM e.result AND result IS NOT NULL THEN
        e.result := result;
    ELSE
        RETURN format('Effect %s needs no decision: it is %s. If its run is still blocked, use fanfold resume.',
                      effect, replace(e.state, '_', ' '));
    END IF;
    e.resolved_by := who;
    e.why := why;
    PERFORM ns.save_effect(e);
    RETURN NULL;
END $$;
