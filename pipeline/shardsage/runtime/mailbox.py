"""Small messages between the processes of one job, through Ray's own key-value store."""

import uuid
from dataclasses import dataclass, field

from ray.experimental import internal_kv


@dataclass(frozen=True)
class Mailbox:
    namespace: str = field(default_factory=lambda: f"shardsage-{uuid.uuid4().hex}")

    def put(self, key: str, value: bytes, *, overwrite: bool = True) -> None:
        internal_kv._internal_kv_put(key, value, overwrite, namespace=self.namespace)

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=self.namespace)

    def clear(self) -> None:
        for key in internal_kv._internal_kv_list("", namespace=self.namespace):
            internal_kv._internal_kv_del(key, namespace=self.namespace)
