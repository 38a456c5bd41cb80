"""Reads what an answer says that it used. genai-prices knows each provider's fields."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fanfold_consumers.models.prices import BATCH_TERMS, Terms, TokenUsage, providers_for

if TYPE_CHECKING:
    from genai_prices.types import UsageExtractor

Fields = Mapping[str, Any]

_MOST = 2**40
_PLAIN = frozenset(["prompt_tokens", "completion_tokens", "total_tokens"])
# By a field that only such an answer has: the API's flavor, and the provider that defined it.
_DIALECTS = {
    "usageMetadata": ("default", "google"),
    "usage.completion_tokens": ("chat", "openai"),
    "usage.prompt_tokens": ("embeddings", "openai"),
    "usage.cache_read_input_tokens": ("anthropic", "anthropic"),
    "usage.cache_creation_input_tokens": ("anthropic", "anthropic"),
    "usage.server_tool_use": ("anthropic", "anthropic"),
    "usage.input_tokens_details.image_tokens": ("images", "openai"),
    "usage.input_tokens": ("responses", "openai"),
    "usage.inputTokens": ("default", "aws"),
    "usage.total_input_tokens": ("decisions", "google"),
    "usage.billed_units": ("default", "cohere"),
    "usage_info.pages_processed": ("ocr", "mistral"),
}
# Those that it lacks: where the counts are, and their names for input and for output.
_SMALL_DIALECTS = (
    ("usage", "prompt_tokens", "completion_tokens"),
    ("usage", "input_tokens", "output_tokens"),
    ("", "prompt_eval_count", "eval_count"),  # Ollama
    ("", "tokens_evaluated", "tokens_predicted"),  # llama.cpp
    ("amazon-bedrock-invocationMetrics", "inputTokenCount", "outputTokenCount"),
    ("meta.billed_units", "input_tokens", "output_tokens"),  # Cohere
    ("usage", "total_tokens", ""),  # rerankers
)
_BILLED_TOOLS = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}
_TIERS = {"on_demand_flex": "flex", "on_demand_priority": "priority"} | {
    tier: tier for tier in ("flex", "priority", "fast", "ultrafast")
}
_TERM_FIELDS = frozenset(["service_tier", "serviceTier", "trafficType", "speed"])

USAGE_FIELDS = frozenset(
    [
        *(path.partition(".")[0] for path in _DIALECTS),
        *(name for root, *counts in _SMALL_DIALECTS for name in ([root.partition(".")[0]] if root else counts)),
        *("model", "modelVersion", "output", "service_tier", "serviceTier"),
    ]
)
"""The fields of an answer that are read here."""


class Bill(NamedTuple):
    usage: TokenUsage
    terms: Terms | None = None
    """None if the answer does not say, so that those of the request apply."""
    parts: tuple[tuple[str, TokenUsage], ...] = ()
    """If the call ran models several times: each one's name, if given, and its share of `usage`."""


def read_model(fields: Fields) -> str:
    model = fields.get("model") or fields.get("modelVersion")
    return model if isinstance(model, str) else ""


def read_bill(fields: Fields, model: str, url: str) -> Bill | None:
    """None if the answer reports no usage."""
    usage = fields.get("usage")
    if not (counted := _plain_usage(usage) or _extracted(fields, model, url)):
        return None
    stating = [
        holder
        for holder in (fields, usage, fields.get("usageMetadata"))
        if isinstance(holder, dict) and not _TERM_FIELDS.isdisjoint(holder)
    ]
    terms = tuple(term for holder in stating for term in terms_of(holder)) if stating else None
    if isinstance(usage, dict) and usage.get("iterations") and (parts := tuple(_iterations(usage, model, url))):
        inputs, outputs, _ = zip(*(part for _, part in parts), strict=True)
        return Bill(TokenUsage(sum(inputs), sum(outputs)), terms, parts)
    if isinstance(output := fields.get("output"), list):
        kinds = [item.get("type") for item in output if isinstance(item, dict)]
        tools = {unit: kinds.count(kind) for kind, unit in _BILLED_TOOLS.items() if kind in kinds}
        counted = counted._replace(details={**tools, **counted.details})
    return Bill(counted, terms)


def terms_of(fields: Fields) -> Terms:
    """What a request asks for, or an answer reports, that has prices of its own."""
    if _TERM_FIELDS.isdisjoint(fields):
        return ()
    named = fields.get("service_tier") or fields.get("serviceTier") or fields.get("trafficType")
    tier = str(named.get("type") if isinstance(named, dict) else named).lower()
    terms: Terms = (("service_tier", _TIERS[tier]),) if tier in _TIERS else ()
    terms += BATCH_TERMS if tier == "batch" else ()
    return terms + ((("speed", "fast"),) if fields.get("speed") == "fast" else ())


def _plain_usage(usage: object) -> TokenUsage | None:
    """The commonest answer counts its input and its output, and has only zeros beside them."""
    if not isinstance(usage, dict):
        return None
    read, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not (type(read) is type(written) is int and 0 < read < _MOST and 0 <= written < _MOST):
        return None
    for name in usage.keys() - _PLAIN:
        if any(value.values()) if isinstance(value := usage[name], dict) else value:
            return None
    return TokenUsage(read, written) if usage.get("total_tokens", read + written) == read + written else None


def _iterations(usage: Fields, model: str, url: str) -> Iterator[tuple[str, TokenUsage]]:
    """Anthropic leaves compaction and advisors out of its totals. Server tools' fees are only in the totals."""
    fees = {"server_tool_use": usage.get("server_tool_use")}
    for iteration in usage["iterations"] if isinstance(usage["iterations"], list) else ():
        if isinstance(iteration, dict) and (counted := _extracted({"usage": iteration | fees}, model, url)):
            yield read_model(iteration), counted
            fees = {}


def _extracted(fields: Fields, model: str, url: str) -> TokenUsage | None:
    counts = next(filter(None, _readings(fields, model, url)), None)
    if counts is None:
        return None
    read, written = int(counts.pop("input_tokens", 0)), int(counts.pop("output_tokens", 0))
    # xAI and Google leave reasoning out of `completion_tokens`, and a gateway may have put it back. The total tells.
    total = _count(_at(fields, "usage.total_tokens"))
    stated = _count(_at(fields, "usage.completion_tokens") or _at(fields, "usage.total_output_tokens"))
    if read and total >= read + stated and (stated or total > read + written):
        written = total - read
    written = max(written, int(counts.get("output_reasoning_tokens", 0)))
    return TokenUsage(read, written, counts)


def _readings(fields: Fields, model: str, url: str) -> Iterator[dict[str, float]]:
    """By each dialect that may fit, the counts that are not zero. So a server that says 0 has not counted."""
    for marker, dialect in _DIALECTS.items():
        if _at(fields, marker) is not None:
            for extractor in _extractors(*dialect, model, url):
                try:
                    counts = vars(extractor.extract(fields)[1])
                except ValueError:
                    continue
                yield {name: count for name, count in counts.items() if 0 < count < _MOST}
    for root, *names in _SMALL_DIALECTS:
        if isinstance(holder := _at(fields, root) if root else fields, Mapping):
            pairs = zip(("input_tokens", "output_tokens"), (_count(holder.get(name)) for name in names), strict=True)
            yield {name: count for name, count in pairs if count}
    if seconds := _count(_at(fields, "usage.seconds")):
        yield {"audio_seconds": seconds, "input_audio_seconds": seconds}


@lru_cache(maxsize=1024)
def _extractors(flavor: str, definer: str, model: str, url: str) -> list["UsageExtractor"]:
    """The provider's own, if it has its way of speaking this dialect, and then the original."""
    own = [] if flavor == "default" else [provider.id for provider in providers_for(model, url)[:1]]
    original = (definer, "default" if flavor == definer else flavor)
    return [
        _all_extractors()[name] for name in (*((each, flavor) for each in own), original) if name in _all_extractors()
    ]


@cache
def _all_extractors() -> dict[tuple[str, str], "UsageExtractor"]:
    from genai_prices.data_snapshot import get_snapshot

    providers = get_snapshot().providers
    return {(provider.id, each.api_flavor): each for provider in providers for each in provider.extractors or ()}


def _at(fields: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(fields, dict):
            return None
        fields = fields.get(name)
    return fields


def _count(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < _MOST else 0
