#include "server/flags.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "base/api_key_source.h"
#include "server/speculation_name.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::HasSubstr;
using Arguments = std::vector<const char*>;

std::variant<ServerOptions, int> Parse(Arguments arguments) {
  arguments.insert(arguments.begin(), "kdtree-server");
  return ParseFlags(static_cast<int>(arguments.size()), arguments.data());
}

// What is printed for a command line that must be refused.
std::string Complaint(const Arguments& arguments) {
  testing::internal::CaptureStderr();
  const auto parsed = Parse(arguments);
  std::string printed = testing::internal::GetCapturedStderr();
  const int* status = std::get_if<int>(&parsed);
  EXPECT_TRUE(status != nullptr && *status == kExitBadSetup) << printed;
  return printed;
}

class FlagsTest : public testing::Test {
 protected:
  FlagsTest() { unsetenv(kApiKeyVariable); }
  ~FlagsTest() override { std::remove(config_.c_str()); }

  const char* Config(const std::string& text) {
    std::ofstream(config_) << text;
    return config_.c_str();
  }

 private:
  const std::string config_ =
      testing::TempDir() + "kdtree-flags-" + std::to_string(getpid());
};

TEST_F(FlagsTest, DefaultsAreLocalAndLeaveSizesToTheEngine) {
  const auto options = std::get<ServerOptions>(Parse({"--model", "."}));
  EXPECT_EQ(options.grpc.host, "127.0.0.1");
  EXPECT_EQ(options.grpc.port, 50051);
  EXPECT_EQ(options.openai.http.host, "127.0.0.1");
  EXPECT_EQ(options.openai.http.port, 8000);
  EXPECT_EQ(options.served_model_name, ".");
  EXPECT_FALSE(options.engine.speculation);
  EXPECT_FALSE(options.engine.max_model_len);
  EXPECT_FALSE(options.engine.kv_cache_tokens);
  EXPECT_TRUE(options.engine.enable_prefix_caching);
}

TEST_F(FlagsTest, RankFlagsThatDoNotGoTogetherAreRefused) {
  EXPECT_THAT(Complaint({"--model=.", "--nnodes=2"}),
              HasSubstr("needs --rank-secret-file"));
  EXPECT_THAT(Complaint({"--model=.", "--node-rank=1"}),
              HasSubstr("less than --nnodes 1"));
  EXPECT_THAT(Complaint({"--model=.", "--master-addr=localhost"}),
              HasSubstr("needs --nnodes"));
  EXPECT_THAT(Complaint({"--model=.", "--step-timeout=0"}),
              HasSubstr("--step-timeout"));
}

TEST_F(FlagsTest, EachFlagSetsItsField) {
  const auto options = std::get<ServerOptions>(Parse(
      {"--model=.", "--draft-model=..", "--skip-tokenizer-init",
       "--load-format=dummy", "--device=cpu", "--speculation=tree:64",
       "--max-model-len=11", "--max-num-seqs=12", "--max-num-batched-tokens=13",
       "--gpu-memory-utilization=0.5", "--kv-cache-tokens=5000000000",
       "--kv-cache-dtype=fp8", "--served-model-name=kimi", "--host=::1",
       "--grpc-port=0", "--shutdown-timeout=14"}));
  const EngineOptions& engine = options.engine;
  EXPECT_EQ(engine.model, ".");
  EXPECT_EQ(engine.draft_model, "..");
  EXPECT_TRUE(engine.skip_tokenizer_init);
  EXPECT_EQ(engine.load_format, LoadFormat::kDummy);
  EXPECT_EQ(engine.device, DeviceKind::kCpu);
  EXPECT_EQ(SpeculationName(engine.speculation.value()), "tree:64");
  EXPECT_EQ(engine.max_model_len, 11);
  EXPECT_EQ(engine.max_num_seqs, 12);
  EXPECT_EQ(engine.max_num_batched_tokens, 13);
  EXPECT_EQ(engine.gpu_memory_utilization, 0.5);
  EXPECT_EQ(engine.kv_cache_tokens, 5'000'000'000);
  EXPECT_EQ(engine.kv_cache_dtype, KvCacheDtype::kFp8);
  EXPECT_EQ(options.served_model_name, "kimi");
  EXPECT_EQ(options.grpc.host, "::1");
  EXPECT_EQ(options.grpc.port, 0);
  EXPECT_EQ(options.shutdown_timeout.count(), 14);
}

TEST_F(FlagsTest, ChatAndHttpFlagsSetTheirFields) {
  for (const char* port : {"--port=1", "--http-port=1"}) {
    const auto options = std::get<ServerOptions>(Parse(
        {"--model=.", port, "--host=::1", "--allowed-host=a",
         "--allowed-host=b", "--replace-images", "--chat-format=kimi-k2.5"}));
    EXPECT_EQ(options.openai.http.port, 1);
    EXPECT_EQ(options.openai.http.host, "::1");
    EXPECT_THAT(options.openai.http.allowed_hosts,
                testing::ElementsAre("a", "b"));
    EXPECT_TRUE(options.openai.replace_images);
    EXPECT_EQ(options.engine.chat_format, ChatFormat::kK25);
  }
}

// Parsing opens no port, so nothing here listens.
TEST_F(FlagsTest, BeyondLoopbackNeedsAKeyOrAFlag) {
  const auto accepts = [](const Arguments& arguments) {
    return std::holds_alternative<ServerOptions>(Parse(arguments));
  };
  const char* keys = Config("a-key\n");
  for (const char* host : {"0.0.0.0", "0", "::", "[::]", "192.0.2.1"}) {
    SCOPED_TRACE(host);
    EXPECT_THAT(Complaint({"--model=.", "--host", host}),
                HasSubstr("--allow-unauthenticated"));
    EXPECT_TRUE(
        accepts({"--model=.", "--host", host, "--allow-unauthenticated"}));
    EXPECT_TRUE(accepts({"--model=.", "--host", host, "--api-key-file", keys}));
  }
  for (const char* host : {"127.0.0.1", "127.1.2.3", "[::1]", "localhost"}) {
    EXPECT_TRUE(accepts({"--model=.", "--host", host})) << host;
  }
}

TEST_F(FlagsTest, AllowingUnauthenticatedListeningLeavesKeysInForce) {
  const auto options =
      std::get<ServerOptions>(Parse({"--model=.", "--allow-unauthenticated",
                                     "--api-key-file", Config("a-key")}));
  EXPECT_FALSE(options.grpc.access.keys.Check("").ok());
  EXPECT_FALSE(options.openai.http.access.keys.Check("").ok());
}

TEST_F(FlagsTest, NamesTheFlagAtFault) {
  EXPECT_THAT(Complaint({}), HasSubstr("--model"));
  for (const std::string flag : {"--draft-model=no-such-folder",
                                 "--speculation=tree",
                                 "--speculation=tree:0",
                                 "--speculation=tree:65",
                                 "--speculation=tree:7x",
                                 "--device=tpu",
                                 "--load-format=1",
                                 "--max-model-len=1",
                                 "--max-num-seqs=0",
                                 "--max-num-seqs=99999999999",
                                 "--max-num-batched-tokens=-1",
                                 "--gpu-memory-utilization=0",
                                 "--gpu-memory-utilization=95",
                                 "--gpu-memory-utilization=nan",
                                 "--kv-cache-tokens=0",
                                 "--kv-cache-tokens=4k",
                                 "--grpc-port=65536",
                                 "--http-port=65536",
                                 "--chat-format=llama",
                                 "--kv-offloading-size=-1",
                                 "--kv-offloading-size=nan",
                                 "--shutdown-timeout=-1",
                                 "--no-such-flag=1"}) {
    EXPECT_THAT(Complaint({"--model=.", flag.c_str()}),
                HasSubstr(flag.substr(0, flag.find('='))));
  }
}

TEST_F(FlagsTest, ReadsAConfigFileAsWindowsSavesIt) {
  const char* config = Config(
      "\xEF\xBB\xBFmodel = \".\"\r\n\r\n# A comment.\r"
      "served-model-name = \"my kimi\"\r\nspeculation = chain  # Or off.\r\n"
      "skip-tokenizer-init = true\r\nmax-num-seqs = 3\r\n");
  const auto options =
      std::get<ServerOptions>(Parse({"--config", config, "--max-num-seqs=4"}));
  EXPECT_EQ(options.engine.model, ".");
  EXPECT_EQ(options.served_model_name, "my kimi");
  EXPECT_EQ(SpeculationName(options.engine.speculation.value()), "chain");
  EXPECT_TRUE(options.engine.skip_tokenizer_init);
  EXPECT_EQ(options.engine.max_num_seqs, 4);
}

TEST_F(FlagsTest, RefusesABadConfigFile) {
  EXPECT_THAT(Complaint({"--model=.", "--config=no-such-file"}),
              HasSubstr("no-such-file"));
  EXPECT_THAT(Complaint({"--model=.", "--config", Config("max_num_seqs = 3")}),
              HasSubstr("max_num_seqs"));
  EXPECT_THAT(Complaint({"--model=.", "--config", Config("max-num-seqs = 0")}),
              HasSubstr("max-num-seqs"));
}

TEST_F(FlagsTest, TheExampleConfigFileIsValid) {
  const std::string example = SourceDir() / "deploy/kdtree.conf";
  const auto options = std::get<ServerOptions>(
      Parse({"--config", example.c_str(), "--model=.", "--draft-model=."}));
  EXPECT_EQ(options.served_model_name, "kimi-k2.6");
}

}  // namespace
}  // namespace kdtree
