#include "engine/text/byte_pair_encoder.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/mapped_file.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr int kTypicalPieceSize = 64;

template <typename T>
using PieceVector = absl::InlinedVector<T, kTypicalPieceSize>;

// Pairs to merge: the lowest rank first, then the leftmost. Merging moves left
// to right, so pairs of one rank tend to arrive in order. They are chained, and
// only the head of a chain is in the heap, which stays small for a long piece.
class MergeQueue {
 public:
  struct Pair {
    int32_t rank;
    int at;
  };

  explicit MergeQueue(size_t piece_size)
      : tails_(std::bit_ceil(std::min(piece_size, kMaxTails)), kNone) {}

  bool empty() const { return heads_.empty(); }

  void Push(Pair pair) {
    const int link = static_cast<int>(links_.size());
    links_.push_back({pair});
    const int tail =
        std::exchange(tails_[pair.rank & (tails_.size() - 1)], link);
    if (tail != kNone && !links_[tail].popped && Key(tail) < Key(link)) {
      links_[tail].next = link;
    } else {
      heads_.emplace(Key(link), link);
    }
  }

  Pair Pop() {
    Link& first = links_[heads_.top().second];
    heads_.pop();
    first.popped = true;
    if (first.next != kNone) heads_.emplace(Key(first.next), first.next);
    return first.pair;
  }

 private:
  static constexpr int kNone = -1;
  static constexpr size_t kMaxTails = 4096;

  struct Link {
    Pair pair;
    int next = kNone;
    bool popped = false;
  };
  using Head = std::pair<uint64_t, int>;  // A link's key, and the link.

  uint64_t Key(int link) const {
    const Pair& pair = links_[link].pair;
    return static_cast<uint64_t>(pair.rank) << 32 | pair.at;
  }

  PieceVector<Link> links_;
  // The last link pushed, by the low bits of its rank.
  PieceVector<int> tails_;
  std::priority_queue<Head, PieceVector<Head>, std::greater<>> heads_;
};

bool ParseLine(absl::string_view line, std::string& bytes, int32_t& rank) {
  const size_t space = line.find(' ');
  return space != line.npos &&
         absl::Base64Unescape(line.substr(0, space), &bytes) &&
         !bytes.empty() && absl::SimpleAtoi(line.substr(space), &rank);
}

}  // namespace

absl::StatusOr<BytePairEncoder> BytePairEncoder::Load(
    const std::filesystem::path& path) {
  const auto invalid = [&](const auto&... parts) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), ": ", parts...));
  };
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  const absl::string_view text = absl::StripPrefix(
      {file.contents().data(), file.contents().size()}, kByteOrderMark);

  BytePairEncoder encoder;
  int64_t line_number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++line_number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty()) continue;
    std::string bytes;
    int32_t rank = 0;
    if (!ParseLine(line, bytes, rank)) {
      return invalid("line ", line_number, " is not \"BASE64 RANK\"");
    }
    if (!encoder.ranks_.emplace(std::move(bytes), rank).second) {
      return invalid("line ", line_number, " repeats a token");
    }
  }

  encoder.tokens_.resize(encoder.ranks_.size());
  for (const auto& [bytes, rank] : encoder.ranks_) {
    if (rank < 0 || rank >= encoder.size() || !encoder.tokens_[rank].empty()) {
      return invalid("rank ", rank, " is repeated or out of range for ",
                     encoder.size(), " tokens");
    }
    encoder.tokens_[rank] = bytes;
  }
  const absl::Status complete = encoder.CheckEveryByte();
  if (!complete.ok()) return invalid(complete.message());
  return encoder;
}

absl::StatusOr<BytePairEncoder> BytePairEncoder::FromMerges(
    std::vector<std::string> tokens, const std::vector<Pair>& merges) {
  BytePairEncoder encoder;
  encoder.tokens_ = std::move(tokens);
  for (int32_t id = 0; id < encoder.size(); ++id) {
    if (!encoder.tokens_[id].empty()) encoder.ranks_[encoder.tokens_[id]] = id;
  }
  RETURN_IF_ERROR(encoder.CheckEveryByte());
  encoder.left_sizes_.resize(encoder.size());
  int32_t previous = kNoRank;
  for (size_t i = 0; i < merges.size(); ++i) {
    const auto& [left, right] = merges[i];
    const int32_t rank = encoder.Rank(left + right);
    if (std::exchange(previous, rank) >= rank) {
      return absl::InvalidArgumentError(absl::StrCat(
          "merge ", i, " makes no token, or none later than the merge before"));
    }
    encoder.left_sizes_[rank] = static_cast<int>(left.size());
  }
  return encoder;
}

absl::Status BytePairEncoder::CheckEveryByte() const {
  for (int byte = 0; byte < 256; ++byte) {
    if (Rank(std::string(1, static_cast<char>(byte))) == kNoRank) {
      return absl::InvalidArgumentError(
          absl::StrCat("byte ", byte, " has no token"));
    }
  }
  return absl::OkStatus();
}

int32_t BytePairEncoder::PairRank(std::string_view bytes, int left_size) const {
  const int32_t rank = Rank(bytes);
  if (rank == kNoRank || left_sizes_.empty()) return rank;
  return left_sizes_[rank] == left_size ? rank : kNoRank;
}

int32_t BytePairEncoder::Rank(std::string_view bytes) const {
  const auto found = ranks_.find(absl::string_view(bytes.data(), bytes.size()));
  return found == ranks_.end() ? kNoRank : found->second;
}

void BytePairEncoder::Encode(std::string_view piece,
                             std::vector<int32_t>& out) const {
  if (const int32_t rank = left_sizes_.empty() ? Rank(piece) : kNoRank;
      rank != kNoRank) {
    out.push_back(rank);
  } else {
    Merge(piece, out);
  }
}

void BytePairEncoder::Merge(std::string_view piece,
                            std::vector<int32_t>& out) const {
  // A linked list of the piece's parts, each stored at its first byte's offset.
  struct Part {
    int previous;
    int next;
    int32_t pair_rank;  // Of this part joined with the next.
  };
  const int size = static_cast<int>(piece.size());
  PieceVector<Part> parts(size);
  for (int i = 0; i < size; ++i) parts[i] = {i - 1, i + 1, kNoRank};

  // A pair whose rank is no longer its part's is skipped when it comes up.
  MergeQueue queue(size);
  const auto rank_pair_at = [&](int at) {
    Part& part = parts[at];
    part.pair_rank =
        part.next == size
            ? kNoRank
            : PairRank(piece.substr(at, parts[part.next].next - at),
                       part.next - at);
    if (part.pair_rank != kNoRank) queue.Push({part.pair_rank, at});
  };
  for (int at = 0; at < size; ++at) rank_pair_at(at);

  while (!queue.empty()) {
    const auto [rank, at] = queue.Pop();
    Part& part = parts[at];
    if (part.pair_rank != rank) continue;
    Part& absorbed = parts[part.next];
    absorbed.pair_rank = kNoRank;
    part.next = absorbed.next;
    if (part.next < size) parts[part.next].previous = at;
    rank_pair_at(at);
    if (part.previous >= 0) rank_pair_at(part.previous);
  }

  for (int at = 0; at < size; at = parts[at].next) {
    out.push_back(Rank(piece.substr(at, parts[at].next - at)));
  }
}

}  // namespace kdtree
