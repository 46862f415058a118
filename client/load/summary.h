// From samples to figures.
#pragma once

#include <vector>

#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

// In the order of Precedes.
using Samples = google::protobuf::RepeatedPtrField<Sample>;

// By conversation, then by turn.
bool Precedes(const Sample& a, const Sample& b);

// The sample of the same request as `like`, or null if that has no answer.
const Sample* FindAnswer(const Samples& samples, const Sample& like);

// The times behind Summary's distributions, each in rising order.
struct Times {
  std::vector<double> first_token;
  std::vector<double> inter_token;
  std::vector<double> chunk_gap;
  std::vector<double> request;
};

Times TimesOf(const Samples& samples);

// Interpolates between neighbours. REQUIRES: `sorted` is not empty.
double Quantile(const std::vector<double>& sorted, double share);

Summary Summarize(const Samples& samples);

Agreement Compare(const Samples& saved, const Samples& samples);

}  // namespace kdtree::load
