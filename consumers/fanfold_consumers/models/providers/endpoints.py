"""Which POSTs run a model. One that is not known either way is counted as if it did."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

EndpointKind = Literal["model", "model_if_named", "unknown", "other"]
"""`model_if_named` is a path that other services use too. It is a model's if the request names one, or else unknown."""

_MODEL = re.compile(
    r"[/:](completions|embeddings|moderations|v1/responses|responses/compact|images/(generations|edits|variations)"
    r"|audio/(speech|transcriptions|translations)|invoke-with-response-stream|converse(-stream)?|(streamR|r)awPredict"
    r"|(streamG|g)enerateContent|embedContent|batchEmbedContents)/?$"
)
_MODEL_IF_NAMED = re.compile(
    r"[/:](messages|responses|decisions|interactions|complete|completion|invoke|predict|chat|generate|generation"
    r"|embed|rerank|classify|ocr)/?$"
)
_RESOURCE = r"(^|/v\d\w*|/openai)/"
# Batches, fine-tuning, videos, agents' sessions and threads' runs are not here: they are billed later, out of sight.
_OTHER = re.compile(
    rf"{_RESOURCE}(files|uploads|vector_stores)(/|$)|^/upload/|/api/(show|pull|push|copy)$"
    r"|[/:](count[-_]?[tT]okens|computeTokens|input_tokens|(de)?tokenize|token|generateAccessToken|cancel"
    r"|client_secrets|realtime/(transcription_)?sessions)/?$"
)
_OTHER_IN_AN_SDK = re.compile(
    rf"{_RESOURCE}(assistants|containers|conversations|environments|memory_stores|organizations?|projects/proj_\w+"
    r"|skills|threads(?!.*/runs)|user_profiles|vaults|webhook_endpoints|chat/completions)(/|$)"
)
_JOB = re.compile(r"/(?:responses|interactions)/([^/]+)(?:/cancel)?/?$")
_SELLERS = {
    re.compile(r"/model/.+/(invoke|converse)[\w-]*$"): "aws",
    re.compile(r"/decisions$"): "openai-decisions",
}


class DeclaredEndpoints(NamedTuple):
    """What a user has said of endpoints, which comes before what is known of them."""

    model: re.Pattern[str] | None = None
    other: re.Pattern[str] | None = None


def pattern_of(endings: Sequence[str]) -> re.Pattern[str] | None:
    """Matches an address that ends in one of `endings`, in which `*` stands for anything."""
    choices = (".*".join(map(re.escape, ending.rstrip("/").split("*"))) for ending in endings)
    return re.compile(f"(?:{'|'.join(choices)})/?$") if endings else None


def kind_of(origin: str, path: str, is_from_sdk: bool, declared: DeclaredEndpoints) -> EndpointKind:
    if declared.model and declared.model.search(origin + path):
        return "model"
    if declared.other and declared.other.search(origin + path):
        return "other"
    if _MODEL.search(path):
        return "model"
    if _OTHER.search(path) or (is_from_sdk and _OTHER_IN_AN_SDK.search(path)):
        return "other"
    return "model_if_named" if _MODEL_IF_NAMED.search(path) else "unknown"


def polled_job(path: str) -> str | None:
    """The id of the background call that a request to `path` asks about, if it does."""
    return found[1] if (found := _JOB.search(path)) else None


def seller_of(path: str) -> str | None:
    """The provider, by its name in genai-prices, if the path alone shows that it has a price list of its own."""
    return next((seller for pattern, seller in _SELLERS.items() if pattern.search(path)), None)
