// Embed, Linear, Mlp and AllReduceAddNorm.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"

namespace kdtree::check {
namespace {

void CheckEmbed(const Trial& trial, int hidden) {
  constexpr int kFirst = 32;
  constexpr int kTokens = 48;
  const std::vector<float> table = RandomValues(kTokens * hidden, /*seed=*/1);
  std::vector<Row> rows;
  std::vector<float> want;
  for (const int token : {40, kFirst - 1, kFirst, -1, 79, 80, 0, 40, 163839}) {
    rows.push_back({.token = token});
    want.resize(want.size() + hidden);
    if (token < kFirst || token >= kFirst + kTokens) continue;
    std::copy_n(&table[(token - kFirst) * hidden], hidden, want.end() - hidden);
  }
  Rig rig(trial);
  Real* out = rig.PoisonedReals(want.size());
  trial.backend().Embed({.batch = UploadLooseRows(rig, rows),
                         .table = {rig.UploadBf16(table), kTokens, hidden},
                         .first_token = kFirst,
                         .out = out});
  trial.Expect(AllSame(rig.DownloadReals(out, want.size()), want, hidden));
}

void CheckLinear(const Trial& trial, int outputs, int inputs,
                 const std::vector<int>& row_counts,
                 Format format = Format::kBf16) {
  const std::string subject =
      absl::StrFormat("%s weight %d x %d", FormatName(format), outputs, inputs);
  ExpectRowsMatch(trial.About(subject), row_counts, [&](Rig& rig) -> RunRows {
    const Matrix weight = rig.RandomMatrix(outputs, inputs, format);
    Real* x = rig.RandomReals(row_counts[0] * inputs);
    return [&, weight, x](int rows) -> std::vector<Output> {
      const size_t size = rows * outputs;
      const Real* tail = rig.Advance(x, (row_counts[0] - rows) * inputs);
      Real* out = rig.PoisonedReals(size);
      auto* logits = rig.Poisoned<float>(size);
      rig.backend().Linear({tail, rows, weight, out, nullptr});
      rig.backend().Linear({tail, rows, weight, nullptr, logits});
      // Decoding rounds each weight, which reaches the result through a sum.
      const int decoding = format == Format::kBf16 ? 0 : 2;
      return {
          {"out", rig.DownloadReals(out, size), outputs, std::max(decoding, 1)},
          {"logits", rig.Download(logits, size), outputs, decoding}};
    };
  });
}

void CheckMlp(const Trial& trial, int hidden, int width,
              const std::vector<int>& row_counts,
              Format format = Format::kBf16) {
  const std::string subject = absl::StrFormat(
      "%s, hidden %d, width %d", FormatName(format), hidden, width);
  ExpectRowsMatch(trial.About(subject), row_counts, [&](Rig& rig) -> RunRows {
    const MlpWeights weights = rig.RandomMlp(hidden, width, format);
    Real* x = rig.RandomReals(row_counts[0] * hidden);
    return [&, weights, x](int rows) -> std::vector<Output> {
      Real* out = rig.PoisonedReals(rows * hidden);
      rig.backend().Mlp({rig.Advance(x, (row_counts[0] - rows) * hidden), rows,
                         weights, out});
      // The gate counts twice, because the activation can amplify its error.
      return {{"out", rig.DownloadReals(out, rows * hidden), hidden,
               /*roundings=*/format == Format::kBf16 ? 5 : 9}};
    };
  });
}

struct AddNormCase {
  int width = 0;
  int terms = 1;
  bool first = false;
  Tap tap;  // Without its array.
};

// Expects the tap to hold its columns of the residual and nothing else.
void ExpectTap(Rig& rig, const AddNormParams& params,
               const std::vector<float>& residual) {
  const Tap& tap = params.tap;
  std::vector<float> want(params.rows * tap.out_width, kNan);
  for (int row = 0; row < params.rows; ++row) {
    std::copy_n(&residual[row * params.width + tap.column], tap.columns,
                &want[row * tap.out_width + tap.out_column]);
  }
  want = rig.DownloadReals(rig.UploadReals(want), want.size());  // Rounds it.
  rig.trial()
      .About(absl::StrFormat("tap of %d rows", params.rows))
      .Expect(AllSame(rig.DownloadReals(tap.out, want.size()), want,
                      tap.out_width));
}

void CheckAddNorm(const Trial& trial, const AddNormCase& c,
                  const std::vector<int>& row_counts) {
  const std::string subject =
      absl::StrFormat("width %d, %d terms", c.width, c.terms);
  const std::vector<float> start = RandomValues(row_counts[0] * c.width, 99);
  ExpectRowsMatch(trial.About(subject), row_counts, [&](Rig& rig) -> RunRows {
    const Norm norm = rig.RandomNorm(c.width);
    Real* terms = rig.RandomReals(row_counts[0] * c.terms * c.width);
    return [&, norm, terms](int rows) -> std::vector<Output> {
      const int size = rows * c.width;
      AddNormParams params = {
          .terms = rig.Advance(terms, (std::ssize(start) - size) * c.terms),
          .term_count = c.terms,
          .rows = rows,
          .width = c.width,
          .residual =
              c.first ? rig.Poisoned<float>(size)
                      : rig.Upload<float>({start.end() - size, start.end()}),
          .first = c.first,
          .norm = norm,
          .out = rig.PoisonedReals(size),
          .tap = c.tap};
      const bool tapped = c.tap.columns > 0;
      if (tapped) params.tap.out = rig.PoisonedReals(rows * c.tap.out_width);
      rig.backend().AllReduceAddNorm(params);
      const std::vector<float> residual = rig.Download(params.residual, size);
      if (tapped) ExpectTap(rig, params, residual);
      return {{"residual", residual, c.width, /*roundings=*/0},
              {"out", rig.DownloadReals(params.out, size), c.width,
               /*roundings=*/1}};
    };
  });
}

}  // namespace

Checks DenseChecks() {
  return {
      {"Embed", Size::kQuick,
       [](const Trial& trial) { CheckEmbed(trial, 128); }},
      {"Embed", Size::kReal,
       [](const Trial& trial) { CheckEmbed(trial, 7168); }},
      {"Linear", Size::kQuick,
       [](const Trial& trial) {
         CheckLinear(trial, 48, 128, kManyRows);
         CheckLinear(trial, 16, 32, kFewRows);
         CheckLinear(trial, 256, 96, kFewRows);
         CheckLinear(trial, 528, 256, kFewRows);
         CheckLinear(trial, 128, 2048, kFewRows);
       }},
      {"LinearInPrefill", Size::kSmall,
       [](const Trial& trial) { CheckLinear(trial, 48, 128, kPrefillRows); }},
      {"Linear", Size::kReal,
       [](const Trial& trial) {
         CheckLinear(trial, 7168, 1024, kAllRows);        // Attention's output.
         CheckLinear(trial, 1280, 7168, kAllRows);        // The drafter's QKV.
         CheckLinear(trial, 7168, 5376, {70, 33, 8, 1});  // The drafter's taps.
       }},
      {"QuantizedLinear", Size::kQuick,
       [](const Trial& trial) {
         for (const Format format : {Format::kFp8, Format::kNvfp4}) {
           CheckLinear(trial, 48, 128, kAllRows, format);
           CheckLinear(trial, 256, 96, kFewRows, format);
         }
       }},
      {"QuantizedLinearWithLongRows", Size::kSmall,
       [](const Trial& trial) {
         for (const Format format : {Format::kFp8, Format::kNvfp4}) {
           CheckLinear(trial, 16, 8224, {300, 17, 3, 1}, format);
           CheckMlp(trial, 256, 160, {300, 17, 3, 1}, format);
         }
       }},
      {"QuantizedLinear", Size::kReal,
       [](const Trial& trial) {
         CheckLinear(trial, 2112, 7168, kAllRows, Format::kFp8);
         CheckLinear(trial, 7168, 1024, kAllRows, Format::kFp8);
         CheckMlp(trial, 7168, 2304, {300, 70, 8, 1}, Format::kNvfp4);
       }},
      {"LinearAsLmHead", Size::kReal,
       [](const Trial& trial) {
         CheckLinear(trial, 20480, 7168, {33, 9, 1});
         CheckLinear(trial, 20480, 256, kAllRows);
         CheckLinear(trial, 163840, 256, kFewRows);
       }},
      {"Mlp", Size::kQuick,
       [](const Trial& trial) {
         CheckMlp(trial, 128, 32, kManyRows);
         CheckMlp(trial, 128, 96, kFewRows);
         CheckMlp(trial, 256, 256, kFewRows);
       }},
      {"MlpInPrefill", Size::kSmall,
       [](const Trial& trial) { CheckMlp(trial, 128, 64, kPrefillRows); }},
      {"Mlp", Size::kReal,
       [](const Trial& trial) { CheckMlp(trial, 7168, 2304, kAllRows); }},
      {"AddNorm", Size::kQuick,
       [](const Trial& trial) {
         const Tap tap = {
             .out_width = 96, .out_column = 48, .column = 72, .columns = 24};
         CheckAddNorm(trial, {.width = 128, .terms = 3}, kAllRows);
         CheckAddNorm(trial, {.width = 128, .first = true, .tap = tap},
                      kFewRows);
         CheckAddNorm(trial, {.width = 256, .terms = 9, .tap = tap}, kFewRows);
       }},
      {"AddNorm", Size::kReal,
       [](const Trial& trial) {
         const Tap tap = {.out_width = 5376,
                          .out_column = 1792,
                          .column = 2688,
                          .columns = 896};
         CheckAddNorm(trial, {.width = 7168, .first = true}, kAllRows);
         CheckAddNorm(trial, {.width = 8192}, kAllRows);
         CheckAddNorm(trial, {.width = 7168, .terms = 9, .tap = tap}, kAllRows);
       }},
  };
}

}  // namespace kdtree::check
