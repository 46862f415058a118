// Draws follow the distribution that they should.

#include "kernels/check/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/noise.h"
#include "tests/kernels/rig.h"
#include "tests/kernels/suites.h"

namespace kdtree {
namespace {

// Pearson's statistic for draws that should follow `odds`.
double ChiSquare(const std::vector<int>& counts,
                 const std::vector<double>& odds) {
  const double scale = std::reduce(counts.begin(), counts.end()) /
                       std::reduce(odds.begin(), odds.end());
  double statistic = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    statistic += std::pow(counts[i] - odds[i] * scale, 2) / (odds[i] * scale);
  }
  return statistic;
}

// With four degrees of freedom, chance exceeds this one time in a thousand.
constexpr double kChiSquareLimit = 18.47;

// Each case leaves five tokens of the sixteen, whose logits fall by 0.25.
TEST_P(OpsTest, Scenario1_7_SampleFollowsTheDistributionUnderEachOption) {
  struct Case {
    Sampling sampling;
    TokenState second;           // The state of token 1.
    std::vector<double> logits;  // Over the temperature; by token.
    bool steep = false;          // Puts the other eleven out of reach.
  };
  const Case cases[] = {
      // Four tokens hold 86% of the probability, and five 92%.
      {{.temperature = 0.5F, .top_p = 0.9F}, {}, {0, -0.5, -1, -1.5, -2}},
      {{.temperature = 2, .top_k = 5}, {}, {0, -0.125, -0.25, -0.375, -0.5}},
      {{.min_p = 0.33F}, {}, {0, -0.25, -0.5, -0.75, -1}},
      {{.top_k = 5}, {.bias = 1}, {0, 0.75, -0.5, -0.75, -1}},
      {{.top_k = 5, .frequency_penalty = 0.25F},
       {.emitted = 3},
       {0, -1, -0.5, -0.75, -1}},
      {{.top_k = 5, .presence_penalty = -1},
       {.emitted = 3},
       {0, 0.75, -0.5, -0.75, -1}},
      {{.top_k = 5, .repetition_penalty = 4},
       {.in_prompt = 1},
       {0, -1, -0.5, -0.75, -1}},
      {{.top_k = 5}, {.stops = 1}, {0, -INFINITY, -0.5, -0.75, -1, -1.25}},
      {{}, {}, {0, -0.25, -0.5, -0.75, -1}, /*steep=*/true},
      {{.temperature = 0.5F, .frequency_penalty = 0.25F},
       {.bias = 1, .emitted = 2},
       {0, 0.5, -1, -1.5, -2},
       /*steep=*/true},
  };
  constexpr int kStreams = 250;
  const Scene scene({.trees = std::vector<TreeShape>(kStreams)});
  for (const Case& c : cases) {
    SCOPED_TRACE(&c - cases);
    std::vector<float> logits(16, -50);
    for (int token = 0; token < (c.steep ? 5 : 16); ++token)
      logits[token] = -0.25F * token;
    check::Adjustments adjust = {.states = std::vector<TokenState>(16)};
    adjust.states[1] = c.second;
    std::vector<Stream> streams(
        kStreams, {.sampling = c.sampling, .adjusted = true, .min_length = 2});
    std::vector<int> drawn;
    for (uint64_t seed = 0; seed < 1000;) {
      for (Stream& stream : streams) stream.sampling.seed = seed++;
      for (const Choice& choice :
           check::RunSample(TrialOf(backend()), scene, streams,
                            check::LogitRows(kStreams, logits), 0, 1, adjust)) {
        drawn.push_back(choice.chosen.token);
      }
    }
    std::vector<int> counts;
    std::vector<double> odds;
    for (int token = 0; token < std::ssize(c.logits); ++token) {
      if (std::isinf(c.logits[token])) continue;
      counts.push_back(std::ranges::count(drawn, token));
      odds.push_back(std::exp(c.logits[token]));
    }
    EXPECT_EQ(std::reduce(counts.begin(), counts.end()), 1000);
    EXPECT_LT(ChiSquare(counts, odds), kChiSquareLimit);
  }
}

TEST(NoiseTest, GumbelDrawsFollowTheOddsOverSeedsAndOverPositions) {
  const std::vector<double> odds = {0.6, 0.25, 0.1, 0.049, 0.001};
  const std::vector<int> tokens = {0, 1, 2, 3, 4};
  for (const bool over_seeds : {true, false}) {
    std::vector<int> counts(odds.size());
    for (int i = 0; i < 200000; ++i) {
      ++counts[std::ranges::max(tokens, {}, [&](int token) {
        return std::log(odds[token]) +
               (over_seeds ? Gumbel(i, 7, token) : Gumbel(7, i, token));
      })];
    }
    EXPECT_LT(ChiSquare(counts, odds), kChiSquareLimit);
  }
}

}  // namespace
}  // namespace kdtree
