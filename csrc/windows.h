// Finding a clip in the store, and cutting windows from it around relative times that all modalities share.
#pragma once

#include "draws.h"

namespace fastfusion {

struct Clip {
  const float* values = nullptr;
  int frames = 0, bodies = 0, row_size = 0;
  // What stands where there is no data. A GPU cannot raise an error, so an index outside the store gives NaN.
  float blank = NAN;

  PORTABLE Clip(const Store& store, int64_t index) {
    if (index < 0 || index >= store.clips) return;
    blank = 0;
    row_size = store.joints * store.channels;
    values = store.values + store.offsets[index] * row_size;
    frames = store.frames[index];
    bodies = frames ? int(store.offsets[index + 1] - store.offsets[index]) / frames : 0;
  }

  PORTABLE const float* row(int body, int frame) const { return values + (int64_t(body) * frames + frame) * row_size; }
};

// The source of one frame of one window. Windows that pass an end of the clip repeat the frame there.
PORTABLE int window_frame(const Batch& batch, int slot, int step, int frame, int clip_frames) {
  const float time = fminf(fmaxf(batch.times[slot * batch.steps + step], 0), 1);
  const int64_t centre = lesser(int(time * clip_frames), clip_frames - 1);
  return lesser<int64_t>(greater<int64_t>(centre + int64_t(frame - batch.frames / 2) * batch.stride, 0),
                         clip_frames - 1);
}

template <class Out, class Team>
PORTABLE void cut_inertial(const Store& store, const Batch& batch, const InertialSettings& settings, int slot,
                           Team& team) {
  const Clip clip(store, batch.indices[slot]);
  const Draws draws(batch.key, slot);
  const bool rotated = draws.training && settings.rotation > 0, noisy = draws.training && settings.noise > 0;
  const Matrix rotation = random_rotation(draws, Purpose::kSensorAngle, settings.rotation, RotationAxes::kXYZ, false);
  const Strides& strides = batch.strides;

  for (int step = team.rows().first; step < batch.steps; step += team.rows().step) {
    Out* window = static_cast<Out*>(batch.out) + slot * strides.clip + step * strides.step;
    for (int channel = 0; channel < store.channels; ++channel) {
      const float gain = 1 + draws.within(settings.scale, Purpose::kSensorGain, channel);
      const int axis = channel % 3;
      for (int frame = team.lanes().first; frame < batch.frames; frame += team.lanes().step) {
        float value = clip.blank;
        if (clip.frames) {
          const int source = window_frame(batch, slot, step, frame, clip.frames);
          const float* triple = clip.row(0, source) + channel - axis;
          value = rotated ? rotation.apply(axis, triple[0], triple[1], triple[2]) : triple[axis];
          value = (gain * value - settings.mean[channel]) / settings.deviation[channel];
          // Keyed by the source sample, so that overlapping windows see one noisy signal.
          if (noisy)
            value += settings.noise * draws.bell(Purpose::kSensorNoise, int64_t(source) * store.channels + channel);
        }
        window[frame * strides.frame + channel * strides.channel] = Out(value);
      }
    }
  }
}

}  // namespace fastfusion
