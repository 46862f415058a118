// The daemon's log, which goes to standard error.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kdtree {

enum class LogFormat { kText, kJson };

struct LogOptions {
  LogFormat format = LogFormat::kText;
  bool requests = true;
};

// Sets up spdlog, and sends gRPC's and Protobuf's messages to it. Call it once.
void StartLogging(const LogOptions& options);

struct LogField {
  const char* name;
  std::variant<std::string, int, double> value;  // Text must be one word.
};

// Does nothing before StartLogging.
void LogRequest(const std::vector<LogField>& fields);

// Passes on a line that a follower has printed.
void LogForRank(int rank, std::string_view line);

}  // namespace kdtree
