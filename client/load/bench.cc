#include "client/load/bench.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "client/load/driver.h"
#include "client/load/html.h"
#include "client/load/record.h"
#include "client/load/tables.h"
#include "client/terminal.h"

namespace kdtree::load {
namespace {

absl::Status Write(const std::string& path, const std::string& text,
                   std::ios::openmode mode = std::ios::trunc) {
  std::ofstream file(path, mode);
  file << text << std::flush;
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, path);
}

// A mistake in a name should not cost a whole run, or another file.
absl::Status CheckOutputs(const BenchOptions& options) {
  std::vector<std::string> taken = {options.workload.prompt_file,
                                    options.compare_file};
  for (const std::string& path :
       {options.save_file, options.json_file, options.html_file}) {
    if (path.empty()) continue;
    RETURN_IF_ERROR(Write(path, "", std::ios::app));
    for (const std::string& other : taken) {
      std::error_code absent;
      if (std::filesystem::equivalent(path, other, absent)) {
        return absl::InvalidArgumentError(
            path + " is named twice, and would be overwritten");
      }
    }
    taken.push_back(path);
  }
  return absl::OkStatus();
}

absl::Status WriteOutputs(const BenchOptions& options, const Run& run,
                          const Run& saved) {
  if (!options.save_file.empty()) {
    RETURN_IF_ERROR(Write(options.save_file, RecordJson(run)));
  }
  if (!options.json_file.empty()) {
    RETURN_IF_ERROR(Write(options.json_file, FiguresJson(run)));
  }
  if (options.html_file.empty()) return absl::OkStatus();
  return Write(options.html_file, HtmlReport(run, saved));
}

// Keeps a server's first-call costs out of the figures, and finds a request
// that it would always refuse.
absl::Status WarmUp(Endpoint& endpoint, const Workload& workload) {
  const Query query = {.chat = workload.conversations(0).chat(),
                       .messages = {Message("user", "Hello")},
                       .max_tokens = 8,
                       .temperature = workload.temperature(),
                       .ignore_eos = workload.ignore_eos(),
                       .cache_salt = "bench"};
  return endpoint.Stream(query, [](const auto&...) {}).status();
}

// `planned` has samples only if it comes from a saved run.
Level Measure(Endpoint& endpoint, const Workload& workload,
              const Level& planned) {
  Level level;
  *level.mutable_load() = planned.load();
  *level.mutable_samples() =
      Drive(endpoint, workload, planned.load(), planned.samples());
  *level.mutable_summary() = Summarize(level.samples());
  if (planned.samples().empty()) return level;
  *level.mutable_saved_summary() = planned.summary();
  if (workload.temperature() == 0) {
    *level.mutable_agreement() = Compare(planned.samples(), level.samples());
  }
  return level;
}

}  // namespace

absl::Status RunBench(const BenchOptions& options) {
  const bool replay = !options.compare_file.empty();
  ASSIGN_OR_RETURN(const Run plan, replay ? ReadRecord(options.compare_file)
                                          : PlanRun(options.workload));
  ASSIGN_OR_RETURN(const std::unique_ptr<Endpoint> endpoint,
                   options.endpoint.url.empty()
                       ? ConnectGrpc(options.endpoint)
                       : ConnectOpenAi(options.endpoint));
  RETURN_IF_ERROR(WarmUp(*endpoint, plan.workload()));
  RETURN_IF_ERROR(CheckOutputs(options));

  Run run;
  run.set_server(Printable(endpoint->name()));
  run.set_started(
      absl::FormatTime(absl::RFC3339_sec, absl::Now(), absl::UTCTimeZone()));
  run.set_saved_server(plan.server());
  *run.mutable_workload() = plan.workload();
  RETURN_IF_ERROR(Print(absl::StrJoin(Subject(run), "\n") + "\n"));
  for (const std::string& warning : Warnings(run)) {
    std::cerr << "Warning: " << warning << "\n";
  }

  int failed = 0;
  for (const Level& planned : plan.levels()) {
    Level& level = *run.add_levels();
    level = Measure(*endpoint, run.workload(), planned);
    failed += level.summary().failed();
    RETURN_IF_ERROR(
        WriteOutputs(options, run, replay ? plan : Run::default_instance()));
  }
  RETURN_IF_ERROR(Print(TextReport(run)));
  if (failed == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(failed, " of the requests failed"));
}

}  // namespace kdtree::load
