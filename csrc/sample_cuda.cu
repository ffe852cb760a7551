#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "dispatch.h"

namespace fastfusion::cuda {
namespace {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;
constexpr unsigned kAllLanes = 0xffffffff;

// The blocks of one clip. Each repeats the clip's cheap set-up, so that they never wait for one another.
struct Blocks {
  static constexpr bool kSpecialises = false;

  static __device__ Share rows() { return {int(blockIdx.y * kWarps + threadIdx.y), int(gridDim.y * kWarps)}; }
  static __device__ Share local_rows() { return {int(threadIdx.y), kWarps}; }
  static __device__ Share lanes() { return {int(threadIdx.x), kLanes}; }
  static __device__ bool any_lane(bool value) { return __any_sync(kAllLanes, value); }

  static __device__ float minimum(float value) {
    __shared__ float of_warp[kWarps];
    for (int distance = kLanes / 2; distance; distance /= 2) {
      value = fminf(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    if (threadIdx.x == 0) of_warp[threadIdx.y] = value;
    __syncthreads();
    for (float other : of_warp) value = fminf(value, other);
    __syncthreads();
    return value;
  }

  // Each thread counts the draws that precede its own. Quadratic, but a clip has only dozens of frames.
  template <class Draw>
  static __device__ const int* sorted(int count, Draw draw) {
    __shared__ int drawn[kMaxRandomFrames], ordered[kMaxRandomFrames];
    const int thread = threadIdx.y * kLanes + threadIdx.x;
    for (int i = thread; i < count; i += kThreads) drawn[i] = draw(i);
    __syncthreads();
    for (int i = thread; i < count; i += kThreads) {
      int rank = 0;
#pragma unroll 1
      for (int j = 0; j < count; ++j) rank += drawn[j] < drawn[i] || (drawn[j] == drawn[i] && j < i);
      ordered[rank] = drawn[i];
    }
    __syncthreads();
    return ordered;
  }
};

template <class Body, class Settings>
__global__ void __launch_bounds__(kThreads) sample_kernel(Store store, Batch batch, Settings settings) {
  Blocks team;
  Body::run(store, batch, settings, blockIdx.x, team);
}

__global__ void uniform_kernel(UniformJob job) {
  const int element = blockIdx.x * blockDim.x + threadIdx.x;
  if (element < job.size * job.columns) draw_element(job, element);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Settings>
void run(const Store& store, const Batch& batch, const Settings& settings, int rows, Stream stream) {
  // Small batches are spread over more blocks, until there are enough to fill a large GPU.
  constexpr int kEnoughBlocks = 512;
  const int blocks = std::clamp(kEnoughBlocks / batch.size, 1, (rows + kWarps - 1) / kWarps);
  check(cudaSetDevice(stream.device));
  dispatch(store, batch, settings, [&](auto body) {
    sample_kernel<decltype(body)>
        <<<dim3(batch.size, blocks), dim3(kLanes, kWarps), 0, cudaStream_t(stream.handle)>>>(store, batch, settings);
  });
  check(cudaGetLastError());
}

}  // namespace

bool ready(int device) {
  cudaFuncAttributes attributes;
  if (cudaSetDevice(device) == cudaSuccess && cudaFuncGetAttributes(&attributes, uniform_kernel) == cudaSuccess)
    return true;
  cudaGetLastError();
  return false;
}

void sample(const Store& store, const Batch& batch, const SkeletonSettings& settings, Stream stream) {
  run(store, batch, settings, batch.steps * batch.frames * settings.persons, stream);
}

void sample(const Store& store, const Batch& batch, const InertialSettings& settings, Stream stream) {
  run(store, batch, settings, batch.steps, stream);
}

void draw_uniform(const UniformJob& job, Stream stream) {
  check(cudaSetDevice(stream.device));
  uniform_kernel<<<(job.size * job.columns + kThreads - 1) / kThreads, kThreads, 0, cudaStream_t(stream.handle)>>>(job);
  check(cudaGetLastError());
}

}  // namespace fastfusion::cuda
