// The kernels that turn a step's plan into the model's inputs.
#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each run. It reads pinned host memory itself, so a plan needs no copy before it.
__global__ void scatter_kernel(ScatterArgs args) {
  const ScatterArgs::Run run = args.runs[blockIdx.x];
  const int32_t* __restrict__ from = args.words + run.from;
  int32_t* __restrict__ to = args.arena + run.to;
#pragma unroll 4
  for (int i = threadIdx.x; i < run.count; i += kThreads) to[i] = from[i];
}

// A block for each sequence, and a last one for the padding tokens.
__global__ void gather_inputs_kernel(GatherInputsArgs args) {
  const Batch& batch = args.batch;
  const RowTables& tables = args.tables;
  const int seq = blockIdx.x;
  const int start = batch.starts[seq];
  if (seq == batch.seqs) {
    for (int token = start + threadIdx.x; token < batch.tokens; token += kThreads) {
      batch.ids[token] = 0;
      batch.positions[token] = 0;
      batch.slots[token] = -1;
    }
    return;
  }
  const int count = batch.starts[seq + 1] - start;
  if (count == 0) {
    if (threadIdx.x == 0) batch.lengths[seq] = 0;
    return;
  }

  const int64_t row = batch.rows[seq];
  const int cached = tables.lengths[row];
  __syncthreads();  // all have read the length before it advances
  if (threadIdx.x == 0) tables.lengths[row] = batch.lengths[seq] = cached + count;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const int position = cached + i;
    const int64_t block = tables.blocks[row * tables.max_blocks + position / tables.block_tokens];
    batch.ids[start + i] = tables.tokens[row * tables.max_len + position];
    batch.positions[start + i] = position;
    batch.slots[start + i] = block * tables.block_tokens + position % tables.block_tokens;
  }
}

template <class Piece>
__global__ void take_rows_kernel(TakeRowsArgs args, int64_t pieces) {
  const Piece* from = static_cast<const Piece*>(args.table.data) + args.indices[blockIdx.x] * pieces;
  Piece* to = static_cast<Piece*>(args.out.data) + blockIdx.x * pieces;
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) to[i] = from[i];
}

}  // namespace

bool has_machine_code() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(scatter_kernel));
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) return false;
  check(status, "loading kernels");
  return true;
}

void launch(const ScatterArgs& args, cudaStream_t stream) {
  run("launching scatter", scatter_kernel, {dim3(args.count), kThreads}, stream, args);
}

void launch(const GatherInputsArgs& args, cudaStream_t stream) {
  run("launching gather_inputs", gather_inputs_kernel, {dim3(args.batch.seqs + 1), kThreads}, stream, args);
}

void launch(const TakeRowsArgs& args, cudaStream_t stream) {
  const bool wide = args.table.row_bytes() % sizeof(uint4) == 0;
  const int64_t pieces = args.table.row_bytes() / (wide ? sizeof(uint4) : sizeof(uint32_t));
  const auto kernel = wide ? take_rows_kernel<uint4> : take_rows_kernel<uint32_t>;
  run("launching take_rows", kernel, {dim3(args.out.rows), threads_for(pieces, 512)}, stream, args, pieces);
}

}  // namespace quire::cuda
