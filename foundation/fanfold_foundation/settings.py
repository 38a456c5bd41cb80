"""Settings, from `FANFOLD_*` environment variables."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from fanfold_schemas.durations import seconds
from fanfold_schemas.errors import FanfoldError

_KAFKA_PREFIX = "FANFOLD_KAFKA_"


def _seconds(value: Any) -> float:
    try:
        return seconds(value)
    except FanfoldError as error:
        raise ValueError(str(error)) from None


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


def _kafka_properties() -> dict[str, SecretStr]:
    return {
        name.removeprefix(_KAFKA_PREFIX).lower().replace("_", "."): SecretStr(value)
        for name, value in os.environ.items()
        if name.startswith(_KAFKA_PREFIX)
    }


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FANFOLD_", env_ignore_empty=True, frozen=True)

    kafka: str | None = None
    """Bootstrap servers."""
    librdkafka: dict[str, SecretStr] = Field(default_factory=_kafka_properties)
    """`FANFOLD_KAFKA_SASL_USERNAME` sets `sasl.username`, and so on."""
    database_url: SecretStr | None = None
    orchestrator_database_url: SecretStr | None = None
    worker_database_url: SecretStr | None = None
    namespace: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")] = "fanfold"

    owner: str | None = None
    """Of the orchestrator's DLQ."""
    respond_within: Seconds | None = None

    partitions: Annotated[int, Field(ge=1)] = 6
    replication: Annotated[int, Field(ge=1)] | None = None
    """By default 3, or the number of brokers if there are fewer."""
    topic_retention: Seconds = 30 * 86400.0
    schedules: bool = True
    """Whether this worker registers schedules, and this orchestrator fires them."""

    worker_timeout: Seconds = 10.0
    """A worker that is silent for this long is dead."""
    drain_timeout: Seconds = 30.0
    """How long a stopping worker lets running handlers finish."""
    health_host: str = "127.0.0.1"
    health_port: int | None = None

    def environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        variables = {
            f"{_KAFKA_PREFIX}{name.upper().replace('.', '_')}": value.get_secret_value()
            for name, value in self.librdkafka.items()
        }
        for name, value in self:
            if value is not None and name != "librdkafka":
                text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                variables[f"FANFOLD_{name.upper()}"] = text
        return variables


def load_settings(**overrides: Any) -> Settings:
    try:
        return Settings(**overrides)
    except ValidationError as error:
        problems = (f"FANFOLD_{str(problem['loc'][0]).upper()}: {problem['msg']}" for problem in error.errors())
        raise FanfoldError(f"Wrong settings. {' '.join(problems)}") from None
