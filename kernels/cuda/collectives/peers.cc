#include "kernels/cuda/collectives/peers.h"

#include <algorithm>
#include <atomic>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/check.h"

namespace kdtree::cuda {

Peers::Peers(Queue& queue, int rank, int ranks)
    : queue_(queue), post_{.rank = rank, .ranks = ranks} {
  CHECK(ranks <= kMaxPeers);
  set_patience(std::chrono::seconds(10));
}

absl::StatusOr<std::unique_ptr<Peers>> Peers::Connect(Backend& backend,
                                                      Queue& queue,
                                                      Meeting& meeting,
                                                      bool one_process) {
  auto peers =
      absl::WrapUnique(new Peers(queue, meeting.rank(), meeting.ranks()));
  RETURN_IF_ERROR(meeting.Agree(peers->Allocate(backend, meeting.ranks())));
  RETURN_IF_ERROR(one_process ? peers->ShareAddresses(meeting)
                              : peers->ShareHandles(meeting));
  return peers;
}

absl::StatusOr<std::unique_ptr<Peers>> Peers::Mirror(Backend& backend,
                                                     Queue& queue, int ranks) {
  auto peers = absl::WrapUnique(new Peers(queue, /*rank=*/0, ranks));
  RETURN_IF_ERROR(peers->Allocate(backend, /*inbox_count=*/1));
  std::ranges::fill(peers->post_.outboxes, peers->inboxes());
  peers->post_.inbox_step = 0;
  return peers;
}

absl::Status Peers::Allocate(Backend& backend, int inbox_count) {
  const size_t bytes = inbox_count * sizeof(Mailbox) + sizeof(uint64_t);
  ASSIGN_OR_RETURN(memory_, backend.Allocate(bytes));
  ASSIGN_OR_RETURN(silence_, backend.AllocatePinned(sizeof(Silence)));
  post_.inboxes = inboxes();
  post_.progress = reinterpret_cast<uint64_t*>(inboxes() + inbox_count);
  post_.silence = new (silence_.get()) Silence;
  queue_.Note(cudaMemsetAsync(memory_.get(), 0, bytes, queue_.stream()));
  return backend.Finish();
}

absl::Status Peers::ShareAddresses(Meeting& meeting) {
  ASSIGN_OR_RETURN(const auto addresses,
                   meeting.Gather(static_cast<void*>(inboxes())));
  for (int rank = 0; rank < ranks(); ++rank) {
    post_.outboxes[rank] = static_cast<Mailbox*>(addresses[rank]) + post_.rank;
  }
  return absl::OkStatus();
}

absl::Status Peers::ShareHandles(Meeting& meeting) {
  cudaIpcMemHandle_t mine = {};
  RETURN_IF_ERROR(meeting.Agree(
      Check(cudaIpcGetMemHandle(&mine, inboxes()), "share its memory")));
  // CUDA forbids freeing it while another process has it mapped, and one that
  // has failed cannot say. So it lasts as long as this process.
  memory_.get_deleter() = [](std::byte*) {};
  ASSIGN_OR_RETURN(const auto handles, meeting.Gather(mine));
  const auto map_all = [&] {
    for (int rank = 0; rank < ranks(); ++rank) {
      void* memory = inboxes();
      if (rank != post_.rank) {
        RETURN_IF_ERROR(
            Check(cudaIpcOpenMemHandle(&memory, handles[rank],
                                       cudaIpcMemLazyEnablePeerAccess),
                  absl::StrCat("map the memory of rank ", rank)));
        mapped_.emplace_back(
            static_cast<std::byte*>(memory),
            [](std::byte* data) { cudaIpcCloseMemHandle(data); });
      }
      post_.outboxes[rank] = static_cast<Mailbox*>(memory) + post_.rank;
    }
    return absl::OkStatus();
  };
  return meeting.Agree(map_all());
}

void Peers::AllReduceAddNorm(const AddNormParams& params) {
  ExchangeAddNorm(queue_, post_, shots_, params);
}

void Peers::AllGather(const void* mine, void* all, size_t bytes) {
  ExchangeGather(queue_, post_, mine, all, bytes);
}

void Peers::AllToAll(const void* sent, void* received, size_t bytes) {
  ExchangeParts(queue_, post_, sent, received, bytes);
}

absl::Status Peers::Health() {
  int rank = std::atomic_ref(post_.silence->sender).load();
  if (rank < 0) rank = std::atomic_ref(post_.silence->owner).load();
  if (rank < 0) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("rank ", rank, " sent nothing to rank ", post_.rank, " for ",
                   static_cast<double>(post_.patience_ns) / 1e9, " s"));
}

}  // namespace kdtree::cuda
