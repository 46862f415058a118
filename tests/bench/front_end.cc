// Measures the gRPC and HTTP front ends with no model behind them. A child
// process, held to one core, serves a fake engine; this one reads its streams.
//
// Usage: kdtree-front-end-bench [TOKENS_PER_SECOND]

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <latch>
#include <list>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/check.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/grpc/server.h"
#include "server/openai/server.h"
#include "tests/server/fake_engine.h"
#include "tests/server/http_client.h"

namespace kdtree {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kStreams = 1000;
constexpr int kSteps = 300;  // Each gives one token to every stream.

struct Addresses {
  char grpc[32];
  char http[32];
};

struct Received {
  std::atomic<int> tokens = 0;
  std::atomic<int> writes = 0;
};

// For each protocol in turn, waits for all the streams and then feeds them.
[[noreturn]] void Serve(int pipe, int tokens_per_second) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  cpu_set_t one_core = {};
  CPU_SET(sched_getcpu(), &one_core);
  CHECK(sched_setaffinity(0, sizeof(one_core), &one_core) == 0);

  FakeEngine engine;
  const auto grpc = GrpcServer::Listen({.port = 0}).value();
  const auto http = OpenAiServer::Listen({.http = {.port = 0}}).value();
  grpc->Serve(engine, "fake");
  http->Serve(engine, "fake");
  Addresses addresses = {};
  grpc->address().copy(addresses.grpc, sizeof(addresses.grpc) - 1);
  http->address().copy(addresses.http, sizeof(addresses.http) - 1);
  CHECK(write(pipe, &addresses, sizeof(addresses)) > 0);

  const std::chrono::nanoseconds step_time =
      std::chrono::nanoseconds(std::chrono::seconds(kStreams)) /
      tokens_per_second;
  for (const RequestId first : {0, kStreams}) {
    engine.AwaitRequest(first + kStreams - 1);
    const Clock::time_point start = Clock::now();
    for (int step = 1; step <= kSteps; ++step) {
      for (int i = 0; i < kStreams; ++i) {
        engine.Emit(first + i, step < kSteps ? TextDelta("~") : LastDelta("~"));
      }
      std::this_thread::sleep_until(start + step * step_time);
    }
  }
  while (true) pause();
}

class GrpcReader : public grpc::ClientReadReactor<v1::GenerateResponse> {
 public:
  GrpcReader(v1::Inference::Stub& stub, Received& received, std::latch& done)
      : received_(received), done_(done) {
    request_.set_prompt("Hi");
    stub.async()->Stream(&context_, &request_, this);
    StartRead(&delta_);
    StartCall();
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    received_.tokens += delta_.token_ids_size();
    ++received_.writes;
    StartRead(&delta_);
  }

  void OnDone(const grpc::Status& /*status*/) override { done_.count_down(); }

 private:
  Received& received_;
  std::latch& done_;
  grpc::ClientContext context_;
  v1::GenerateRequest request_;
  v1::GenerateResponse delta_;
};

// All the streams share one connection, as is usual for gRPC.
void ReadGrpc(const Addresses& addresses, Received& received) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  v1::Inference::Stub stub(grpc::CreateCustomChannel(
      addresses.grpc, grpc::InsecureChannelCredentials(), arguments));
  std::latch done(kStreams);
  std::list<GrpcReader> readers;
  while (readers.size() < kStreams) readers.emplace_back(stub, received, done);
  done.wait();
}

void ReadHttp(const Addresses& addresses, Received& received) {
  std::list<HttpClient> clients;
  while (clients.size() < kStreams) {
    clients.emplace_back(addresses.http)
        .Send(HttpPost("/v1/chat/completions", R"({"stream": true,
            "messages": [{"role": "user", "content": "Hi"}]})"));
  }
  for (HttpClient& client : clients) CHECK(client.ReadHead().status == 200);
  while (!clients.empty()) {
    clients.remove_if([&](HttpClient& client) {
      const std::string chunk = client.ReadChunk();
      received.tokens += static_cast<int>(std::ranges::count(chunk, '~'));
      received.writes += !chunk.empty();
      return chunk.empty();
    });
  }
}

double CpuSeconds(pid_t process) {
  clockid_t clock = 0;
  timespec used = {};
  CHECK(clock_getcpuclockid(process, &clock) == 0);
  clock_gettime(clock, &used);
  return used.tv_sec + 1e-9 * used.tv_nsec;
}

void Measure(int tokens_per_second) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  const pid_t server = fork();
  if (server == 0) Serve(ends[1], tokens_per_second);
  close(ends[1]);
  Addresses addresses;
  CHECK(read(ends[0], &addresses, sizeof(addresses)) > 0);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  absl::PrintF("%d streams, offered %d tokens/s, one token to a delta\n",
               kStreams, tokens_per_second);
  for (const auto& [name, read_streams] :
       {std::pair("gRPC", &ReadGrpc), {"HTTP", &ReadHttp}}) {
    Received received;
    const double cpu_before = CpuSeconds(server);
    const Clock::time_point start = Clock::now();
    read_streams(addresses, received);
    const std::chrono::duration<double> wall = Clock::now() - start;
    const double cpu = CpuSeconds(server) - cpu_before;
    const double tokens = received.tokens;
    CHECK(tokens == kStreams * kSteps);
    const std::filesystem::directory_iterator threads(
        absl::StrFormat("/proc/%d/task", server));
    absl::PrintF(
        "%s: %.0f tokens/s on %.0f%% of a core (%.0f per CPU second), %.2f "
        "tokens a write, %d threads\n",
        name, tokens / wall.count(), 100 * cpu / wall.count(), tokens / cpu,
        tokens / received.writes, std::distance(threads, {}));
  }
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
}

}  // namespace
}  // namespace kdtree

int main(int argc, char** argv) {
  int rate = 60'000;
  if (argc > 2 || (argc == 2 && !absl::SimpleAtoi(argv[1], &rate)) ||
      rate < 1) {
    absl::FPrintF(stderr, "Usage: %s [TOKENS_PER_SECOND]\n", argv[0]);
    return 2;
  }
  kdtree::Measure(rate);
}
