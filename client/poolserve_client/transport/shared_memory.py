"""The client side of shared memory. The server creates the mapping; the client allocates in it."""

import bisect
import collections
import contextlib
import hmac
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import GIL_RELEASE_BYTES, get_data_pointer, view_as_bytes, write_bytes
from ..core.dtypes import DTYPES, Array
from ..job import TensorSpec
from ..wire import unix_socket
from ..wire.pooling_pb2 import SharedMemoryOffer
from .private_copies import allocation_lock, map_private_memory, register_arena

ALIGNMENT_BYTES = 64
MADV_REMOVE = 9  # Linux's value, which some Python builds do not export.


class StagedTensors(NamedTuple):
    """The locations of one call's tensors in an arena."""

    offsets: list[int]  # The byte offset of each input, then of each output.
    block: tuple[int, int]  # The (start, stop) offsets of the staging block.
    output_copies: list[tuple[Array, int]]  # Each output outside the arena, and its offset.


class SharedMemoryArena:
    """A first-fit allocator over the file `descriptor`, which one server process also maps."""

    def __init__(self, descriptor: int) -> None:
        memory, self._descriptor = mmap.mmap(descriptor, 0), os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._is_detached = self._has_free_pages = False
        self._memory, self._view = memory, memoryview(memory)
        self._bytes = np.frombuffer(memory, np.uint8)
        self._base_address, self.size = get_data_pointer(self._bytes), len(memory)
        self._free_blocks = [(0, self.size)]  # Sorted (start, stop) offsets.
        self._released_blocks: collections.deque[tuple[int, int]] = collections.deque()
        self._lock = threading.Lock()
        self._user_arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        register_arena(self)

    def get_address_range(self) -> tuple[int, int]:
        """Return the start address of the mapping, and its size in bytes."""
        return self._base_address, self.size

    def get_user_arrays(self) -> list[Array]:
        """Return the base of each live array from `allocate_array`."""
        return list(self._user_arrays.values())

    @property
    def has_user_arrays(self) -> bool:
        """Whether any array from `allocate_array` is still referenced."""
        return len(self._user_arrays) > 0

    def allocate_block(self, size: int) -> tuple[int, int] | None:
        """Return the (start, stop) offsets of a block of `size` bytes, or None if none is free.

        First fit keeps the working set small and in the cache.
        """
        size = _align_size(size)
        with self._lock:
            self._coalesce_released_blocks()
            for index, (start, stop) in enumerate(self._free_blocks):
                if stop - start >= size:
                    remainder = [(start + size, stop)] if stop - start > size else []
                    self._free_blocks[index : index + 1] = remainder
                    return start, start + size
        return None

    def free_block(self, block: tuple[int, int]) -> None:
        """Free `block`. The next allocation coalesces it with its neighbors."""
        if block[1]:
            self._released_blocks.append(block)  # Lock-free: a finalizer may call this.

    def release_free_pages(self) -> None:
        """Return the pages of the free blocks to the system, in both processes."""
        with self._lock:
            self._coalesce_released_blocks()
            for start, stop in self._free_blocks if self._has_free_pages else ():
                start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
                if start < stop:
                    with contextlib.suppress(OSError):  # Some sandboxes cannot punch holes.
                        self._memory.madvise(MADV_REMOVE, start, stop - start)
            self._has_free_pages = False

    def detach_arrays(self, arrays: Sequence[Array]) -> None:
        """Stop sharing the mapping, so that the server's later writes cannot change `arrays`."""
        if not self._is_detached:
            map_private_memory(self._base_address, self.size, self._descriptor)
            self._is_detached = True
            for array in arrays:  # Writing to a page gives this process its own copy.
                array_bytes = view_as_bytes(array)
                array_bytes |= 0

    def stage_tensors(
        self, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> StagedTensors | None:
        """Allocate space for the `inputs` and `outputs` outside the arena, and copy the inputs.

        Return the tensors' locations, or None if the arena is full.
        """
        offsets: list[int] = []
        external_arrays, staging_bytes = [], 0
        for array in (*inputs, *outputs):
            offset = get_data_pointer(array) - self._base_address
            if not 0 <= offset < self.size:
                external_arrays.append((len(offsets), array))
                offset, staging_bytes = staging_bytes, staging_bytes + _align_size(array.nbytes)
            offsets.append(offset)
        block = self.allocate_block(staging_bytes) if staging_bytes else (0, 0)
        if block is None:
            return None
        output_copies = []
        for index, array in external_arrays:
            start = offsets[index] = offsets[index] + block[0]
            if index >= len(inputs):
                output_copies.append((array, start))
            elif array.nbytes < GIL_RELEASE_BYTES:
                self._memory[start : start + array.nbytes] = array  # type: ignore[call-overload]
            else:
                self._bytes[start : start + array.nbytes] = view_as_bytes(array)
        return StagedTensors(offsets, block, output_copies)

    def copy_outputs(self, staged: StagedTensors) -> None:
        """Copy the outputs of `staged` from its staging block to the caller's arrays."""
        for output, start in staged.output_copies:
            write_bytes(output, self._view[start : start + output.nbytes])

    def allocate_array(self, tensor: TensorSpec) -> Array | None:
        """Return an uninitialized array for `tensor`, or None if the arena is full.

        Its block is freed when its last view is garbage-collected.
        """
        block = self.allocate_block(max(tensor.nbytes, 1))
        if block is None:
            return None
        base_array = np.ndarray(block[1] - block[0], np.uint8, self._memory, block[0])
        weakref.finalize(base_array, self.free_block, block).atexit = False
        with allocation_lock:
            self._user_arrays[block[0]] = base_array
        return base_array[: tensor.nbytes].view(DTYPES[tensor.dtype]).reshape(tensor.shape)

    def get_offset(self, array: Array) -> int | None:
        """Return the byte offset of `array` in the arena, or None if it is outside."""
        offset = get_data_pointer(array) - self._base_address
        return offset if 0 <= offset < self.size else None

    def _coalesce_released_blocks(self) -> None:
        while self._released_blocks:
            self._coalesce_block(*self._released_blocks.popleft())
            self._has_free_pages = True

    def _coalesce_block(self, start: int, stop: int) -> None:
        free_blocks = self._free_blocks
        first_index = stop_index = bisect.bisect(free_blocks, (start, stop))
        if stop_index < len(free_blocks) and free_blocks[stop_index][0] == stop:
            stop, stop_index = free_blocks[stop_index][1], stop_index + 1
        if first_index and free_blocks[first_index - 1][1] == start:
            start, first_index = free_blocks[first_index - 1][0], first_index - 1
        free_blocks[first_index:stop_index] = [(start, stop)]


def _align_size(size: int) -> int:
    return -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def accept_offer(offer: SharedMemoryOffer) -> tuple[socket.socket, SharedMemoryArena] | None:
    """Connect to the socket in `offer`, and map the shared memory that the server sends.

    Return the socket and the arena, or None if the server is unreachable (as on another host) or
    its nonce does not match `offer.proof`.
    """
    is_valid_name = unix_socket.SOCKET_NAME_PATTERN.fullmatch(offer.socket)
    if not is_valid_name or not hasattr(socket, "AF_UNIX"):
        return None
    connection, file_descriptors = socket.socket(socket.AF_UNIX), list[int]()
    try:
        connection.settimeout(unix_socket.HANDSHAKE_TIMEOUT_SECONDS)
        connection.connect(offer.socket)
        connection.sendall(offer.token)
        server_nonce, file_descriptors, *_ = socket.recv_fds(
            connection, unix_socket.SECRET_BYTES, 1
        )
        if file_descriptors and hmac.compare_digest(server_nonce, offer.proof):
            connection.settimeout(None)
            return connection, SharedMemoryArena(file_descriptors[0])
    except OSError:
        pass
    finally:
        for file_descriptor in file_descriptors:
            os.close(file_descriptor)
    connection.close()
    return None
