"""Ranks as streams of one process, which really run together: peer_ranks.py EXCHANGES.

It needs CUDA_DEVICE_MAX_CONNECTIONS=32 from the start, so that no two streams share a queue.
"""

import random
import sys

import torch

LAST_EPOCH = 0xFFFFFFFE
RANKS, PER_GRAPH = 8, 500

SOURCE = """
__device__ double value(long long round, int lane) {
  return (round % 100003) * 8192. + lane + 0x1p-12;
}

extern "C" __global__ void fill(double* values, int length, int rank, const long long* round) {
  const int lane = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned luck = unsigned(*round * 8 + rank) * 2654435761u;
  if (luck >> 29 == 0) __nanosleep(luck >> 8 & 16383);
  if (lane < length) values[lane] = value(*round, lane) * (rank + 1);
}

extern "C" __global__ void verify(const double* values, int length, long long* round, int* wrong) {
  for (int lane = threadIdx.x; lane < length; lane += blockDim.x)
    if (values[lane] != value(*round, lane) * 36) atomicAdd(wrong, 1);
  __syncthreads();
  if (threadIdx.x == 0) ++*round;
}
"""


def set_epoch(port, epoch):
    from syncnorm._cuda.cupy_parts import runtime

    state = torch.tensor([epoch], device="cuda")
    torch.cuda.synchronize()
    runtime.memcpy(port.inbox, state.data_ptr(), 8, runtime.memcpyDeviceToDevice)
    torch.cuda.synchronize()


def connected_ports(ranks):
    from syncnorm._cuda.peer import Port

    torch.zeros(1, device="cuda")
    ports = [Port(0, rank) for rank in range(ranks)]
    for port in ports:
        port.connect([each.inbox for each in ports])
        port.status.limit, port.status.is_heard = 5 * 10**9, 1
    return ports


def graphs_of(ports, enqueue):
    """A stream for each rank, and a graph of what `enqueue(port)` launches on it."""
    pairs = [(torch.cuda.Stream(), torch.cuda.CUDAGraph()) for _ in ports]
    for port, (stream, graph) in zip(ports, pairs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            enqueue(port)
    return pairs


def replay(pairs):
    for stream, graph in pairs:
        with torch.cuda.stream(stream):
            graph.replay()


def main(exchanges):
    import cupy

    ports, choose = connected_ports(RANKS), random.Random(0)
    module = cupy.RawModule(code=SOURCE)
    fill, verify = module.get_function("fill"), module.get_function("verify")
    widths = [
        choose.choice([3, 129, 545, 4097, choose.randrange(1, 5000)]) for _ in range(PER_GRAPH)
    ]
    values = torch.zeros(RANKS, 5056, dtype=torch.float64, device="cuda")
    rounds = torch.zeros(RANKS, dtype=torch.int64, device="cuda")
    wrong = torch.zeros(1, dtype=torch.int32, device="cuda")

    def enqueue(port):
        mine, round_at = values[port.rank], rounds[port.rank].data_ptr()
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            for width in widths:
                sized = mine.data_ptr(), cupy.int32(width)
                fill((-(-width // 256),), (256,), (*sized, cupy.int32(port.rank), round_at))
                port.all_reduce(mine[:width], 1, 0)
                verify((1,), (512,), (*sized, round_at, wrong.data_ptr()))

    pairs, load, busy = (
        graphs_of(ports, enqueue),
        torch.cuda.Stream(),
        torch.ones(2**25, device="cuda"),
    )
    busy.sin_()
    for index in range(exchanges // PER_GRAPH):
        if index % 10 == 0:  # The epochs wrap in the middle of this graph.
            for port in ports:
                set_epoch(port, LAST_EPOCH - 2 * (7 + index % 200))
        replay(pairs)
        with torch.cuda.stream(load):
            for _ in range(100):
                busy.sin_()
        torch.cuda.synchronize()
        assert not any(port.status.fault for port in ports) and not wrong.item(), index
    assert rounds.tolist() == [exchanges] * RANKS
    print(f"{exchanges} exchanges of {RANKS} ranks were right")


if __name__ == "__main__":
    main(int(sys.argv[1]))
