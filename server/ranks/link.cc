#include "server/ranks/link.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/resource_quota.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kdtree/v1/ranks.grpc.pb.h"
#include "server/address.h"
#include "server/grpc/listen.h"

namespace kdtree {
namespace {

using Role = Secret::Role;

// Small, because gRPC holds a whole frame before its sender has proved itself.
constexpr size_t kPieceBytes = 256 << 10;
constexpr int kMaxFrameBytes = 2 * kPieceBytes;

// Each call has a thread, even one that never proves itself.
constexpr int kMaxThreads = 4 * kMaxRanks;

// Pings find a peer that has gone silent while there is no work.
std::vector<std::pair<std::string, int>> ChannelSettings(
    const LinkOptions& options) {
  return {{GRPC_ARG_KEEPALIVE_TIME_MS, 2000},
          {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, options.silence_limit.count()},
          {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
          {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
          {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000},
          {GRPC_ARG_ENABLE_HTTP_PROXY, 0}};
}

template <typename Stream>
bool WriteMessage(Stream& stream, const Message& message) {
  v1::Frame frame;
  v1::Piece& piece = *frame.mutable_piece();
  piece.set_topic(static_cast<uint32_t>(message.topic));
  size_t sent = 0;
  do {
    piece.set_body(message.body.substr(sent, kPieceBytes));
    sent += piece.body().size();
    piece.set_more(sent < message.body.size());
    if (!stream.Write(frame)) return false;
  } while (piece.more());
  return true;
}

template <typename Stream>
std::optional<Message> ReadMessage(Stream& stream) {
  Message message;
  v1::Frame frame;
  while (stream.Read(&frame) && frame.has_piece() &&
         frame.piece().topic() <= static_cast<uint32_t>(Topic::kEnd)) {
    message.topic = static_cast<Topic>(frame.piece().topic());
    message.body += frame.piece().body();
    if (!frame.piece().more()) return message;
  }
  return std::nullopt;
}

// Returns when each side has had the other's last message, or the stream is
// broken. Either way the group has ended.
template <typename Stream>
void Carry(Stream& stream, Peers& peers, int other) {
  const std::jthread writer([&] {
    Message message;
    do {
      message = peers.TakeFor(other);
    } while (WriteMessage(stream, message) && message.topic != Topic::kEnd);
  });
  while (std::optional<Message> message = ReadMessage(stream)) {
    const bool last = message->topic == Topic::kEnd;
    peers.Deliver(other, *std::move(message));
    if (last) return;
  }
  peers
      .End(absl::UnavailableError(
          absl::StrCat("lost the connection to ", NameRanks({other}))))
      .IgnoreError();
}

class Listener final : public LeaderLink, private v1::Ranks::Service {
 public:
  Listener(Secret secret, Peers& peers)
      : secret_(std::move(secret)), peers_(peers), joined_(peers.ranks()) {}

  ~Listener() override {
    if (server_ == nullptr) return;
    peers_.End(absl::CancelledError()).IgnoreError();
    server_->Shutdown(std::chrono::system_clock::now() + kFarewell);
  }

  absl::Status Start(const LinkOptions& options) {
    const std::string address = JoinHostPort(options.host, options.port);
    grpc::ServerBuilder builder;
    AddPort(builder, address, kMaxFrameBytes, port_);
    for (const auto& [name, value] : ChannelSettings(options)) {
      builder.AddChannelArgument(name, value);
    }
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (server_ != nullptr) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat(
        "cannot listen for ranks on ", address,
        ": the port is in use or reserved (--master-port), or the address is "
        "not this machine's (--master-addr)"));
  }

  int port() const override { return port_; }

 private:
  grpc::Status Follow(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::Frame, v1::Frame>* stream) override {
    const std::string challenge = RandomToken();
    v1::Frame frame;
    frame.set_challenge(challenge);
    if (!stream->Write(frame) || !stream->Read(&frame) ||
        !secret_.Verify(Role::kFollower, challenge, frame.greeting().proof())) {
      spdlog::warn("turned away {}, which lacks the secret", context->peer());
      return {grpc::StatusCode::UNAUTHENTICATED,
              "the secret is not the leader's (--rank-secret-file)"};
    }
    const v1::Greeting greeting = frame.greeting();
    if (const absl::Status admitted = Admit(greeting); !admitted.ok()) {
      return {grpc::StatusCode::FAILED_PRECONDITION,
              std::string(admitted.message())};
    }
    frame.set_welcome(secret_.Prove(Role::kLeader, greeting.challenge()));
    stream->Write(frame);  // Carry notices a failure.
    Carry(*stream, peers_, greeting.rank());
    return grpc::Status::OK;
  }

  absl::Status Admit(const v1::Greeting& greeting) {
    const int rank = greeting.rank();
    if (greeting.version() != KDTREE_VERSION) {
      return Refuse(rank, " runs version ", absl::CEscape(greeting.version()),
                    ", but rank 0 runs " KDTREE_VERSION);
    }
    if (greeting.ranks() != peers_.ranks()) {
      return Refuse(rank, " has --tensor-parallel-size ", greeting.ranks(),
                    ", but rank 0 has ", peers_.ranks());
    }
    if (rank < 1 || rank >= peers_.ranks() || joined_[rank].exchange(true)) {
      return Refuse(rank, " is taken: each machine needs its own --node-rank");
    }
    return absl::OkStatus();
  }

  // A complete group carries on; one that is waiting would wait in vain.
  template <typename... Parts>
  absl::Status Refuse(int rank, const Parts&... parts) {
    absl::Status why = absl::FailedPreconditionError(
        absl::StrCat(NameRanks({rank}), parts...));
    if (std::all_of(joined_.begin() + 1, joined_.end(), std::identity())) {
      spdlog::warn("turned away a follower: {}", std::string(why.message()));
    } else {
      peers_.End(why).IgnoreError();
    }
    return why;
  }

  const Secret secret_;
  Peers& peers_;
  std::vector<std::atomic<bool>> joined_;  // By rank.
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

absl::Status Greet(grpc::ClientReaderWriter<v1::Frame, v1::Frame>& stream,
                   const Secret& secret, Shard shard) {
  const std::string challenge = RandomToken();
  v1::Frame frame;
  if (stream.Read(&frame)) {
    const std::string proof = secret.Prove(Role::kFollower, frame.challenge());
    v1::Greeting& greeting = *frame.mutable_greeting();
    greeting.set_proof(proof);
    greeting.set_challenge(challenge);
    greeting.set_version(KDTREE_VERSION);
    greeting.set_rank(shard.rank);
    greeting.set_ranks(shard.ranks);
    stream.Write(frame);  // The next read notices a failure.
  }
  if (!stream.Read(&frame)) {
    return absl::UnavailableError(stream.Finish().error_message());
  }
  if (secret.Verify(Role::kLeader, challenge, frame.welcome())) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError("it lacks the secret");
}

}  // namespace

absl::StatusOr<std::unique_ptr<LeaderLink>> LeaderLink::Listen(
    const LinkOptions& options, Peers& peers) {
  auto listener = std::make_unique<Listener>(options.secret, peers);
  RETURN_IF_ERROR(listener->Start(options));
  return listener;
}

void RunFollowerLink(const LinkOptions& options, Peers& peers) {
  const std::string address = JoinHostPort(options.host, options.port);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxFrameBytes);
  for (const auto& [name, value] : ChannelSettings(options)) {
    arguments.SetInt(name, value);
  }
  const auto stub = v1::Ranks::NewStub(grpc::CreateCustomChannel(
      address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_wait_for_ready(true);
  const auto stream = stub->Follow(&context);

  const absl::Status greeted = Greet(*stream, options.secret, peers.shard());
  if (!greeted.ok()) {
    peers
        .End({greeted.code(), absl::StrCat("cannot join the leader at ",
                                           address, ": ", greeted.message())})
        .IgnoreError();
    return;
  }
  Carry(*stream, peers, /*other=*/0);
  stream->Finish();  // Leaving sooner could cancel our last message.
}

}  // namespace kdtree
