-- Causes are stored as a code and fields, and columns get the field's own names.

ALTER TABLE ns.generations ADD standing_cause text, ADD ending_cause text;
ALTER TABLE ns.visits ADD cause text;
ALTER TABLE ns.items ADD cause text;
ALTER TABLE ns.letters ADD cause text;
ALTER TABLE ns.commands ADD cause text;

-- Earlier causes are only sentences. Those of a live generation are needed when its reason is next worked out.
UPDATE ns.generations SET
    halt = CASE WHEN halt IS NOT NULL THEN json_build_object('code', 'stated', 'text', halt)::text END,
    ending_cause = CASE WHEN ending IS NOT NULL
        THEN json_build_object('code', 'stated', 'text', split_part(reason, E'\n', 1))::text END
WHERE ended_at IS NULL AND (halt IS NOT NULL OR ending IS NOT NULL);

ALTER TABLE ns.visits RENAME press_on TO breaker_overridden;
ALTER TABLE ns.visits RENAME halted TO child_halted;
ALTER TABLE ns.visits RENAME chore TO bulk_action;
ALTER TABLE ns.visits RENAME chore_cursor TO bulk_cursor;
ALTER TABLE ns.items RENAME lane TO concurrency_key;
ALTER TABLE ns.items RENAME heard TO child_version;
ALTER TABLE ns.items RENAME leads TO leads_call;
ALTER TABLE ns.lane_wakeups RENAME TO concurrency_wakeups;
ALTER TABLE ns.concurrency_wakeups RENAME lane TO concurrency_key;

DROP FUNCTION ns.reason_to_keep;
CREATE FUNCTION ns.obstacle_to_deletion(run text, OUT obstacle text, OUT other_run text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    tree text[] := ARRAY(SELECT id FROM ns.runs WHERE root = run) || run;
BEGIN
    other_run := (SELECT root FROM ns.runs WHERE id = run);
    IF other_run IS NOT NULL THEN
        obstacle := 'is_child';
        RETURN;
    ELSIF ns.is_live(run) THEN
        obstacle := 'live';
        RETURN;
    END IF;
    SELECT child INTO other_run FROM unnest(tree) child WHERE child <> run AND ns.is_live(child) LIMIT 1;
    IF FOUND THEN
        obstacle := 'live_child';
    ELSIF (SELECT bool_or(closed_at IS NULL) FROM ns.letters WHERE run_id = ANY (tree)) THEN
        obstacle := 'open_letters';
    ELSIF EXISTS (SELECT FROM ns.effects_pending(ARRAY[run])) THEN
        obstacle := 'unsettled_effects';
    ELSE
        SELECT min(id) FILTER (WHERE ended_at IS NULL) INTO other_run FROM ns.runs
        WHERE delivery IS NOT NULL AND (delivery ->> 'cause') COLLATE "C" = ANY (tree);
        obstacle := CASE WHEN other_run IS NOT NULL THEN 'live_delivery' END;
    END IF;
END $$;
