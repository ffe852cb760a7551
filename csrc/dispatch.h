// From a job's run-time types to the code compiled for them.
#pragma once

#include "skeleton.h"

namespace fastfusion {

template <class Out, int kAxes, bool kConfidence>
struct SkeletonBody {
  template <class Team>
  static PORTABLE void run(const Store& store, const Batch& batch, const SkeletonSettings& settings, int slot,
                           Team& team) {
    SkeletonClip<kAxes, kConfidence, Team>(store, batch, settings, slot, team).template write<Out>();
  }
};

template <class Out>
struct InertialBody {
  template <class Team>
  static PORTABLE void run(const Store& store, const Batch& batch, const InertialSettings& settings, int slot,
                           Team& team) {
    cut_inertial<Out>(store, batch, settings, slot, team);
  }
};

template <class Out, class Launch>
void with_body(const Store& store, const SkeletonSettings& settings, Launch launch) {
  const bool confidence = store.channels > settings.axes;
  if (settings.axes == 3)
    return confidence ? launch(SkeletonBody<Out, 3, true>{}) : launch(SkeletonBody<Out, 3, false>{});
  return confidence ? launch(SkeletonBody<Out, 2, true>{}) : launch(SkeletonBody<Out, 2, false>{});
}

template <class Out, class Launch>
void with_body(const Store&, const InertialSettings&, Launch launch) {
  launch(InertialBody<Out>{});
}

// Calls `launch` with the body that serves this job.
template <class Settings, class Launch>
void dispatch(const Store& store, const Batch& batch, const Settings& settings, Launch launch) {
  switch (batch.precision) {
    case Precision::kFloat32: return with_body<float>(store, settings, launch);
    case Precision::kBFloat16: return with_body<BFloat16>(store, settings, launch);
    case Precision::kFloat16: return with_body<Float16>(store, settings, launch);
  }
}

}  // namespace fastfusion
