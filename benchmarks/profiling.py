"""Where one call spends its time, on the host and on the GPU."""

import cProfile
import io
import pstats
from collections import Counter

import torch


def host_profile(call):
    with cProfile.Profile() as profile:
        call()
    pstats.Stats(profile, stream=(text := io.StringIO())).strip_dirs().sort_stats("cumulative").print_stats(90)
    return text.getvalue()


def kernel_profile(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    spent, counts, timeline = Counter(), Counter(), []
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            name = event.name().split("_0x")[0][:110]
            spent[name] += event.duration_ns() / 1e6
            counts[name] += 1
            timeline.append(f"{event.start_ns() % 10**9 / 1e3:10.1f} {event.duration_ns() / 1e3:7.1f} {name}")
    return "\n".join(
        [
            "The last kernels, with their starts and durations in microseconds:",
            *timeline[-900:],
            f"{counts.total()} kernels take {spent.total():.3f} ms:",
            *(f"{ms:8.3f} ms {counts[name]:6} {name}" for name, ms in spent.most_common(40)),
        ]
    )


def profile(call):
    return "\n".join([host_profile(call), kernel_profile(call) if torch.cuda.is_available() else ""])
