"""A bounded cache of compiled kernels, with tiered compilation.

A new shape runs at once on a generic kernel. A window or a shape that becomes hot gets a
specialized kernel, which is compiled in the background. All variants give the same bits.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import cachetools

from ..kernels.cost import estimate_sample_seconds
from ..kernels.launch import KernelLaunch
from ..kernels.spec import KernelSpec

Code = TypeVar("Code")

MAX_KERNELS = 512
# Hotness is counted in bytes. Each call adds a fixed amount, so small shapes become hot too.
HOTNESS_PER_CALL_BYTES = 1 << 20
SPECIALIZATION_THRESHOLD_BYTES = 16 << 20


class KernelCache(Generic[Code]):
    def __init__(self, compile: Callable[[KernelSpec], Code]) -> None:
        self.compile_count = 0
        self._compile = compile
        self._code = cachetools.LRUCache[KernelSpec, Code](MAX_KERNELS)
        self._get_window_variant = functools.lru_cache(MAX_KERNELS)(WindowVariant[Code])
        self.reset_threads()

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self.compile_lock = threading.Lock()
        self._compile_thread = concurrent.futures.ThreadPoolExecutor(1, "poolserve-compiler")
        self._pending: concurrent.futures.Future[None] | None = None

    def find(self, kernel: KernelSpec) -> Code | None:
        with self._lock:
            return self._code.get(kernel)

    def get(self, kernel: KernelSpec) -> Code:
        code = self.find(kernel)
        if code is None:
            with self.compile_lock:
                code = self.find(kernel)  # Another thread may have compiled it meanwhile.
                if code is None:
                    code = self._compile(kernel)
                    with self._lock:
                        self._code[kernel] = code
                        self.compile_count += 1
        return code

    def compile_async(
        self, create_spec: Callable[[], KernelSpec], install: Callable[[Code], None]
    ) -> bool:
        """Start a background compilation. Return False if one is running: a queue would grow."""
        if self._pending is not None and not self._pending.done():
            return False
        with contextlib.suppress(RuntimeError):  # The executor rejects tasks during exit.
            self._pending = self._compile_thread.submit(lambda: install(self.get(create_spec())))
        return True

    def get_window_variant(self, launch: KernelLaunch) -> "WindowVariant[Code]":
        return self._get_window_variant(self, launch.generic_kernel, launch.specialize_window())

    def wait_for_compilation(self) -> None:
        """Wait for the background compile, if there is one."""
        if self._pending is not None:
            self._pending.result()


class WindowVariant(Generic[Code]):
    """The code for the shapes that share one generic kernel and one window."""

    def __init__(self, cache: KernelCache[Code], generic: KernelSpec, hot: KernelSpec) -> None:
        self._cache, self._generic_kernel, self._hot_kernel = cache, generic, hot
        self.code = cache.find(generic)
        self._hotness, self._is_compile_scheduled = 0, False

    def compile(self) -> Code:
        """Return the current code. Compile the generic kernel if there is none."""
        if self.code is None:
            self.code = self._cache.get(self._generic_kernel)
        return self.code

    def get_code(self, nbytes: int) -> Code:
        """Return the code to run now, and count `nbytes` toward its specialization."""
        code = self.code or self.compile()
        if not self._is_compile_scheduled:
            self._hotness += _get_hotness(nbytes)
            if self._hotness > 2 * SPECIALIZATION_THRESHOLD_BYTES:
                self._is_compile_scheduled = self._cache.compile_async(
                    lambda: self._hot_kernel, self.install_code
                )
        return code

    def install_code(self, code: Code) -> None:
        self.code = code


class TieredKernel(Generic[Code]):
    """A launch, and the most specialized code that has been compiled for it."""

    def __init__(self, launch: KernelLaunch, cache: KernelCache[Code]) -> None:
        self.launch, self.arguments = launch, launch.arguments
        self.is_final = False
        self._cache, self._variant = cache, cache.get_window_variant(launch)
        self._hotness, self._is_compile_scheduled = 0, False
        self._specialized_code: Code | None = None

    @property
    def is_compiled(self) -> bool:
        return self._variant.code is not None

    @functools.cached_property
    def sample_seconds(self) -> float:
        """The estimated CPU time for one sample."""
        return estimate_sample_seconds(self.launch)

    def compile(self) -> None:
        """Compile the generic kernel, unless `is_compiled`."""
        self._variant.compile()

    def get_code(self, nbytes: int) -> Code:
        """Return the code to run now, and count `nbytes` toward its specialization."""
        if self._specialized_code is not None:
            return self._specialized_code
        self._hotness += _get_hotness(nbytes)
        if self._hotness >= SPECIALIZATION_THRESHOLD_BYTES and not self._is_compile_scheduled:
            self.compile()  # First, so that this call does not wait for the background compile.
            self._is_compile_scheduled = self._cache.compile_async(
                self.launch.specialize_shape, self._install_code
            )
        return self._variant.get_code(nbytes)

    def _install_code(self, code: Code) -> None:
        self._specialized_code, self.is_final = code, True


def _get_hotness(nbytes: int) -> int:
    return min(nbytes + HOTNESS_PER_CALL_BYTES, SPECIALIZATION_THRESHOLD_BYTES // 2)
