"""Marks that run a test over shared memory and over TCP, through a `shared_memory` parameter."""

import pytest

parametrize_transport = pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
# For long tests: the TCP case runs only with the extended tests.
parametrize_transport_extended_tcp = pytest.mark.parametrize(
    "shared_memory", [True, pytest.param(False, marks=pytest.mark.extended)], ids=["shm", "tcp"]
)
