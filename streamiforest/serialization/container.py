"""The container for saved state: versioned, checksummed, free of pickle, written atomically."""

import errno
import hashlib
import os
import struct
import uuid
from pathlib import Path

import msgspec

from streamiforest.errors import SnapshotError
from streamiforest.serialization.array_codec import pack_array, unpack_array
from streamiforest.serialization.migrations import migrate_state

FORMAT_VERSION = 2

_MAGIC = b"\x89SIFOREST\r\n\x1a"
_HEADER = struct.Struct("<12sI16sQ")  # magic, version, kind, length of the body
_DIGEST_SIZE = hashlib.sha256().digest_size

type AnyPath = str | os.PathLike[str]


def encode_snapshot(kind: str, state: object) -> bytes:
    """Pack a tree of msgspec structs, plain values and NumPy arrays."""
    body = msgspec.msgpack.encode(state, enc_hook=pack_array)
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, kind.encode(), len(body))
    digest = hashlib.sha256(header)
    digest.update(body)
    return b"".join((header, body, digest.digest()))


def decode_snapshot[State](data: bytes, kind: str, state_type: type[State]) -> State:
    """Unpack what `encode_snapshot` made. The caller still checks its arrays' shapes and values."""
    if not data or not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise SnapshotError("this is not a streamiforest snapshot")
    if len(data) < _HEADER.size:
        raise SnapshotError("the snapshot is truncated")
    _, version, stored_kind, length = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise SnapshotError(
            f"the snapshot has format version {version}, newer than this release's "
            f"{FORMAT_VERSION}; upgrade streamiforest"
        )
    end = _HEADER.size + length
    if len(data) < end + _DIGEST_SIZE:
        raise SnapshotError(
            f"the snapshot is truncated: {len(data):,} of {end + _DIGEST_SIZE:,} bytes"
        )
    view = memoryview(data)
    if hashlib.sha256(view[:end]).digest() != view[end:]:
        raise SnapshotError("the snapshot is damaged or was altered: its checksum does not match")
    found = stored_kind.rstrip(b"\0").decode("ascii", "replace")
    if found != kind:
        raise SnapshotError(f"the snapshot holds a {found!r}, not a {kind!r}")
    body: bytes | memoryview = view[_HEADER.size : end]
    try:
        if version < FORMAT_VERSION:
            state = migrate_state(kind, version, msgspec.msgpack.decode(body))
            body = msgspec.msgpack.encode(state, enc_hook=pack_array)
        return msgspec.msgpack.decode(
            body, type=state_type, dec_hook=lambda _, packed: unpack_array(packed)
        )
    except SnapshotError:
        raise
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SnapshotError(f"the snapshot is malformed: {error}") from None


def check_invariant(condition: object, message: str) -> None:
    """Refuse loaded state that breaks an invariant, before a kernel can index with it.

    `message` names the field and its value, such as "next_tree is 12; expected 0 to 9".
    """
    if not condition:
        raise SnapshotError(f"the snapshot is malformed: {message}")


def write_atomically(path: AnyPath, data: bytes) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one whole."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # renaming would replace a device or a pipe
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    # State holds recent events, so a new file is private, and an old one keeps its mode.
    mode = target.stat().st_mode & 0o777 if target.exists() else 0o600
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
