"""Times work on the GPU. Contenders take turns, so that drift in clocks or temperature favours none of them."""

from collections.abc import Callable, Mapping

import torch

from fastfusion.runtime.graphs import capturing

Work = Callable[[], object]
Clock = Callable[[Mapping[str, Work]], dict[str, list[float]]]
"""Gives several times for each piece of work."""


def capture(work: Work) -> Work:
    """`work` as a CUDA graph, after warming it up."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        work()
    with capturing(graph, stream=stream):
        work()

    def replay(inputs_kept_alive: Work = work) -> None:
        graph.replay()

    return replay


def device_samples(works: Mapping[str, Work], rounds: int = 20) -> dict[str, list[float]]:
    """µs on the GPU's clock in each round, with the L2 flushed before each call."""
    flush = torch.zeros(2**26, dtype=torch.int32, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.max()  # reading leaves no dirty lines for the timed work to write back
            start.record()
            work()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [1e3 * start.elapsed_time(end) for start, end in pairs[1:]] for name, pairs in events.items()}


def graph_clock(works: Mapping[str, Work]) -> dict[str, list[float]]:
    """Replays graphs, as launch settings change the GPU's time and not the host's."""
    return device_samples({name: capture(work) for name, work in works.items()})
