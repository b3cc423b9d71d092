"""What a URL stands for, and patience with a store that fails."""

import os
import posixpath
from collections.abc import Callable
from functools import wraps
from typing import Any, cast
from urllib.parse import urlsplit

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from shardsage.errors import JobError, RunError, is_disk_full

RETRY_SECONDS = 90  # with a store that does not answer
# By name, since botocore, google-auth, azure-core and paramiko need not be installed.
_CREDENTIAL_ERRORS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "DefaultCredentialsError",
    "ClientAuthenticationError",
    "AuthenticationException",
}


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" not in url:
        return LocalFileSystem(), url
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise JobError(f"Cannot open {url}: {error}") from None


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(path: str, base: str) -> str:
    """`path` as a URL or an absolute local path; a relative one starts at the folder `base`."""
    path = os.path.expanduser(path.removeprefix("file://"))
    if not is_local(path):
        _refuse_credentials(path)
        return path.rstrip("/")
    if is_local(base) or os.path.isabs(path):
        return os.path.abspath(os.path.join(base, path))
    protocol, folder = base.split("://", 1)
    return f"{protocol}://{posixpath.normpath(posixpath.join(folder, path))}"


def url_of(name: str, listed: str) -> str:
    """The URL of a name that a listing of the URL `listed` gave. Such names lack its host or account."""
    path, links = filesystem(listed)[1], listed.split("::")
    at = next(i for i, link in enumerate(links) if "://" in link)
    link = links[at].rstrip("/")
    shared = next(n for n in range(len(path), -1, -1) if link.endswith(path[len(path) - n :]))
    links[at] = link[: len(link) - shared] + name.removeprefix(path[: len(path) - shared])
    return "::".join(links)


def _refuse_credentials(url: str) -> None:
    """URLs go into manifests, logs and reports."""
    for link in url.split("::"):
        parts = urlsplit(link.replace("[", "").replace("]", ""))
        if parts.password or ("=" in parts.query and parts.scheme.startswith(("http", "s3", "gs", "a"))):
            raise JobError(
                f"A {parts.scheme}:// URL holds a password or a query, which would end up in the workdir. "
                "Give credentials through the environment, or through fsspec's configuration."
            )


def _is_refusal(error: BaseException | None) -> bool:
    """Whether credentials are missing or do not allow the request. Each library says so in its own way."""
    return error is not None and (
        isinstance(error, PermissionError)
        or any(getattr(error, name, None) in (401, 403) for name in ("code", "status", "status_code"))
        or any(kind.__name__ in _CREDENTIAL_ERRORS for kind in type(error).__mro__)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden: "))  # gcsfs
        or _is_refusal(error.__cause__)
    )


def _may_pass(error: BaseException) -> bool:
    answers = (FileNotFoundError, FileExistsError, IsADirectoryError, JobError, RunError)
    final = isinstance(error, answers) or is_disk_full(error) or _is_refusal(error)
    return isinstance(error, Exception) and not final


class _RefusedError(PermissionError):
    """A refusal that already names its URL."""


def with_retries[F: Callable[..., Any]](function: F) -> F:
    """Try again for a while when a remote store fails. The first argument is the URL."""

    @wraps(function)
    def call(url: str, *arguments: Any) -> Any:
        if is_local(url):
            return function(url, *arguments)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(0.2, 4),
            stop=tenacity.stop_after_delay(RETRY_SECONDS),
        )
        try:
            return retrying(function, url, *arguments)
        except tenacity.RetryError as given_up:
            error = given_up.last_attempt.exception()
            raise RunError(f"The storage kept failing for {RETRY_SECONDS} s at {url}: {error}") from None
        except Exception as error:
            if isinstance(error, _RefusedError) or not _is_refusal(error):
                raise
            raise _RefusedError(
                f"The storage refused {url} ({' '.join(str(error).split())}). Give every host credentials that "
                "may list and read the tables, and also write and delete in the workdir."
            ) from None

    return cast(F, call)
