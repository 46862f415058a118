// The bookkeeping of a step: pages, rows, trees and the accepted path.

#include <algorithm>

#include "base/check.h"
#include "kernels/adjust.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/vectors.h"
#include "kernels/tree.h"
#include "kernels/weigh.h"

namespace kdtree::cpu {
namespace {

void CopyCell(const KvPool& pool, int from, int to) {
  if (!pool.share.Holds(to)) return;
  for (int layer = 0; layer < pool.layers; ++layer) {
    std::copy_n(CellOf(pool, layer, pool.share.Place(from)), pool.width,
                CellOf(pool, layer, pool.share.Place(to)));
  }
}

Candidates Weigh(const Stream& stream, int root_position,
                 const Candidates& listed) {
  Candidates weighed;
  for (int d = 0; d < kMaxTreeDepth; ++d) {
    const Calibration& calibration = stream.calibration[d];
    float scores[kPoolSize];
    for (int i = 0; i < kPoolSize; ++i) {
      scores[i] =
          Evidence::For(listed.at[d][i], root_position + d + 1, stream.sampling)
              .Score(calibration);
    }
    for (int i = 0; i < kPoolSize; ++i) {
      PlaceCandidate(scores, i, listed.at[d][i].token, calibration.coverage,
                     weighed.at[d]);
    }
  }
  return weighed;
}

}  // namespace

void CpuBackend::ApplyPlan(const ApplyPlanParams& params) {
  const PageTable& table = params.page_table;
  for (const PageGrant& grant : std::span(params.grants, params.grant_count)) {
    table.pages[grant.slot * table.pages_per_slot + grant.index] = grant.page;
  }
  for (const CursorReset& reset :
       std::span(params.resets, params.reset_count)) {
    params.cursors[reset.slot] = reset.cursor;
  }
}

void CpuBackend::DraftBlocks(const DraftBlocksParams& params) {
  for (int r = 0; r < params.streams.capacity * kBlockSize; ++r) {
    params.rows[r] = BlockRow(params, r / kBlockSize, r % kBlockSize);
  }
}

void CpuBackend::BuildTrees(const BuildTreesParams& params) {
  TreeWorkspace workspace;
  for (int s = 0; s < *params.streams.count; ++s) {
    const Stream& stream = params.streams.items[s];
    Tree& tree = params.trees[s];
    for (int row = 0; row < kMaxTreeRows; ++row) ClearTreeRow(tree, row);
    const Cursor root = params.cursors[stream.slot];
    const Candidates& listed = params.candidates[s];
    const bool weighs = stream.calibrated && stream.budget > 0;
    GrowTree(stream, root.token,
             weighs ? Weigh(stream, root.position, listed) : listed,
             params.depths, workspace, tree);
    if (params.records == nullptr) continue;

    DraftRecord& record = params.records[s];
    record.position = root.position;
    record.nodes = tree.actual - 1;
    std::transform(workspace.weight + 1, workspace.weight + tree.actual,
                   record.weight, RecordedWeight);
    for (int d = 0; d < params.depths; ++d) {
      std::copy_n(listed.at[d], std::min(stream.listed(), kPoolSize),
                  record.pool[d]);
    }
  }
}

void CpuBackend::PruneTrees(const PruneTreesParams& params) {
  const int streams = *params.streams.count;
  for (int s = 0; s < streams; ++s) {
    const DraftRecord& record = params.records[s];
    params.trees[s].actual = 1;
    for (int node = 0; node < record.nodes; ++node) {
      int rank = 0;
      for (int other = 0; other < streams; ++other) {
        rank += NodesBefore(params.records, s, node, other);
      }
      if (Keeps(*params.pruning, rank, record.weight[node]))
        ++params.trees[s].actual;
    }
  }
}

void CpuBackend::PackRows(const PackRowsParams& params) {
  const Batch& batch = params.batch;
  int r = 0;
  for (int s = 0; s < *params.streams.count; ++s) {
    CHECK(r + params.trees[s].actual <= batch.tree_rows);
    params.first_rows[s] = r;
    for (int index = 0; index < params.trees[s].actual; ++index) {
      batch.rows[r++] = TreeRow(params, s, params.first_rows[s], index);
    }
  }
  while (r < batch.tree_rows) batch.rows[r++] = Row{};

  const int32_t* token = params.chunk_tokens;
  for (const Chunk& chunk : std::span(params.chunks, params.chunk_count)) {
    for (int index = 0; index < chunk.tokens; ++index) {
      batch.rows[r++] = ChunkRow(chunk, index, *token++, batch.page_table);
    }
  }
  CHECK(r == batch.size);
}

void CpuBackend::AcceptTrees(const AcceptTreesParams& params) {
  for (int s = 0; s < *params.streams.count; ++s) {
    const Choice* choices = params.choices + params.first_rows[s];
    Acceptance& acceptance = params.acceptances[s];
    WalkTree(
        params.trees[s], [&](int row) { return choices[row].chosen.token; },
        acceptance);
    for (int depth = 0; depth < acceptance.accept_len; ++depth) {
      params.emitted[s * kBlockSize + depth] =
          choices[AcceptedRow(acceptance, depth)];
    }
    CountEmitted(params.streams.items[s], acceptance, params.states);
    Cursor& cursor = params.cursors[params.streams.items[s].slot];
    cursor = {.position = cursor.position + acceptance.commit_len,
              .token = acceptance.bonus};
  }
}

void CpuBackend::CompactKv(const CompactKvParams& params) {
  for (int s = 0; s < *params.streams.count; ++s) {
    const Row* rows = params.batch.rows + params.first_rows[s];
    const Acceptance& acceptance = params.acceptances[s];
    for (int depth = 1; depth < acceptance.accept_len; ++depth) {
      const Row& row = rows[AcceptedRow(acceptance, depth)];
      const int cell = params.batch.page_table.Cell(row.slot, row.position);
      CopyCell(params.target, row.cell, cell);
      CopyCell(params.draft, row.cell, cell);
    }
  }
}

void CpuBackend::MovePages(const MovePagesParams& params) {
  const int values = params.part_cells * params.pool.width;
  float* packed = Floats(params.packed);
  for (int part = 0; part < params.parts; ++part) {
    for (int index = 0; index < params.count; ++index) {
      for (int layer = 0; layer < params.pool.layers; ++layer) {
        float* cells =
            CellOf(params.pool, layer, params.FirstCell(index, part));
        std::copy_n(params.to_pool ? packed : cells, values,
                    params.to_pool ? cells : packed);
        packed += values;
      }
    }
  }
}

void CpuBackend::AllGather(const void* mine, void* all, size_t bytes) {
  if (collective_) return collective_->AllGather(mine, all, bytes);
  Copy(all, mine, bytes);
}

}  // namespace kdtree::cpu
