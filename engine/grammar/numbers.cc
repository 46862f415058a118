#include "engine/grammar/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

struct Bound {
  const char* keyword;
  bool lower;
  bool exclusive;
};

constexpr Bound kBounds[] = {{"minimum", true, false},
                             {"exclusiveMinimum", true, true},
                             {"maximum", false, false},
                             {"exclusiveMaximum", false, true}};

// The library's integers have 64 bits and a sign.
constexpr double kLargestInteger = 9e18;

// It writes a bounded number with at most six decimals.
constexpr double kStepsPerUnit = 1e6;

// A bound that lets no more integers through than `value` does.
std::optional<int64_t> WholeBound(const Bound& bound, const Json& value) {
  const double given = value.get<double>();
  if (value.is_number_integer() && std::abs(given) <= kLargestInteger) {
    return value.get<int64_t>();
  }
  if ((bound.lower ? given : -given) > kLargestInteger) return std::nullopt;
  const double held = std::clamp(given, -kLargestInteger, kLargestInteger);
  return static_cast<int64_t>(bound.lower == bound.exclusive ? std::floor(held)
                                                             : std::ceil(held));
}

// If the library can write no number in a range, it allows an empty text.
bool HasRoom(const Json& bounds) {
  const double above = bounds.value("exclusiveMinimum", -HUGE_VAL);
  const double below = bounds.value("exclusiveMaximum", HUGE_VAL);
  const double least = std::max(above, bounds.value("minimum", -HUGE_VAL));
  const double most = std::min(below, bounds.value("maximum", HUGE_VAL));
  if (most - least > 2 / kStepsPerUnit) return true;
  const auto fits = [&](double steps) {
    const double number = steps / kStepsPerUnit;
    return number > above && number >= least && number <= most &&
           number < below;
  };
  const double nearest = std::round(least * kStepsPerUnit);
  return fits(nearest) || fits(nearest + 1);
}

}  // namespace

std::optional<Json> SoundBounds(const Json& schema, bool integer) {
  Json bounds = Json::object();
  for (const Bound& bound : kBounds) {
    const auto value = schema.find(bound.keyword);
    if (value == schema.end()) continue;
    if (!value->is_number()) return std::nullopt;
    bounds[bound.keyword] = *value;
    if (!integer) continue;
    const std::optional<int64_t> whole = WholeBound(bound, *value);
    if (!whole) return std::nullopt;
    bounds[bound.keyword] = *whole;
  }
  if (!integer && !HasRoom(bounds)) return std::nullopt;
  return std::make_optional(bounds);
}

bool HoldsHugeNumber(const Json& value) {
  if (value.is_structured()) {
    return std::any_of(value.begin(), value.end(), HoldsHugeNumber);
  }
  if (value.is_number_unsigned()) return value.get<uint64_t>() > INT64_MAX;
  // The parser makes a float of an integer that no 64 bits hold.
  return value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63;
}

}  // namespace kdtree
