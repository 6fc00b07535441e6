"""CPU kernel benchmarks, through the local API."""
