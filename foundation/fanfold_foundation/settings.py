"""Settings, from `FANFOLD_*` environment variables."""

import difflib
import os
import re
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from fanfold_foundation.object_stores import checked_place
from fanfold_schemas.durations import seconds
from fanfold_schemas.errors import FanfoldError

_PREFIXES = {"librdkafka": "FANFOLD_KAFKA_", "registry_properties": "FANFOLD_SCHEMA_REGISTRY_"}
"""For each setting that holds a client's properties: how the names of their variables begin."""


def _seconds(value: Any) -> float:
    try:
        return seconds(value)
    except FanfoldError as error:
        raise ValueError(str(error)) from None


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


def _without_login(servers: str) -> str:
    if "@" in servers or "=" in servers:
        raise ValueError(
            "Write it as HOST:PORT,HOST:PORT. A login goes in FANFOLD_KAFKA_SASL_USERNAME and "
            "FANFOLD_KAFKA_SASL_PASSWORD."
        )
    return servers


def _registry_urls(urls: str) -> str:
    if not all(re.fullmatch(r"https?://[^\s@?#]+", url.strip()) for url in urls.split(",")):
        raise ValueError(
            "Write it as https://HOST:PORT. A login goes in FANFOLD_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO, as "
            "USER:PASSWORD."
        )
    return urls


def _namespace(name: str) -> str:
    if not re.fullmatch(r"(?!pg_)[a-z][a-z0-9_]{0,39}", name):
        raise ValueError("Use up to 40 small letters, digits and underscores. Begin with a letter, but not with pg_.")
    return name


def _places(places: str) -> str:
    return ",".join(checked_place(place) for place in places.split(",") if place.strip())


def _properties(setting: str) -> dict[str, SecretStr]:
    prefix = _PREFIXES[setting]
    return {
        name.removeprefix(prefix).lower().replace("_", "."): SecretStr(value)
        for name, value in os.environ.items()
        if name.startswith(prefix)
    }


class Settings(BaseSettings):
    """Which servers to use, and how. A setting that is not given is read from the variable `FANFOLD_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix="FANFOLD_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    kafka: Annotated[str, AfterValidator(_without_login)] | None = None
    """Kafka's bootstrap servers, as `HOST:PORT,HOST:PORT`."""
    librdkafka: dict[str, SecretStr] = Field(default_factory=partial(_properties, "librdkafka"))
    """Further Kafka properties. `FANFOLD_KAFKA_SASL_USERNAME` sets `sasl.username`, and so on."""
    schema_registry: Annotated[str, AfterValidator(_registry_urls)] | None = None
    """The URL of a Schema Registry, or several with commas between them."""
    registry_properties: dict[str, SecretStr] = Field(default_factory=partial(_properties, "registry_properties"))
    """Its client's properties. `FANFOLD_SCHEMA_REGISTRY_SSL_CA_LOCATION` sets `ssl.ca.location`, and so on."""
    database_url: SecretStr | None = None
    """The URL of Postgres, as `postgresql://USER:PASSWORD@HOST:5432/DATABASE`."""
    orchestrator_database_url: SecretStr | None = None
    """The URL that the orchestrator uses in place of `database_url`."""
    worker_database_url: SecretStr | None = None
    """The URL that workers, the console and clients use in place of `database_url`."""
    namespace: Annotated[str, AfterValidator(_namespace)] = "fanfold"
    """The Postgres schema, and the prefix of topics and groups."""

    storage: Annotated[str, AfterValidator(checked_place)] | None = None
    """Where stored files, large values and large model requests go: a folder, or a URL such as `s3://BUCKET/PATH`."""
    allowed_files: Annotated[str, AfterValidator(_places)] | None = None
    """The folders and buckets, with commas between them, that a `File` from outside the app may name."""

    owner: str | None = None
    """Who answers for the orchestrator's dead letters."""
    respond_within: Seconds | None = None
    """How soon that owner must deal with one."""

    partitions: Annotated[int, Field(ge=1, le=10_000)] = 8
    """How many partitions a new topic has."""
    replication: Annotated[int, Field(ge=1)] | None = None
    """How many replicas a new topic has. By default 3, or the number of brokers if there are fewer."""
    topic_retention: Seconds = 30 * 86400.0
    """How long a new topic keeps its records."""
    schedules: bool = True
    """Whether this worker registers schedules, and this orchestrator fires them."""

    worker_timeout: Seconds = 10.0
    """A worker that is silent for this long is dead."""
    drain_timeout: Seconds = 30.0
    """How long a stopping worker lets running handlers finish."""
    older_versions: str = ""
    """The versions, with commas between them, for whose runs this worker is kept. It then serves no newer run."""
    health_host: str = "127.0.0.1"
    """The address on which a service answers health checks."""
    health_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port on which a service answers health checks. By default it answers none."""

    def environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        variables = {
            variable_of(setting, name): value.get_secret_value()
            for setting in _PREFIXES
            for name, value in getattr(self, setting).items()
        }
        for name, value in self:
            if value is not None and name not in _PREFIXES:
                text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                variables[f"FANFOLD_{name.upper()}"] = text
        return variables


def variable_of(setting: str, name: str) -> str:
    """The variable that sets one property of `librdkafka` or `registry_properties`."""
    return f"{_PREFIXES[setting]}{name.upper().replace('.', '_')}"


def load_settings(**overrides: Any) -> Settings:
    _refuse_misspellings()
    try:
        return Settings(**overrides)
    except SettingsError:
        setting = next((name for name in _PREFIXES if f"FANFOLD_{name.upper()}" in os.environ), "librdkafka")
        advice = f"Unset FANFOLD_{setting.upper()}. Each property has a variable, {_PREFIXES[setting]}*."
        raise FanfoldError(advice) from None
    except ValidationError as error:
        problems = (
            f"FANFOLD_{str(problem['loc'][0]).upper()}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
            for problem in error.errors()
        )
        raise FanfoldError(f"Wrong settings. {' '.join(problems)}") from None


def _refuse_misspellings() -> None:
    """Refuse only names that are close to a setting's, because other programs make variables with our prefix too."""
    known = [name.upper() for name in Settings.model_fields]
    if "FANFOLD_SCHEMA_REGISTRY_URL" in os.environ:  # it would pass for a property, and leave the registry unset
        raise FanfoldError("FANFOLD_SCHEMA_REGISTRY_URL is not a setting. Did you mean FANFOLD_SCHEMA_REGISTRY?")
    for variable in os.environ:
        if variable.startswith("FANFOLD_") and not variable.startswith(tuple(_PREFIXES.values())):
            name = variable.removeprefix("FANFOLD_")
            if name not in known and (meant := difflib.get_close_matches(name, known, 1, cutoff=0.85)):
                raise FanfoldError(f"{variable} is not a setting. Did you mean FANFOLD_{meant[0]}?")
