// Pages on their way to host memory and back, beside the steps that move them.

#include "tests/model/harness.h"

namespace kdtree {
namespace {

class HostTierTest : public BackendTest {
 protected:
  static constexpr int kPages = kTestLimits.pages_per_slot;
  static constexpr Range kAll = {0, kPages* kPageTokens};
  static constexpr int kHostPages = 29;

  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    const TestModel model = TestModel::Example();
    vocab_size_ = model.target.vocab_size;
    harness_.emplace(backend(), model);
    OrDie(harness_->rank().AddHostTier(kHostPages));
    harness_->FillPools(Harness::kPoison);
  }

  // A step that fills the first page of a slot.
  StepPlan FirstPage(int slot, uint32_t seed) const {
    return {.chunks = {{slot, 0, kPageTokens}},
            .chunk_tokens = RandomTokens(kPageTokens, vocab_size_, seed)};
  }

  std::vector<std::byte> ReadFirstPage(int slot) {
    return harness_->ReadKv(slot, {0, kPageTokens});
  }

  std::optional<Harness> harness_;
  int vocab_size_ = 0;
};

INSTANTIATE_FOR_BACKENDS(HostTierTest);

// There are more than one batch holds, and only some are adjacent on the host.
TEST_P(HostTierTest, PagesComeBackWithTheirBytesWhileAStreamGoesOn) {
  constexpr int kSlots = 5;
  std::vector<PageMove> moves;
  std::vector<std::vector<std::byte>> want;
  for (int slot = 0; slot < kSlots; ++slot) {
    harness_->Prefill(slot, RandomTokens(kAll.count + 1, vocab_size_, slot));
    want.push_back(harness_->ReadKv(slot, kAll));
    for (int index = 0; index < kPages; ++index) {
      moves.push_back({harness_->Page(slot, index),
                       (slot * kPages + index) * 11 % kHostPages});
    }
  }
  const std::vector<Stream> streams = {
      {.slot = kSlots, .budget = 3, .width = 3, .sampling = kGreedy}};
  const Tokens prompt = RandomTokens(5, vocab_size_, kSlots);
  harness_->Prefill(kSlots, prompt);
  const auto alone = harness_->Decode(streams, 2);

  harness_->Prefill(kSlots, prompt);
  Choices beside = harness_->Step({.streams = streams, .saves = moves})[0];
  for (int slot = 0; slot < kSlots; ++slot) harness_->PoisonKv(slot, kAll);
  const auto second = harness_->Step({.streams = streams, .restores = moves});
  beside.insert(beside.end(), second[0].begin(), second[0].end());

  EXPECT_EQ(ScoresOf(beside), ScoresOf(alone[0]));
  for (int slot = 0; slot < kSlots; ++slot)
    EXPECT_TRUE(harness_->ReadKv(slot, kAll) == want[slot]) << slot;
}

TEST_P(HostTierTest, CopiesWaitForTheStepBefore) {
  harness_->rank().Launch(FirstPage(0, /*seed=*/1));
  harness_->rank().Launch({.saves = {{harness_->Page(0, 0), 7}},
                           .restores = {{harness_->Page(1, 0), 7}}});
  harness_->Collect();
  harness_->Collect();
  EXPECT_TRUE(ReadFirstPage(1) == ReadFirstPage(0));
}

TEST_P(HostTierTest, APageIsSavedBeforeItsNextOwnerWritesToIt) {
  harness_->Step(FirstPage(0, /*seed=*/1));
  const std::vector<std::byte> want = ReadFirstPage(0);
  const int page = harness_->Page(0, 0);

  StepPlan plan = FirstPage(1, /*seed=*/2);
  plan.grants = {{.slot = 1, .index = 0, .page = page}};
  plan.saves = {{page, 7}};
  harness_->Step(plan);
  harness_->Step({.restores = {{harness_->Page(2, 0), 7}}});
  EXPECT_FALSE(ReadFirstPage(0) == want);
  EXPECT_TRUE(ReadFirstPage(2) == want);
}

}  // namespace
}  // namespace kdtree
