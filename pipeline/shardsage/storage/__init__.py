"""fsspec URLs: the only package that opens one."""

from shardsage.storage.copies import cache_room, is_intact, local_copy
from shardsage.storage.disk import check_room, checksum, flush, hash_of, mapped, start_flush
from shardsage.storage.files import (
    create,
    move,
    overwrite_line,
    read_bytes,
    reading,
    remove,
    remove_if_empty,
    write_bytes,
    writing,
)
from shardsage.storage.listing import File, children, exists, files_below, stat, table_files
from shardsage.storage.urls import absolute, filesystem, is_local

__all__ = [
    "File",
    "absolute",
    "cache_room",
    "check_room",
    "checksum",
    "children",
    "create",
    "exists",
    "files_below",
    "filesystem",
    "flush",
    "hash_of",
    "is_intact",
    "is_local",
    "local_copy",
    "mapped",
    "move",
    "overwrite_line",
    "read_bytes",
    "reading",
    "remove",
    "remove_if_empty",
    "start_flush",
    "stat",
    "table_files",
    "write_bytes",
    "writing",
]
