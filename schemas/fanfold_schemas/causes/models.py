"""Why a model call was not made."""
