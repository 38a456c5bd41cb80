"""A small local model that gives each text the category whose name is nearest in meaning."""

from functools import lru_cache

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


def _fetch(file: str) -> str:
    cached = try_to_load_from_cache(MODEL, file)
    return cached if isinstance(cached, str) else hf_hub_download(MODEL, file)


class Classifier:
    """Texts are embedded `group` at a time, shortest first, so that little time goes on padding."""

    def __init__(self, threads: int = 1, group: int = 8) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(_fetch("onnx/model.onnx"), options)
        self._tokenizer = Tokenizer.from_file(_fetch("tokenizer.json"))
        self._tokenizer.no_padding()
        self._group = group
        self._embed_names = lru_cache(16)(lambda names: self.embed([name.replace("_", " ") for name in names])[0])

    def nearest(self, texts: list[str], categories: list[str]) -> tuple[list[tuple[str, float]], int]:
        """Each text's category with its cosine similarity, and the number of tokens read."""
        vectors, tokens = self.embed(texts)
        similarities = np.einsum("td,cd->tc", vectors, self._embed_names(tuple(categories)))
        return [(categories[row.argmax()], float(row.max())) for row in similarities], tokens

    def embed(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """A unit vector for each text, and the number of tokens read."""
        encoded = [self._tokenizer.encode(text).ids for text in texts]
        order = np.argsort([len(ids) for ids in encoded], kind="stable")
        groups = (order[start : start + self._group] for start in range(0, len(order), self._group))
        vectors = np.concatenate([self._pooled([encoded[index] for index in group]) for group in groups])
        return vectors[order.argsort()], sum(map(len, encoded))

    def _pooled(self, encoded: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(ids) for ids in encoded])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(encoded)
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        summed = (self._session.run(None, feed)[0] * mask[..., None]).sum(axis=1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)
