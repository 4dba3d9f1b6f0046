"""The locations of a Zarr: a directory, a ZIP file, or an HTTP or S3 server. All can be pickled."""

import os
import zipfile
from abc import ABC, abstractmethod
from datetime import timedelta
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from zarr.abc.store import Store
from zarr.storage import LocalStore, ObjectStore, ZipStore

from lowlight.formats.input_file import FileError, InputFile, ReopeningStream
from lowlight.formats.limits import parse_json, validate_decoded_size, validate_json_size

if TYPE_CHECKING:
    from obstore.store import HTTPStore, RetryConfig, S3Store

_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
_RETRY_COUNT, _RETRY_TIMEOUT = 3, timedelta(seconds=60)


def join_keys(*parts: str) -> str:
    """Return the key of `parts`. Metadata must not refer to anything outside its store."""
    names = [name for part in parts for name in part.replace("\\", "/").split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError(f"its metadata refers to {'/'.join(parts)}, which may be outside the store")
    return "/".join(names)


class ZarrLocation(ABC):
    name: str
    """The path or URL, for messages."""
    files: tuple[InputFile, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name in ("name", "files", "prefix")}

    @abstractmethod
    def create_store(self) -> Store: ...

    @abstractmethod
    def read_document(self, key: str) -> bytes | None:
        """Return a metadata file after checking its size; None if it does not exist."""

    def list_directories(self, key: str) -> list[str]:
        """Return the names of the directories in `key`; none if the location cannot be listed."""
        return []

    def get_store_key(self, key: str) -> str:
        return key

    @cached_property
    def store(self) -> Store:
        return self.create_store()

    def read_json(self, key: str, name: str) -> Any:
        content = self.read_document(join_keys(key, name))
        return None if content is None else parse_json(self.name, content)


class DirectoryLocation(ZarrLocation):
    def __init__(self, path: Path, is_input: bool = True):
        self.name, self.files = str(path.absolute()), (InputFile(path),) if is_input else ()

    def create_store(self) -> Store:
        return LocalStore(self.name, read_only=bool(self.files))

    def read_document(self, key: str) -> bytes | None:
        if not (path := Path(self.name, key)).is_file():
            return None
        validate_json_size(path, path.stat().st_size)
        return path.read_bytes()

    def list_directories(self, key: str) -> list[str]:
        return [path.name for path in Path(self.name, key).iterdir() if path.is_dir()]


class ZipLocation(ZarrLocation):
    """The Zarr may be at the root of the archive, or in a directory of it."""

    def __init__(self, path: Path):
        self.name, self.files = str(path), (InputFile(path),)
        members = self._archive.infolist()
        for member in members:
            if member.compress_type != zipfile.ZIP_STORED:
                validate_decoded_size(path, member.file_size)
        paths = (PurePosixPath(member.filename) for member in members)
        roots = {item.parent for item in paths if item.name in _METADATA_NAMES}
        if not roots:
            raise FileError(f"{path} holds no image: it is a ZIP file without a Zarr")
        self.prefix = join_keys(os.path.commonpath(list(map(str, roots))))

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(ReopeningStream.open_buffered(self.files[0]))

    def create_store(self) -> Store:
        return ZipStore(ReopeningStream.open_buffered(self.files[0]), mode="r")

    def get_store_key(self, key: str) -> str:
        return join_keys(self.prefix, key)

    def read_document(self, key: str) -> bytes | None:
        try:
            member = self._archive.getinfo(self.get_store_key(key))
        except KeyError:
            return None
        validate_json_size(self.name, member.file_size)
        with self._archive.open(member) as handle:
            return handle.read(member.file_size)

    def list_directories(self, key: str) -> list[str]:
        prefix = f"{self.get_store_key(key)}/".lstrip("/")
        names = (name.removeprefix(prefix) for name in self._archive.namelist() if name.startswith(prefix))
        return list({name.partition("/")[0] for name in names if "/" in name})


class RemoteLocation(ZarrLocation):
    def __init__(self, url: str):
        self.name = url.rstrip("/")

    @cached_property
    def _client(self) -> HTTPStore | S3Store:
        from obstore.store import HTTPStore, S3Store

        retries: RetryConfig = {"max_retries": _RETRY_COUNT, "retry_timeout": _RETRY_TIMEOUT}
        if not self.name.lower().startswith("s3:"):
            is_plain = self.name.lower().startswith("http:")
            return HTTPStore.from_url(
                self.name, client_options={"allow_http": is_plain}, retry_config=retries
            )
        # Without credentials, a signed request would wait for the metadata service of a cloud instance.
        has_credentials = any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")))
        is_plain = os.environ.get("AWS_ENDPOINT_URL", os.environ.get("AWS_ENDPOINT", "")).startswith("http:")
        return S3Store.from_url(
            self.name,
            skip_signature=not has_credentials,
            client_options={"allow_http": is_plain},
            retry_config=retries,
        )

    def create_store(self) -> Store:
        return ObjectStore(self._client, read_only=True)

    def read_document(self, key: str) -> bytes | None:
        from obstore.exceptions import BaseError, PermissionDeniedError

        try:
            response = self._client.get(key)
            validate_json_size(self.name, response.meta["size"])
            return bytes(response.bytes())
        except (
            FileNotFoundError,
            PermissionDeniedError,
        ):  # a bucket that cannot be listed denies a missing key
            return None
        except BaseError as error:
            raise FileError(f"{self.name} cannot be reached: {str(error).splitlines()[0]}") from error

    def list_directories(self, key: str) -> list[str]:
        if not self.name.lower().startswith("s3:"):
            return []
        return [
            PurePosixPath(prefix).name for prefix in self._client.list_with_delimiter(key)["common_prefixes"]
        ]
