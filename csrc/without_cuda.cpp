// Takes the place of sample_cuda.cu where there is no nvcc. Python asks `ready` first, and then samples on the CPU.
#include <stdexcept>

#include "jobs.h"

namespace fastfusion::cuda {

[[noreturn]] static void refuse() { throw std::runtime_error("the extension was built without CUDA"); }

bool ready(int) { return false; }
void sample(const Store&, const Batch&, const SkeletonSettings&, Stream) { refuse(); }
void sample(const Store&, const Batch&, const InertialSettings&, Stream) { refuse(); }
void draw_uniform(const UniformJob&, Stream) { refuse(); }

}  // namespace fastfusion::cuda
