#include "client/load/record.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/file.h"
#include "base/mapped_file.h"
#include "base/status.h"
#include "client/load/summary.h"
#include "client/load/workload.h"

namespace kdtree::load {
namespace {

namespace util = google::protobuf::util;

// Protobuf's own limit on a message is just above this.
constexpr size_t kMaxRecordBytes = 2'000'000'000;

std::string ToJson(const Run& run, bool indented) {
  util::JsonPrintOptions options;
  options.add_whitespace = indented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  CHECK(util::MessageToJsonString(run, &json, options).ok());
  return json;
}

bool CanReplay(const Level& level) {
  const Load& load = level.load();
  const bool paced = load.concurrency() == 0
                         ? load.arrivals_s_size() == load.conversations()
                         : load.concurrency() > 0 &&
                               load.concurrency() <= kMaxOpenConversations;
  return paced && load.conversations() > 0 &&
         load.conversations() <= kMaxConversations &&
         std::is_sorted(level.samples().begin(), level.samples().end(),
                        Precedes);
}

}  // namespace

std::string RecordJson(const Run& run) {
  return ToJson(run, /*indented=*/false) + "\n";
}

std::string FiguresJson(Run run) {
  run.mutable_workload()->clear_conversations();
  for (Level& level : *run.mutable_levels()) {
    level.mutable_load()->clear_arrivals_s();
    level.clear_samples();
    if (level.has_agreement()) {
      level.mutable_agreement()->clear_first_difference();
    }
  }
  return ToJson(run, /*indented=*/true);
}

absl::StatusOr<Run> ReadRecord(const std::filesystem::path& path) {
  const auto invalid = [&](const std::string& why) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), ": not a file from `kdtree bench --save`: ", why));
  };
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  std::string_view json = file.contents();
  if (json.size() > kMaxRecordBytes) {
    return invalid(absl::StrCat("it has over ", kMaxRecordBytes, " bytes"));
  }
  if (json.starts_with(kByteOrderMark)) {
    json.remove_prefix(std::strlen(kByteOrderMark));
  }
  Run run;
  const auto parsed = util::JsonStringToMessage(json, &run);
  if (!parsed.ok()) return invalid(parsed.ToString().substr(0, 300));
  if (run.workload().conversations().empty()) {
    return invalid("it has no prompts");
  }
  if (run.levels().empty() ||
      !std::all_of(run.levels().begin(), run.levels().end(), CanReplay)) {
    return invalid("its levels are missing or damaged");
  }
  return run;
}

}  // namespace kdtree::load
