#include "server/log.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <memory>
#include <utility>

#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

constexpr char kTextPattern[] = "%Y-%m-%d %T.%e %^%l%$ %v";
constexpr char kJsonHead[] = R"({"time":"%Y-%m-%dT%T.%e%z","level":"%l",)";

// These are set once, before any thread logs.
LogOptions log_options = {.requests = false};
spdlog::logger* members = nullptr;   // Its messages are members of JSON.
spdlog::logger* verbatim = nullptr;  // Its messages are whole lines.

std::string Quote(std::string_view text) {
  using Json = nlohmann::json;
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

class QuotedMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    line.append(Quote({message.payload.data(), message.payload.size()}));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<QuotedMessage>();
  }
};

// In `pattern`, %* is the message as a JSON string.
std::shared_ptr<spdlog::logger> MakeLogger(const std::string& name,
                                           const std::string& pattern) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<QuotedMessage>('*').set_pattern(pattern);
  std::shared_ptr<spdlog::logger> logger = spdlog::stderr_color_mt(name);
  logger->set_formatter(std::move(formatter));
  return logger;
}

bool InJson() { return log_options.format == LogFormat::kJson; }

std::string Spell(const std::string& word) {
  return InJson() ? Quote(word) : word;
}
std::string Spell(int count) { return std::to_string(count); }
std::string Spell(double number) { return fmt::format("{:.1f}", number); }

}  // namespace

void StartLogging(const LogOptions& options) {
  log_options = options;
  const std::string head = kJsonHead;
  spdlog::set_default_logger(MakeLogger(
      "kdtree", InJson() ? head + R"("message":%*})" : kTextPattern));
  members = MakeLogger("members", head + "%v}").get();
  verbatim = MakeLogger("verbatim", "%v").get();
  gpr_set_log_function(
      [](gpr_log_func_args* said) { spdlog::warn("gRPC: {}", said->message); });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel /*level*/, const char* /*file*/,
         int /*line*/,
         const std::string& said) { spdlog::warn("Protobuf: {}", said); });
}

void LogRequest(const std::vector<LogField>& fields) {
  if (!log_options.requests) return;
  std::string line = InJson() ? R"("message":"request")" : "request";
  for (const auto& [name, value] : fields) {
    const std::string spelled =
        std::visit([](const auto& held) { return Spell(held); }, value);
    line += InJson() ? fmt::format(R"(,"{}":{})", name, spelled)
                     : fmt::format(" {}={}", name, spelled);
  }
  (InJson() ? members : spdlog::default_logger_raw())->info(line);
}

void LogForRank(int rank, std::string_view line) {
  if (!InJson()) {
    verbatim->info("[rank {}] {}", rank, line);
  } else if (line.starts_with(R"({"time":)")) {
    verbatim->info(R"({{"rank":{},{})", rank, line.substr(1));
  } else {  // From a library, such as NCCL.
    members->info(R"("rank":{},"message":{})", rank, Quote(line));
  }
}

}  // namespace kdtree
