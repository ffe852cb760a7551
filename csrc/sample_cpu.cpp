#include <algorithm>

#include "dispatch.h"

namespace fastfusion::cpu {
namespace {

class OneThread {
 public:
  static constexpr bool kSpecialises = true;

  static Share rows() { return {0, 1}; }
  static Share local_rows() { return {0, 1}; }
  static Share lanes() { return {0, 1}; }
  static bool any_lane(bool value) { return value; }
  static float minimum(float value) { return value; }

  template <class Draw>
  const int* sorted(int count, Draw draw) {
    for (int i = 0; i < count; ++i) values_[i] = draw(i);
    std::sort(values_, values_ + count);
    return values_;
  }

 private:
  int values_[kMaxRandomFrames];
};

template <class Settings>
void run(const Store& store, const Batch& batch, const Settings& settings) {
  dispatch(store, batch, settings, [&](auto body) __attribute__((flatten)) {
    OneThread team;
    for (int slot = 0; slot < batch.size; ++slot) body.run(store, batch, settings, slot, team);
  });
}

}  // namespace

void sample(const Store& store, const Batch& batch, const SkeletonSettings& settings) { run(store, batch, settings); }

void sample(const Store& store, const Batch& batch, const InertialSettings& settings) { run(store, batch, settings); }

void draw_uniform(const UniformJob& job) {
  for (int element = 0; element < job.size * job.columns; ++element) draw_element(job, element);
}

}  // namespace fastfusion::cpu
