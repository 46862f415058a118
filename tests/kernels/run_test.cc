// The quick check notices a back end that is slightly wrong.

#include "kernels/check/run.h"

#include <cstdint>

#include "kernels/cpu/cpu_backend.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

enum class Fault : uint8_t {
  kNone,
  kProduct,
  kOverrun,
  kScale,
  kRoute,
  kToken,
  kTree
};

class FaultyBackend : public cpu::CpuBackend {
 public:
  explicit FaultyBackend(Fault fault) : CpuBackend(nullptr), fault_(fault) {}

  void Linear(const LinearParams& params) override {
    CpuBackend::Linear(params);
    if (params.logits == nullptr || params.rows != 33) return;
    if (fault_ == Fault::kProduct) params.logits[5] += 0.01F;
    if (fault_ == Fault::kOverrun) params.logits[33 * params.weight.rows] = 0;
  }

  void MlaAttend(const MlaAttendParams& params) override {
    MlaAttendParams changed = params;
    if (fault_ == Fault::kScale) changed.scale *= 1.01F;
    CpuBackend::MlaAttend(changed);
  }

  void Moe(const MoeParams& params) override {
    CpuBackend::Moe(params);
    if (fault_ == Fault::kRoute) params.routes[0].expert ^= 1;
  }

  void Sample(const SampleParams& params) override {
    CpuBackend::Sample(params);
    if (fault_ == Fault::kToken) params.choices[0].chosen.token ^= 1;
  }

  void BuildTrees(const BuildTreesParams& params) override {
    CpuBackend::BuildTrees(params);
    if (fault_ == Fault::kTree) params.trees[1].visible[2][0] ^= 8;
  }

 private:
  Fault fault_;
};

absl::Status QuickCheckWith(Fault fault) {
  FaultyBackend backend(fault);
  return check::QuickCheck(backend);
}

TEST(QuickCheckTest, PassesTheReference) {
  ASSERT_OK(QuickCheckWith(Fault::kNone));
}

TEST(QuickCheckTest, NamesTheOpAndTheMiss) {
  EXPECT_THAT(
      QuickCheckWith(Fault::kProduct),
      FailsWith("Linear fails its check (BF16 weight 48 x 128: logits of 33 "
                "rows: against the CPU: 1 of"));
  EXPECT_THAT(QuickCheckWith(Fault::kOverrun), FailsWith("an op wrote after"));
  EXPECT_THAT(QuickCheckWith(Fault::kScale), FailsWith("MlaAttend"));
  EXPECT_THAT(QuickCheckWith(Fault::kRoute), FailsWith("routes of 256 rows"));
  EXPECT_THAT(QuickCheckWith(Fault::kToken), FailsWith("Sample fails"));
  EXPECT_THAT(QuickCheckWith(Fault::kTree), FailsWith("trees: element 1"));
}

}  // namespace
}  // namespace kdtree
