// quorum_sample and quorum_logprobs: what a quorum of members agree on, filled up from the public model.
//
// A token's agreed probability is the quorum-th largest that the members give it. Its room is how far the
// public model's probability lies above that.
#pragma once

#include <cmath>

#include "common/mix.h"

namespace purify {

struct Quorum {
  Mixture fallback;  // the public model alone, with every option
  Stack members;
  int count, needed;

  PURIFY_INLINE const Matrix& public_logits() const { return fallback.logits[0]; }

  // Members come first, and the public model last.
  PURIFY_INLINE Matrix model(int m) const { return m < count ? members[m] : public_logits(); }

  // The agreed probability is also the one of this rank, counted from the least likely.
  PURIFY_INLINE int rank() const { return count - needed + 1; }
};

struct QuorumSampleArgs {
  Quorum quorum;
  Randomness randomness;
  int64_t* tokens;
  float* logprobs;
};

struct QuorumLogprobsArgs {
  Quorum quorum;
  float* logprobs;
  int64_t width;
};

struct QuorumOptions {
  double before, after;  // the temperature on every model, and the one on their agreement
  bool valid, votes;
  bool shaped;  // whether anything acts on the agreement

  PURIFY_INLINE QuorumOptions(const Quorum& quorum, int64_t row) {
    const RowOptions options(quorum.fallback, row);
    before = smaller(options.temperature, 1.0), after = larger(options.temperature, 1.0);
    valid = options.valid, votes = quorum.fallback.temperature[row] == 0;
    shaped = after > 1 || options.filtered() || quorum.fallback.allowed.data;
  }
};

// Over some of a row's tokens.
template <class Real>
struct QuorumSums {
  Real agreed, room, base;  // the last is the public model's mass
};

// The agreement: q = agreed * a + room * max(0, p - a) + base * p, where p is the public probability.
class QuorumWeights {
 public:
  PURIFY_INLINE explicit QuorumWeights(const QuorumSums<double>& row) {
    // Members that are alike agree on a mass of exactly 1. Its rounding must not bring the public model in.
    constexpr double kRounding = 1e-6;
    if (row.agreed >= 1 - kRounding) {
      agreed_ = static_cast<float>(1 / row.agreed);
    } else if (row.agreed > 0.5 + kRounding / 2) {
      const double gate = smaller(10 * row.agreed - 5, 1.0);
      agreed_ = static_cast<float>(gate), base_ = static_cast<float>(1 - gate);
      room_ = static_cast<float>(gate * smaller((1 - row.agreed) / row.room, 1.0));
    } else {
      base_ = 1;
    }
  }

  PURIFY_INLINE bool shut() const { return agreed_ == 0; }              // q is the public model's
  PURIFY_INLINE bool full() const { return room_ == 0 && base_ == 0; }  // q is a, scaled
  PURIFY_INLINE float scale() const { return agreed_; }

  template <class Real>
  PURIFY_INLINE Real mass(const QuorumSums<Real>& sums) const {
    return agreed_ * sums.agreed + room_ * sums.room + base_ * sums.base;
  }

  // q over the larger of a and p, given the smaller over the larger. Never 0 unless shut or full.
  template <class Condition, class T>
  PURIFY_INLINE T over_ceiling(Condition has_room, T ratio) const {
    return has_room ? (agreed_ - room_) * ratio + (room_ + base_) : base_ * ratio + agreed_;
  }

 private:
  float agreed_ = 0, room_ = 0, base_ = 0;
};

// Log-probabilities are multiplied by this. It outweighs their rounding, which could otherwise lift a very
// unlikely token past its ceiling.
constexpr float kErrLow = 1 + 0x1p-21f;

}  // namespace purify
