// Threads and their scratch memory. A kernel splits its work by the shapes alone, and adds partial sums in a fixed
// order, so its result does not depend on the number of threads.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

namespace fastfusion {

// PyTorch's OpenMP threads. A pool of our own would spin against them.
struct Pool {
  void (*fork)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // GOMP_parallel
  Index threads;
};

// Uninitialised floats, aligned for vectors.
class Floats {
 public:
  explicit Floats(Index count) : vectors_(new Vec[ceil_div(count, kLanes)]) {}
  Floats(Index count, float value) : Floats(count) { std::fill_n(&(*this)[0], padded(count), value); }

  operator float*() const { return reinterpret_cast<float*>(vectors_.get()); }

 private:
  std::unique_ptr<Vec[]> vectors_;
};

template <class Work>
bool unless_out_of_memory(Work work) noexcept {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Each thread calls `prepare()` once, for a function that then does one task at a time. `cost` is that of all the
// tasks, in elements read.
template <class Prepare>
void for_each_task(const Pool& pool, Index tasks, Index cost, Prepare prepare) {
  constexpr Index kWorthAThread = 1 << 15;
  const Index threads = std::max<Index>(1, std::min({pool.threads, tasks, cost / kWorthAThread}));
  const Index stretch = ceil_div(tasks, 8 * threads);  // neighbouring tasks share cache lines
  std::atomic<Index> next = 0, arrived = 0;
  std::atomic<bool> failed = false;
  auto share = [&] {
    if (arrived.fetch_add(1, std::memory_order_relaxed) >= threads) return;
    const bool done = unless_out_of_memory([&] {
      auto work = prepare();
      for (Index first; (first = next.fetch_add(stretch, std::memory_order_relaxed)) < tasks;) {
        for (Index task = first; task < std::min(first + stretch, tasks); ++task) work(task);
      }
    });
    if (!done) failed = true;
  };
  // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out, and must then start them again.
  if (threads > 1) pool.fork([](void* data) { (*static_cast<decltype(share)*>(data))(); }, &share, pool.threads, 0);
  else if (tasks) share();
  if (failed) throw std::bad_alloc();
}

// Items first to last, of the `part`-th of `parts` nearly equal parts.
struct Range {
  Index first, last;

  Range(Index items, Index part, Index parts) : first(items * part / parts), last(items * (part + 1) / parts) {}
};

// A sum over many items is split into at most this many partial sums.
constexpr Index kMostPartials = 64;

}  // namespace fastfusion
