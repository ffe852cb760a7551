// MCANet's fusion of x [batch, modality, step, channel], whose channels are neighbours.
#include <vector>

#include "export.h"

namespace fastfusion {
namespace {

constexpr float kLeastNorm = 1e-8f;

// The tokens of one step, beside the first of them that is present.
class Step {
 public:
  Step(const Tensor& x, const Tensor* mask) : x_(x), mask_(mask), channels_(x.size[3]), tokens_(x.size[1]) {}

  // `cosines` is [batch, modality, step].
  void forward(Index b, Index t, const Tensor fused, const Tensor& cosines) {
    compare(b, t);
    for (Index c = 0; c < channels_; c += kLanes) {
      Vec total{};
      for (const Token& token : tokens_) {
        if (token.present) total += token.weight * x_.load(token.offset + c, channels_ - c);
      }
      fused.store(fused.at(b, t) + c, channels_ - c, total);
    }
    for (Index n = 0; n < x_.size[1]; ++n) cosines.floats()[cosines.at(b, n, t)] = tokens_[n].cosine;
  }

  void backward(Index b, Index t, const Tensor dfused, const Tensor& dcosines, const Tensor dx) {
    compare(b, t);
    for (Index n = 0; n < x_.size[1]; ++n) {
      Token& token = tokens_[n];
      if (!token.present || &token == lead_) continue;
      const float dweight = dot(dfused, dfused.at(b, t), token.offset);
      const float dcosine = dcosines.floats()[dcosines.at(b, n, t)] + dweight * token.weight * (1 - token.weight);
      token.cross = dcosine / token.norm / lead_->norm;
      // A norm that is held at its least has no gradient.
      for (Token* end : {&token, lead_}) {
        if (end->norm > kLeastNorm) end->own -= dcosine * token.cosine / end->norm / end->norm;
      }
    }
    for (Index c = 0; c < channels_; c += kLanes) {
      const Index count = channels_ - c;
      const Vec incoming = dfused.load(dfused.at(b, t) + c, count);
      const Vec lead = lead_ ? x_.load(lead_->offset + c, count) : Vec{};
      Vec for_lead{};
      for (Index n = x_.size[1] - 1; n >= 0; --n) {  // the lead comes last of those present
        const Token& token = tokens_[n];
        Vec gradient{};
        if (token.present) {
          const Vec value = x_.load(token.offset + c, count);
          gradient = token.weight * incoming + token.own * value + (&token == lead_ ? for_lead : token.cross * lead);
          for_lead += token.cross * value;
        }
        dx.store(dx.at(b, n, t) + c, count, gradient);
      }
    }
  }

 private:
  struct Token {
    Index offset;
    bool present;
    float norm = 0, cosine = 0, weight = 1;
    float own = 0, cross = 0;  // how much of itself its gradient holds, and how much of the lead
  };

  INLINE float dot(const Tensor other, Index other_offset, Index offset) const {
    Vec total{};
    for (Index c = 0; c < channels_; c += kLanes) {
      total += other.load(other_offset + c, channels_ - c) * x_.load(offset + c, channels_ - c);
    }
    return sum(total);
  }

  void compare(Index b, Index t) {
    lead_ = nullptr;
    for (Index n = 0; n < x_.size[1]; ++n) {
      Token& token = tokens_[n] = {x_.at(b, n, t), !mask_ || mask_->bytes()[mask_->at(b, n, t)]};
      if (!token.present) continue;
      token.norm = std::max(std::sqrt(dot(x_, token.offset, token.offset)), kLeastNorm);
      if (!lead_) {
        lead_ = &token;
        continue;
      }
      token.cosine = dot(x_, lead_->offset, token.offset) / token.norm / lead_->norm;
      token.weight = 1 / (1 + std::exp(-token.cosine));
    }
  }

  const Tensor x_, *mask_;
  const Index channels_;
  std::vector<Token> tokens_;
  Token* lead_ = nullptr;
};

template <class Visit>
void each_step(const Pool& pool, const Tensor& x, const Tensor* mask, Visit visit) {
  const Index steps = x.size[2];
  for_each_task(pool, x.size[0] * steps, x.size[0] * x.size[1] * steps * x.size[3], [&] {
    return [&, step = Step(x, mask)](Index task) mutable { visit(step, task / steps, task % steps); };
  });
}

void align_forward(const Pool& pool, const Tensor& x, const Tensor* mask, const Tensor& fused, const Tensor& cosines) {
  each_step(pool, x, mask, [&](Step& step, Index b, Index t) { step.forward(b, t, fused, cosines); });
}

void align_backward(const Pool& pool, const Tensor& x, const Tensor* mask, const Tensor& dfused, const Tensor& dcosines,
                    const Tensor& dx) {
  each_step(pool, x, mask, [&](Step& step, Index b, Index t) { step.backward(b, t, dfused, dcosines, dx); });
}

EXPORT(align_forward);
EXPORT(align_backward);

}  // namespace
}  // namespace fastfusion
