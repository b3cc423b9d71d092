"""A pretrained sentence encoder: an ONNX network and its tokenizer, in the layout of sentence-transformers.

The driver copies its files into the workdir, so no other host and no later night needs the hub.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from types import ModuleType

import numpy as np
import pyarrow as pa

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.job.section import HUB_NAME
from shardsage.runtime.environment import with_variables
from shardsage.runtime.threads import MAX_THREADS
from shardsage.storage.records import digest
from shardsage.storage.workdir import Workdir
from shardsage.store.native import Array

_FILES = {  # where each may lie
    "network": ("onnx/model.onnx", "model.onnx"),
    "tokenizer": ("tokenizer.json",),
    "pooling": ("1_Pooling/config.json",),
}
_MAX_TOKENS, _MAX_CHARACTERS = 256, 4096
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 8192, 2048


@dataclass(frozen=True)
class Pretrained:
    """An encoder's copy in a workdir."""

    folder: str  # named after the files' checksum

    @staticmethod
    def fetch(name: str, workdir: Workdir) -> "Pretrained":
        """`name` is the job's `text_encoder`."""
        files = _files_in(_downloaded(name) if HUB_NAME.fullmatch(name) else name, name)
        copy = Pretrained(f"{workdir.text}/{_checksum(files)}")
        if not copy.is_whole:
            for role, url in files.items():
                storage.write_bytes(copy.url(role), storage.read_bytes(url))
        return copy

    @property
    def checksum(self) -> str:
        return os.path.basename(self.folder)

    def url(self, role: str) -> str:
        return f"{self.folder}/{digest(role)}"

    @property
    def is_whole(self) -> bool:
        files = {role: self.url(role) for role in _FILES if storage.exists(self.url(role))}
        return _checksum(files) == self.checksum

    @property
    def width(self) -> int:
        return _network(self).width

    def embed(self, texts: pa.Array) -> Array:
        """float16 [texts, width], of unit length. A text's vector does not depend on the others."""
        network = _network(self)
        out = np.empty((len(texts), network.width), np.float16)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for rows, tokens in network.batches(texts[start : start + _TEXTS_AT_ONCE].to_pylist()):
                out[start + rows] = network.run(tokens)
        return out


def identity_of(name: str) -> str:
    """For digests: a folder counts by its contents, so it may move, and a change in it makes a model stale."""
    return name if HUB_NAME.fullmatch(name) else _checksum(_files_in(name, name))


def _checksum(files: dict[str, str]) -> str:
    return digest({role: storage.checksum(storage.local_copy(url)) for role, url in files.items()})


def _files_in(folder: str, name: str) -> dict[str, str]:
    files = {}
    for role, paths in _FILES.items():
        if found := [url for path in paths if storage.exists(url := f"{folder}/{path}")]:
            files[role] = found[0]
        elif role != "pooling":
            raise JobError(
                f"text_encoder: {name} has no {' or '.join(paths)}. Name a sentence encoder that was "
                "exported to ONNX, such as Xenova/all-MiniLM-L6-v2, or a folder with its files."
            )
    return files


def _library(name: str) -> ModuleType:
    try:
        with with_variables({"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}):
            return import_module(name)
    except ImportError:
        raise JobError(f"text_encoder needs {name} on every host: pip install 'shardsage[text]'.") from None


def _downloaded(name: str) -> str:
    hub, (repository, _, revision) = _library("huggingface_hub"), name.partition("@")
    progress.say(f"Fetching the text encoder {name}")
    wanted = [path for paths in _FILES.values() for path in paths]
    try:
        return str(hub.snapshot_download(repository, revision=revision or None, allow_patterns=wanted))
    except Exception as error:  # the hub's, its HTTP client's and the system's have no other common base
        raise JobError(
            f"text_encoder: {name} is no folder beside the job file, and Hugging Face does not give it "
            f"({str(error).strip().splitlines()[0]}). Check the name, or download it and name the folder."
        ) from None


class _Network:
    def __init__(self, files: Pretrained) -> None:
        import joblib

        runtime, tokenizers = _library("onnxruntime"), _library("tokenizers")
        options = runtime.SessionOptions()
        threads = os.environ.get("OMP_NUM_THREADS", "")  # Ray sets it to a task's CPUs
        options.intra_op_num_threads = min(
            int(threads) if threads.isdecimal() else joblib.cpu_count(), MAX_THREADS
        )
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        pooling = storage.read_bytes(url) if storage.exists(url := files.url("pooling")) else b"{}"
        paths = {role: storage.local_copy(files.url(role)) for role in ("network", "tokenizer")}
        try:
            self._session = runtime.InferenceSession(paths["network"], options, ["CPUExecutionProvider"])
            tokenizer = tokenizers.Tokenizer.from_file(paths["tokenizer"])
            own = tokenizer.truncation.max_length if tokenizer.truncation else _MAX_TOKENS
            tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(min(own, _MAX_TOKENS)), None
            self._tokenizer = tokenizer.compile()
            self._first_token = json.loads(pooling).get("pooling_mode_cls_token", False)
            self.width: int = self.run(next(self.batches(["a"]))[1]).shape[1]
        except Exception as error:  # both libraries raise bare ones
            raise JobError(
                f"text_encoder cannot be run: {error}. It has to be one ONNX file that takes input_ids and "
                "gives a vector for each token or text."
            ) from None

    def batches(self, texts: list[str]) -> Iterator[tuple[Array, Array]]:
        """Rows of one length in tokens, which need no padding, and their tokens."""
        tokens = [self._tokenizer.encode(text[:_MAX_CHARACTERS]).ids or [0] for text in texts]
        lengths = np.array([len(own) for own in tokens])
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            for rows in np.array_split(alike, -(-len(alike) * length // _TOKENS_AT_ONCE)):
                yield rows, np.array([tokens[row] for row in rows], np.int64)

    def run(self, tokens: Array) -> Array:
        offered = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
        inputs = {own.name: offered[own.name] for own in self._session.get_inputs()}
        names = [own.name for own in self._session.get_outputs()]
        (out,) = self._session.run(
            ["sentence_embedding" if "sentence_embedding" in names else names[0]], inputs
        )
        if out.ndim == 3:
            out = out[:, 0] if self._first_token else out.mean(axis=1)
        return out / np.linalg.norm(out.astype(np.float32), axis=1, keepdims=True).clip(1e-12)


_network = lru_cache(maxsize=2)(_Network)  # a new model's and the current one's
