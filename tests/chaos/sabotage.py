"""Takes one safeguard out of Fanfold, to show that the checker notices."""

import os

CAUGHT_AS = {"fencing": "stale", "outbox": "lost", "ledger": "repeated", "routing": "wrong"}

SQL = {
    "outbox": """
        CREATE FUNCTION ns.forget() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER forget BEFORE INSERT ON ns.outbox FOR EACH ROW EXECUTE FUNCTION ns.forget()""",
    "ledger": "ALTER TABLE ns.effects DROP CONSTRAINT effects_run_id_node_name_key_key",
}


def _weaken_routing():
    """Without it, any worker's code is taken to fit any version."""
    if os.environ["CHAOS_WITHOUT"] == "routing":
        from fanfold_schemas import routing

        routing.obstacle = lambda *_: None


def weaken_worker():
    """Without fencing, it lets superseded steps go on."""
    _weaken_routing()
    if os.environ["CHAOS_WITHOUT"] == "fencing":
        from fanfold_consumers.worker import claims

        claims.superseded = lambda _session, _steps: set()


def weaken_orchestrator():
    """Without fencing, it takes the result of any attempt for that of the current one."""
    _weaken_routing()
    if os.environ["CHAOS_WITHOUT"] != "fencing":
        return
    from fanfold_orchestrator.core.rules import results

    apply_result = results.apply_result

    def unfenced(world, message):
        for position, step in enumerate(message.steps):
            if found := world.locate(message.ids.run_id, step):
                message.steps[position] = (*step[:2], found[1].attempt)
        apply_result(world, message)

    results.apply_result = unfenced
