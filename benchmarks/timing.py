"""Wall-clock timing of a callable."""

import statistics
import time


def measure_median_seconds(call, duration_seconds):
    """Return the median time of `call` over `duration_seconds`, after a warm-up a third as long."""
    for phase_seconds in (duration_seconds / 3, duration_seconds):
        times, deadline = [], time.perf_counter() + phase_seconds
        while len(times) < 3 or time.perf_counter() < deadline:
            start_time = time.perf_counter()
            call()
            times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def measure_interleaved(*calls, delay_seconds=0.0, round_count=3):
    """Return each call's lowest median time. Interleaving exposes all calls to the same noise."""

    def measure_after_delay(call):
        time.sleep(delay_seconds)
        return measure_median_seconds(call, 0.04)

    rounds = [[measure_after_delay(call) for call in calls] for _ in range(round_count)]
    return [min(times) for times in zip(*rounds, strict=True)]
