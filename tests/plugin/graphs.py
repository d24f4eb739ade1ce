"""Captures calls in CUDA graphs."""

from contextlib import contextmanager

import torch

# DDP times its first ten steps, which waits for the GPU.
DDP_WARM_UP = 11


@contextmanager
def captured(call, warm_up=1, stream=None):
    """Yields a graph of `call`, and its result. NCCL cannot end a group while a graph holds it."""
    for _ in range(warm_up):
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            result = call()
        yield graph, result
    finally:
        torch.cuda.synchronize()
        graph.reset()


@contextmanager
def on_a_side_stream():
    """A DDP that was built on the default stream cannot be captured."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def stream_for_ddp():
    """Where to capture a DDP that was built on the current stream. None lets PyTorch choose.

    In a capture on another stream, autograd records each gradient on both. cudaMallocAsync frees
    such a tensor on a third, which PyTorch does not join before it ends the capture. Bucket views
    and accumulation both free gradients within a step.
    """
    is_async = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    return torch.cuda.current_stream() if is_async else None
