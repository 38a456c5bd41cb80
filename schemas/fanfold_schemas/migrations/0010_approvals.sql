-- An answer stands only for what was shown, and an open wait carries over to a rerun that asks the same.

ALTER TABLE ns.visits
    ADD ordering text NOT NULL DEFAULT '',
    ADD corrected int NOT NULL DEFAULT 0,
    ADD timer boolean NOT NULL DEFAULT false,
    ADD deadline float8;

UPDATE ns.visits v SET deadline = i.due_at FROM ns.items i
WHERE v.kind = 'wait' AND v.state = 'open' AND i.visit = v.id AND i.state = 'waiting';

-- A schema may hold an escaped NUL, which Postgres cannot read as JSON.
UPDATE ns.visits v SET timer = true
FROM ns.generations g JOIN ns.graphs ON hash = g.graph,
     jsonb_array_elements(replace(convert_from(spec, 'UTF8'), '\u0000', '\u0020')::jsonb -> 'nodes') declared
WHERE v.kind = 'wait' AND (g.run_id, g.number) = (v.run_id, v.generation)
  AND declared ->> 'name' = v.node AND NOT declared ? 'output_schema';

-- The id that a sender gave a signal was the id of its command. Now the wait keeps it.
CREATE FUNCTION ns.with_keys(run text, signals jsonb) RETURNS jsonb LANGUAGE sql AS $$
    WITH kept AS (
        SELECT signal, place, signal ->> 'by' AS sender, (signal ->> 'at')::float8 AS at,
               row_number() OVER (PARTITION BY signal ->> 'by', signal ->> 'at' ORDER BY place) AS turn
        FROM jsonb_array_elements(signals) WITH ORDINALITY each (signal, place)
    ), sent AS (
        SELECT id, sender, at, row_number() OVER (PARTITION BY sender, at ORDER BY id) AS turn FROM ns.commands
        WHERE run_id = run AND kind = 'signal' AND refusal IS NULL AND id LIKE 'signal:%'
    )
    SELECT jsonb_agg(signal || jsonb_strip_nulls(jsonb_build_object('key', sent.id)) ORDER BY place)
    FROM kept LEFT JOIN sent USING (sender, at, turn)
$$;
UPDATE ns.visits SET signals = ns.with_keys(run_id, signals) WHERE signals -> 0 IS NOT NULL;
UPDATE ns.generations SET early = ns.with_keys(run_id, early) WHERE early -> 0 IS NOT NULL;
DROP FUNCTION ns.with_keys;

-- Commands that came before their run. Each is applied when the run starts, or refused once it is known not to be coming.
CREATE TABLE ns.deferred_commands (
    id text COLLATE "C" PRIMARY KEY,
    place bigint GENERATED ALWAYS AS IDENTITY,  -- the order of arrival
    run_id text COLLATE "C" NOT NULL,
    step_id text NOT NULL,
    traceparent text NOT NULL,
    origin text NOT NULL,
    record bytea NOT NULL,   -- as it came, for its dead letter
    command bytea NOT NULL,  -- in its envelope
    awaited boolean NOT NULL,
    at float8 NOT NULL
);
CREATE INDEX ON ns.deferred_commands (run_id);
