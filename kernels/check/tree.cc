// BuildTrees and AcceptTrees, which must give the CPU's bytes; weighing and
// pruning, against ops.h taken literally.

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/noise.h"

namespace kdtree::check {
namespace {

// Token t is the candidate of rank t. Log-probabilities are eighths, so many
// nodes tie.
Candidates MakeCandidates(int stream) {
  Candidates candidates;
  for (int depth = 0; depth < kMaxTreeDepth; ++depth) {
    float logprob = 0;
    for (int rank = 0; rank < kMaxTreeBudget; ++rank) {
      const uint32_t bits = RandomBits(stream, depth * kMaxTreeBudget + rank);
      logprob -= bits % (rank == 0 ? 3 : 9) / 8.0F;
      candidates.at[depth][rank] = {rank, logprob};
    }
  }
  return candidates;
}

struct Walks {
  std::vector<Tree> trees;
  std::vector<Acceptance> acceptances;
  std::vector<Cursor> cursors;
  std::vector<ScoredToken> emitted;
};

Walks BuildAndAccept(const Trial& trial, int count) {
  std::vector<Stream> items;
  std::vector<Cursor> roots;
  std::vector<Candidates> candidates;
  std::vector<int32_t> first_rows;
  for (int s = 0; s <= count; ++s) {
    items.push_back({.slot = count - s,
                     .budget = kMaxTreeBudget - s * 16 % (kMaxTreeBudget + 16),
                     .width = s % 3 == 2 ? 1 : kMaxTreeBudget >> s % 4});
    roots.push_back({.position = 10 * s, .token = s});
    candidates.push_back(MakeCandidates(s));
    first_rows.push_back(s * kMaxTreeRows);
  }
  items.pop_back();  // The other arrays keep room for the rig's stale stream.

  // The model mostly agrees with the first candidate.
  std::vector<Choice> choices(first_rows.size() * kMaxTreeRows);
  for (size_t row = 0; row < choices.size(); ++row) {
    const int token = RandomBits(/*seed=*/1, row) % 12;
    choices[row].chosen = {std::max(token - 9, 0), -static_cast<float>(row)};
  }

  Rig rig(trial);
  const Streams streams = rig.UploadStreams(items);
  auto* trees = rig.Poisoned<Tree>(streams.capacity);
  const AcceptTreesParams accept = {
      .streams = streams,
      .trees = trees,
      .first_rows = rig.Upload(first_rows),
      .choices = rig.Upload(choices),
      .cursors = rig.Upload(roots),
      .acceptances = rig.Poisoned<Acceptance>(streams.capacity),
      .emitted = rig.Poisoned<Choice>(streams.capacity * kBlockSize)};
  trial.backend().BuildTrees({.streams = streams,
                              .cursors = accept.cursors,
                              .candidates = rig.Upload(candidates),
                              .trees = trees});
  trial.backend().AcceptTrees(accept);

  Walks walks = {rig.Download(trees, streams.capacity),
                 rig.Download(accept.acceptances, streams.capacity),
                 rig.Download(accept.cursors, streams.capacity)};
  const auto emitted = rig.Download(accept.emitted, count * kBlockSize);
  for (int i = 0; i < count * kBlockSize; ++i) {
    if (i % kBlockSize >= walks.acceptances[i / kBlockSize].accept_len)
      continue;
    walks.emitted.push_back(emitted[i].chosen);
  }
  return walks;
}

void CheckTrees(const Trial& trial, int count) {
  const Walks got = BuildAndAccept(trial, count);
  const Walks want = BuildAndAccept(trial.OnCpu(), count);
  trial.About("trees").Expect(SameBytes(got.trees, want.trees));
  trial.About("acceptances")
      .Expect(SameBytes(got.acceptances, want.acceptances));
  trial.About("cursors").Expect(SameBytes(got.cursors, want.cursors));
  trial.About("emitted tokens").Expect(SameBytes(got.emitted, want.emitted));
}

struct Built {
  std::vector<Tree> trees;
  std::vector<DraftRecord> records;
};

// Stream s has the candidates of MakeCandidates(s), and its root at 10 * s.
Built BuildAndPrune(const Trial& trial, std::vector<Stream> items,
                    Pruning pruning) {
  std::vector<Cursor> roots;
  std::vector<Candidates> candidates;
  for (int s = 0; s < std::ssize(items); ++s) {
    items[s].slot = s;
    roots.push_back({.position = 10 * s});
    candidates.push_back(MakeCandidates(s));
  }
  Rig rig(trial);
  const Streams streams = rig.UploadStreams(items);
  auto* trees = rig.Poisoned<Tree>(streams.capacity);
  auto* records = rig.Poisoned<DraftRecord>(streams.capacity);
  const Pruning* limits = rig.Upload<Pruning>({pruning});
  trial.backend().BuildTrees({.streams = streams,
                              .cursors = rig.Upload(roots),
                              .candidates = rig.Upload(candidates),
                              .trees = trees,
                              .records = records});
  trial.backend().PruneTrees({streams, records, limits, trees});
  return {rig.Download(trees, items.size()),
          rig.Download(records, items.size())};
}

// A chain holds each depth's best token, and its weights are running sums.
void CheckWeighing(const Trial& trial) {
  std::vector<Stream> items(
      5, {.budget = kMaxTreeDepth, .width = 1, .calibrated = true});
  for (int s = 0; s < std::ssize(items); ++s) {
    items[s].sampling.seed = s;
    for (int d = 0; d < kMaxTreeDepth; ++d) {
      items[s].calibration[d] = {0.5F + d / 8.0F, s * 0.75F, 1 - d / 16.0F,
                                 -s / 8.0F};
    }
  }
  const auto [trees, records] = BuildAndPrune(trial, items, {});
  for (int s = 0; s < std::ssize(items); ++s) {
    const Candidates listed = MakeCandidates(s);
    double weight = 0;
    for (int d = 0; d < kMaxTreeDepth; ++d) {
      const auto [logprob_gain, noise_gain, coverage, joint_gain] =
          items[s].calibration[d];
      std::vector<double> odds(kPoolSize);
      double total = 0;
      for (int t = 0; t < kPoolSize; ++t) {
        const double logprob = listed.at[d][t].logprob;
        const double gain =
            noise_gain + joint_gain * std::max(logprob + 7, -10.0) / 10;
        total += odds[t] = std::exp(logprob_gain * logprob +
                                    gain * Gumbel(s, 10 * s + d + 1, t));
      }
      const auto best = std::ranges::max_element(odds);
      weight += std::log(coverage * *best / total);
      const Trial about =
          trial.About(absl::StrCat("stream ", s, ", depth ", d + 1));
      about.Expect(trees[s].token[d + 1] == best - odds.begin(), "wrong token");
      about.Expect(std::abs(records[s].weight[d] - weight) < 1e-4,
                   "wrong weight");
      about.Expect(records[s].position == 10 * s &&
                       records[s].pool[d][kPoolSize - 1].logprob ==
                           listed.at[d][kPoolSize - 1].logprob,
                   "wrong record");
    }
  }
}

void CheckPruning(const Trial& trial, int count) {
  std::vector<Stream> items(count);
  for (int s = 0; s < count; ++s)
    items[s] = {.budget = (s + 2) % 5 * 8, .width = 4};
  const Built whole = BuildAndPrune(trial, items, {});
  std::vector<std::tuple<float, int, int>> ranking;
  for (int s = 0; s < count; ++s) {
    trial.Expect(whole.trees[s].actual == items[s].budget + 1,
                 "cut a tree for nothing");
    for (int node = 0; node < items[s].budget; ++node) {
      ranking.emplace_back(-whole.records[s].weight[node], s, node);
    }
  }
  std::ranges::sort(ranking);

  for (const Pruning pruning : {Pruning{.nodes = 0},
                                {.nodes = 3 * count},
                                {.min_weight = -0.5F},
                                {10 * count, -0.75F}}) {
    std::vector<int> want(count, 1);
    for (int rank = 0; rank < std::min<int>(pruning.nodes, ranking.size());
         ++rank) {
      const auto [cost, stream, node] = ranking[rank];
      if (-cost >= pruning.min_weight) ++want[stream];
    }
    std::vector<int> got;
    for (const Tree& tree : BuildAndPrune(trial, items, pruning).trees)
      got.push_back(tree.actual);
    trial.About(absl::StrCat(count, " trees, cut to ", pruning.nodes, " nodes"))
        .Expect(SameBytes(got, want));
  }
}

}  // namespace

Checks TreeChecks() {
  return {{"BuildAndAcceptTrees", Size::kQuick,
           [](const Trial& trial) { CheckTrees(trial, 12); }},
          {"BuildAndAcceptTrees", Size::kReal,
           [](const Trial& trial) { CheckTrees(trial, 255); }},
          {"WeighCandidates", Size::kQuick, CheckWeighing},
          {"PruneTrees", Size::kQuick, [](const Trial& trial) {
             CheckPruning(trial, 1);
             CheckPruning(trial, 37);
           }}};
}

}  // namespace kdtree::check
