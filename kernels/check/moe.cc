// PackExperts and Moe.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"

namespace kdtree::check {
namespace {

struct MoeCase {
  int hidden = 128;
  int experts = 8;
  int width = 32;
  int shared_width = width;
  int top_k = 2;
  bool normalize = true;
  float bias_radius = 0.1F;  // A large one sends all rows to the same experts.
  Format format = Format::kInt4;
  Format shared_format = Format::kBf16;
  int groups = 1;
  int top_groups = 1;
  bool padded = true;  // Some rows are padding.
};

constexpr float kRoutedScale = 2.827F;
constexpr Format kOtherFormats[] = {Format::kFp8, Format::kNvfp4,
                                    Format::kBf16};

// Packed in two uneven parts, the later one first.
ExpertBank RandomBank(Rig& rig, const MoeCase& c) {
  ExpertBank bank = {nullptr, c.experts, c.hidden, c.width, c.format};
  bank.data =
      rig.Poisoned<std::byte>(c.experts * rig.backend().ExpertBytes(bank));
  for (const auto& [first, count] : {std::pair{3, c.experts - 3}, {0, 3}}) {
    rig.backend().PackExperts(
        {.experts = rig.RandomMlp(c.hidden, c.width, c.format, count),
         .first = first,
         .count = count,
         .bank = bank});
  }
  return bank;
}

struct Router {
  explicit Router(const MoeCase& c)
      : matrix(RandomValues(RoundUp(c.experts, 16) * c.hidden, /*seed=*/101,
                            std::sqrt(3.0F / c.hidden))),
        // Keys are negative, so a key of zero from nowhere would win.
        bias(RandomValues(c.experts, /*seed=*/102, c.bias_radius, -2)) {}

  std::vector<float> matrix;
  std::vector<float> bias;
};

MoeWeights UploadWeights(Rig& rig, const MoeCase& c, const Router& router) {
  return {.router = {rig.UploadBf16(router.matrix), RoundUp(c.experts, 16),
                     c.hidden},
          .bias = rig.Upload(router.bias),
          .top_k = c.top_k,
          .normalize = c.normalize,
          .scale = kRoutedScale,
          .routed = RandomBank(rig, c),
          .shared = rig.RandomMlp(c.hidden, c.shared_width, c.shared_format),
          .groups = c.groups,
          .top_groups = c.top_groups};
}

using Keys = std::vector<std::pair<double, int>>;

constexpr double kLeastGap = 1e-4;

// The keys of the best groups, or none if the last of those nearly ties.
Keys KeepBestGroups(const MoeCase& c, const Keys& keys) {
  if (c.top_groups == c.groups) return keys;
  const int size = c.experts / c.groups;
  std::vector<std::pair<double, Keys>> groups;
  for (auto first = keys.begin(); first != keys.end(); first += size) {
    Keys group(first, first + size);
    std::ranges::sort(group, std::greater());
    groups.emplace_back(group[0].first + group[1].first, group);
  }
  std::ranges::sort(groups, std::greater());
  Keys kept;
  if (groups[c.top_groups - 1].first - groups[c.top_groups].first < kLeastGap) {
    return kept;
  }
  for (const auto& [score, group] : std::span(groups).first(c.top_groups)) {
    kept.insert(kept.end(), group.begin(), group.end());
  }
  return kept;
}

// A row's experts by FP64 keys, or none if two that matter are so close that
// the order of an FP32 sum could swap them.
std::vector<int> ClearChoice(const MoeCase& c, const Router& router,
                             const std::vector<float>& x) {
  Keys keys(c.experts);
  for (int expert = 0; expert < c.experts; ++expert) {
    const double logit = std::inner_product(
        x.begin(), x.end(), &router.matrix[expert * c.hidden], 0.0);
    keys[expert] = {1 / (1 + std::exp(-logit)) + router.bias[expert], expert};
  }
  keys = KeepBestGroups(c, keys);
  if (keys.empty()) return {};
  std::ranges::sort(keys, std::greater());
  std::vector<int> experts;
  for (int k = 0; k < c.top_k; ++k) {
    if (k + 1 < std::ssize(keys) &&
        keys[k].first - keys[k + 1].first < kLeastGap)
      return {};
    experts.push_back(keys[k].second);
  }
  return experts;
}

struct MoeResult {
  std::vector<int> experts;
  std::vector<float> weights;
  std::vector<float> terms;
};

MoeResult RunMoe(Rig& rig, const MoeWeights& weights, const Real* x,
                 const std::vector<Row>& rows) {
  const size_t hidden = weights.routed.hidden;
  const size_t row_size = (weights.top_k + 1) * hidden;
  auto* routes = rig.Poisoned<Route>(rows.size() * weights.top_k);
  Real* terms = rig.PoisonedReals(rows.size() * row_size);
  rig.backend().Moe({x, UploadLooseRows(rig, rows), weights, routes, terms});

  MoeResult result = {.terms =
                          rig.DownloadReals(terms, rows.size() * row_size)};
  for (const Route route : rig.Download(routes, rows.size() * weights.top_k)) {
    result.experts.push_back(route.expert);
    result.weights.push_back(route.weight);
  }
  // The shared term of padding may be any finite value.
  for (size_t r = 0; r < rows.size(); ++r) {
    if (!rows[r].is_padding()) continue;
    float* shared = &result.terms[(r + 1) * row_size - hidden];
    for (float& value : std::span(shared, hidden)) value *= 0;
  }
  return result;
}

std::vector<Row> RowsOf(const MoeCase& c, int count) {
  return c.padded ? LooseRows(count, /*context=*/1)
                  : std::vector<Row>(count, {.token = 0});
}

void CheckMoe(const Trial& trial, const MoeCase& c,
              const std::vector<int>& row_counts) {
  const std::string subject =
      absl::StrFormat("hidden %d, %d %s experts of width %d, top %d", c.hidden,
                      c.experts, FormatName(c.format), c.width, c.top_k);
  // Rows with a near tie are drawn again, so that routes must match exactly.
  const Router router(c);
  const std::vector<Row> all_rows = RowsOf(c, row_counts[0]);
  std::vector<float> inputs(all_rows.size() * c.hidden);
  std::vector<int> choices(all_rows.size() * c.top_k, -1);
  const size_t work = size_t{10} * c.experts * c.hidden;
  ParallelRanges(all_rows.size(), work, [&](size_t first, size_t end) {
    for (size_t r = first; r < end; ++r) {
      std::vector<float> x;
      std::vector<int> experts;
      for (uint64_t seed = 1000 + r; experts.empty(); seed += all_rows.size()) {
        x = RandomValues(c.hidden, seed);
        experts = ClearChoice(c, router, x);
      }
      std::ranges::copy(x, &inputs[r * c.hidden]);
      if (!all_rows[r].is_padding())
        std::ranges::copy(experts, &choices[r * c.top_k]);
    }
  });

  ExpectRowsMatch(trial.About(subject), row_counts, [&](Rig& rig) -> RunRows {
    const MoeWeights weights = UploadWeights(rig, c, router);
    Real* x = rig.UploadReals(inputs);
    return [&, weights, x](int rows) -> std::vector<Output> {
      MoeResult got = RunMoe(rig, weights,
                             rig.Advance(x, (row_counts[0] - rows) * c.hidden),
                             RowsOf(c, rows));
      rig.trial()
          .About(absl::StrFormat("routes of %d rows", rows))
          .Expect(SameBytes(got.experts,
                            {choices.end() - rows * c.top_k, choices.end()}));
      // The roundings of an MLP, and those of its dequantized weights.
      return {{"weights", std::move(got.weights), c.top_k, /*roundings=*/0},
              {"terms", std::move(got.terms), c.hidden, /*roundings=*/9}};
    };
  });
}

// The bias chooses without weighing, and ties go to the lower index.
void CheckMoeBiasAndTies(const Trial& trial) {
  const MoeCase c = {.experts = 40, .top_k = 4};
  Router router(c);
  std::ranges::fill(router.bias, 0);
  router.bias[0] = -1;
  router.bias[5] = router.bias[37] = 1;
  router.bias[39] = 2;
  Rig rig(trial);
  // With no input, every score is a half.
  const MoeResult got =
      RunMoe(rig, UploadWeights(rig, c, router),
             rig.UploadReals(std::vector<float>(c.hidden)), LooseRows(1, 1));
  trial.About("routes").Expect(SameBytes(got.experts, {39, 5, 37, 1}));
  trial.About("weights").Expect(AllClose(
      got.weights, std::vector(4, kRoutedScale / 4), 4, {.of_value = 0x1p-22}));
}

}  // namespace

Checks MoeChecks() {
  return {
      {"Moe", Size::kQuick,
       [](const Trial& trial) {
         CheckMoe(trial, {}, kManyRows);
         CheckMoe(trial, {.hidden = 256, .experts = 4, .width = 256}, kFewRows);
         CheckMoe(trial, {.experts = 40, .shared_width = 64, .top_k = 8},
                  kFewRows);
         CheckMoe(trial, {.width = 96, .top_k = 1, .normalize = false},
                  kFewRows);
       }},
      {"MoeWithCrowdedExperts", Size::kSmall,
       [](const Trial& trial) {
         CheckMoe(trial, {.bias_radius = 8}, {130, 33, 1});
         for (const Format format : {Format::kInt4, Format::kFp8}) {
           CheckMoe(trial,
                    {.experts = 4,
                     .bias_radius = 64,
                     .format = format,
                     .padded = false},
                    {kSameBitsRows, 1});
         }
       }},
      {"MoeInPrefill", Size::kQuick,
       [](const Trial& trial) { CheckMoe(trial, {}, kPrefillRows); }},
      {"MoeWithManyVisitsInPrefill", Size::kSmall,
       [](const Trial& trial) {
         CheckMoe(trial, {.hidden = 256, .experts = 4, .width = 256},
                  kPrefillRows);
         CheckMoe(trial, {.width = 160, .bias_radius = 8}, kPrefillRows);
       }},
      {"MoeWithUnevenVisitsInPrefill", Size::kSmall,
       [](const Trial& trial) {
         // Groups of most sizes, in the kernels for many tiles and for few.
         for (const int top_k : {8, 4}) {
           MoeCase c = {.experts = 48, .top_k = top_k, .bias_radius = 0.2F};
           CheckMoe(trial, c, kPrefillRows);
           for (const Format format : kOtherFormats) {
             c.format = format;
             CheckMoe(trial, c, kPrefillRows);
           }
         }
       }},
      {"Moe", Size::kReal,
       [](const Trial& trial) {
         CheckMoe(trial,
                  {.hidden = 7168, .experts = 48, .width = 256, .top_k = 8},
                  kAllRows);
       }},
      {"MoeWithAllExperts", Size::kReal,
       [](const Trial& trial) {
         MoeCase c = {.hidden = 256, .experts = 384, .width = 256, .top_k = 8};
         CheckMoe(trial, c, kAllRows);
         c.bias_radius = 8;
         CheckMoe(trial, c, kAllRows);
       }},
      {"MoeInOtherFormats", Size::kQuick,
       [](const Trial& trial) {
         for (const Format format : kOtherFormats) {
           CheckMoe(trial,
                    {.width = 96, .format = format, .shared_format = format},
                    {300, 70, 17, 1});
         }
       }},
      {"MoeWithWideExperts", Size::kSmall,
       [](const Trial& trial) {
         for (const Format format : kOtherFormats) {
           CheckMoe(trial,
                    {.hidden = 256,
                     .experts = 4,
                     .width = 480,
                     .shared_width = 32,
                     .format = format},
                    {300, 17, 1});
         }
       }},
      {"MoeInGroups", Size::kSmall,
       [](const Trial& trial) {
         CheckMoe(trial,
                  {.experts = 40,
                   .width = 128,
                   .top_k = 8,
                   .groups = 8,
                   .top_groups = 3},
                  {300, 17, 1});
         CheckMoe(trial, {.top_k = 4, .groups = 4, .top_groups = 2}, kFewRows);
       }},
      {"MoeInOtherFormats", Size::kReal,
       [](const Trial& trial) {
         for (const Format format : kOtherFormats) {
           CheckMoe(trial,
                    {.hidden = 7168,
                     .experts = 12,
                     .width = 256,
                     .top_k = 4,
                     .format = format,
                     .shared_format = format},
                    {300, 70, 8, 1});
         }
       }},
      {"MoeOfDeepSeek", Size::kReal,
       [](const Trial& trial) {
         CheckMoe(trial,
                  {.experts = 256,
                   .top_k = 8,
                   .format = Format::kFp8,
                   .groups = 8,
                   .top_groups = 4},
                  kAllRows);
       }},
      {"MoeOfMoonlight", Size::kReal,
       [](const Trial& trial) {
         CheckMoe(trial,
                  {.hidden = 2048,
                   .experts = 16,
                   .width = 1408,
                   .shared_width = 2816,
                   .top_k = 6,
                   .format = Format::kBf16},
                  {260, 70, 8, 1});
       }},
      {"MoeBiasAndTies", Size::kSmall, CheckMoeBiasAndTies},
  };
}

}  // namespace kdtree::check
