"""The local Kafka and Postgres."""

import shlex

from fanfold.cli.options import Json
from fanfold.cli.terminal import write, write_facts, write_json
from fanfold.local import LocalServers


def start(*, json: Json = False) -> None:
    LocalServers().start()
    status(json=json)


def stop(*, json: Json = False) -> None:
    LocalServers().stop()
    status(json=json)


def status(*, json: Json = False) -> None:
    found = LocalServers().status()
    if json:
        return write_json(found)
    home = found.pop("home")
    states = {
        name: f"up on {it['address']}, pid {it['pid']}" if it["running"] else "down" for name, it in found.items()
    }
    return write_facts(states | {"home": home})


def env(*, json: Json = False) -> None:
    servers = LocalServers()
    variables = servers.start().env()
    if servers.kafka.login():
        variables["KCAT_CONFIG"] = str(servers.kafka.client_properties)
    if json:
        return write_json(variables)
    return write("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
