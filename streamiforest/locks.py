"""Fork-safe locks.

A fork waits until no other thread holds a model's lock. The child process then has consistent
models, and no lock that is held by a thread that does not exist in it.
"""

import os
import threading
import weakref

_registered_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_registry_lock = threading.Lock()
_acquired_locks: list[threading.Lock] = []


def create_lock() -> threading.Lock:
    """Create the lock of one model. Calling this while holding such a lock can deadlock a fork."""
    lock = threading.Lock()
    with _registry_lock:
        _registered_locks.add(lock)
    return lock


def _acquire_all_locks() -> None:
    _registry_lock.acquire()
    for lock in list(_registered_locks):
        lock.acquire()
        _acquired_locks.append(lock)


def _release_all_locks() -> None:
    while _acquired_locks:
        _acquired_locks.pop().release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks,
        after_in_parent=_release_all_locks,
        after_in_child=_release_all_locks,
    )
