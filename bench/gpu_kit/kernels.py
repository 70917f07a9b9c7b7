"""Where a replayed graph's time goes: each kernel of Rabbet and of PyTorch, as CUPTI traces it."""

import statistics

import timing
import torch


def trace(kit, name, kind):
    graphs = timing.contenders(kit, name, kind)
    kernels = {side: kernels_of(graphs[side]) for side in ("rabbet", "peer")}
    graphs["rabbet"].close()
    seconds = {side: sum(each["seconds"] for each in found) for side, found in kernels.items()}
    return {"seconds": seconds, "peer": "eager", "kernels": kernels}


def kernels_of(graph):
    """Those of one call, in order, each with its median over the calls of the graph."""
    graph.replay()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // timing.CALLS_PER_GRAPH
    return [
        {
            "name": events[first].name,
            "seconds": statistics.median(e.device_time for e in events[first::count]) / 1e6,
        }
        for first in range(count)
    ]
