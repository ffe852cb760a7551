#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "ntu.h"

namespace fastfusion::ntu {
namespace {

constexpr int kBodyFields = 10, kJointFields = 12;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r'; }

double times_power_of_ten(double value, int exponent) {
  // Doubles hold these exactly, so a number of up to 15 digits is rounded once, as strtod would round it.
  static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                       1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
  const int size = std::abs(exponent);
  const double power = size < int(std::size(kPowers)) ? kPowers[size] : std::pow(10.0, size);
  return exponent < 0 ? value / power : value * power;
}

// A cursor over the lines of a text. Of a joint's twelve fields only the first three are converted.
class Lines {
 public:
  explicit Lines(std::string_view text) : next_(text.data()), text_end_(text.data() + text.size()) {
    if (text.substr(0, 3) == "\xef\xbb\xbf") next_ += 3;
  }

  bool advance() {
    while (next_ != text_end_) {
      const void* newline = memchr(next_, '\n', text_end_ - next_);
      at_ = next_;
      end_ = newline ? static_cast<const char*>(newline) : text_end_;
      next_ = newline ? end_ + 1 : text_end_;
      ++number_;
      if (has_field()) return true;
    }
    return false;
  }

  void require_line() {
    if (!advance()) fail("the file is cut short");
  }

  int count(const char* what, int limit) {
    require_line();
    const uint64_t value = integer(what);
    if (has_field()) fail(std::string("expected only ") + what);
    if (value > uint64_t(limit)) {
      fail(std::string(what) + " is " + std::to_string(value) + ", over the limit of " + std::to_string(limit));
    }
    return int(value);
  }

  uint64_t body_id() {
    require_line();
    const uint64_t id = integer("a body ID");
    if (1 + skip_fields() != kBodyFields) fail("expected the 10 fields that describe a body");
    return id;
  }

  void joint(float* xyz) {
    require_line();
    for (int axis = 0; axis < 3; ++axis) xyz[axis] = coordinate();
    // Only a last line can be cut without upsetting the lines after it.
    if (next_ == text_end_ ? 3 + skip_fields() != kJointFields : !has_field())
      fail("expected the 12 fields of a joint");
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::invalid_argument(number_ ? "line " + std::to_string(number_) + ": " + cause : "the file is empty");
  }

 private:
  bool has_field() {
    while (at_ != end_ && is_blank(*at_)) ++at_;
    return at_ != end_;
  }

  bool field_ended() const { return at_ == end_ || is_blank(*at_); }

  int skip_fields() {
    int fields = 0;
    for (; has_field(); ++fields) at_ = std::find_if(at_, end_, is_blank);
    return fields;
  }

  bool take(char c) { return at_ != end_ && *at_ == c && ++at_; }

  uint64_t integer(const char* what) {
    uint64_t value = 0;
    const auto [stop, error] = std::from_chars(at_, end_, value);
    at_ = stop;
    if (error != std::errc() || !field_ended()) fail(std::string("expected ") + what);
    return value;
  }

  // Appends digits to `value`, and returns how many there were. Those that do not fit are counted in `dropped`.
  int digits(uint64_t& value, int& dropped) {
    const char* start = at_;
    for (; at_ != end_ && is_digit(*at_); ++at_) {
      if (value < UINT64_MAX / 10 - 9) value = 10 * value + (*at_ - '0');
      else ++dropped;
    }
    return int(at_ - start);
  }

  // Written out because libc++ lacks from_chars for floats, and strtod follows the locale and is slow.
  float coordinate() {
    has_field();
    const bool negative = take('-');
    uint64_t mantissa = 0, power = 0;
    int exponent = 0, dropped = 0;
    const int whole = digits(mantissa, exponent);
    const int fraction = take('.') ? digits(mantissa, exponent) : 0;
    bool valid = whole + fraction > 0;
    if (!valid && end_ - at_ >= 3 && (!memcmp(at_, "NaN", 3) || !memcmp(at_, "nan", 3))) {
      at_ += 3;
      if (field_ended()) return NAN;
    }
    if (take('E') || take('e')) {
      const bool small = take('-');
      if (!small) take('+');
      valid &= digits(power, dropped) > 0;
      exponent += (small ? -1 : 1) * int(std::min<uint64_t>(power, 999));
    }
    const double value = mantissa ? times_power_of_ten(double(mantissa), exponent - fraction) : 0;
    if (!valid || !field_ended() || !(value < 1e30)) fail("expected a joint's x, y and z");
    return float(negative ? -value : value);
  }

  const char *at_ = nullptr, *end_ = nullptr, *next_, *text_end_;
  int64_t number_ = 0;
};

}  // namespace

std::vector<Track> parse(std::string_view text, int max_frames) {
  if (text.size() > INT32_MAX / 2) throw std::invalid_argument("the file is too large");
  Lines lines(text);
  std::vector<Track> tracks;
  int frame = 0;
  for (int left = lines.count("the frame count", max_frames); left > 0; --left) {
    const int bodies = lines.count("the body count", kMaxBodiesInFrame);
    for (int body = 0; body < bodies; ++body) {
      const uint64_t id = lines.body_id();
      if (lines.count("the joint count", kJoints) != kJoints) lines.fail("expected 25 joints");
      auto track = std::find_if(tracks.begin(), tracks.end(),
                                [&](const Track& t) { return t.id == id && t.frames.back() != frame; });
      if (track == tracks.end()) {
        if (tracks.size() == kMaxTracks) lines.fail("more body IDs than the limit of " + std::to_string(kMaxTracks));
        track = tracks.insert(track, Track{id, {}, {}});
      }
      float pose[kPoseSize];
      for (int joint = 0; joint < kJoints; ++joint) lines.joint(pose + 3 * joint);
      track->frames.push_back(frame);
      track->poses.insert(track->poses.end(), pose, pose + kPoseSize);
    }
    frame += bodies > 0;
  }
  if (lines.advance()) lines.fail("text follows the last frame");
  return tracks;
}

}  // namespace fastfusion::ntu
