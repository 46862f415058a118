#include "client/load/tables.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kdtree::load {
namespace {

using Row = std::vector<std::string>;

constexpr char kAbsent[] = "-";
constexpr size_t kMaxErrorsShown = 5;

// Three digits, or all that precede the point.
std::string Figure(double value, bool known = true) {
  if (!known) return kAbsent;
  return absl::StrFormat("%.*f", value < 10 ? 2 : value < 100 ? 1 : 0, value);
}

std::string Percent(double share, bool known) {
  return known ? absl::StrFormat("%.1f%%", 100 * share) : kAbsent;
}

std::string Ratio(double now, double before) {
  return now > 0 && before > 0 ? absl::StrFormat("%.2fx", now / before)
                               : kAbsent;
}

Row Throughput(const Summary& s) {
  return {absl::StrCat(s.succeeded()),
          absl::StrCat(s.failed()),
          Figure(s.requests_per_s()),
          Figure(s.prompt_tokens_per_s()),
          Figure(s.output_tokens_per_s()),
          Figure(s.tokens_per_pass(), s.has_tokens_per_pass()),
          Percent(s.cached_share(), s.has_cached_share())};
}

Row Latency(const Summary& s) {
  const Distribution& first = s.first_token_ms();
  const Distribution& inter = s.inter_token_ms();
  return {Figure(first.p50(), s.has_first_token_ms()),
          Figure(first.p90(), s.has_first_token_ms()),
          Figure(first.p99(), s.has_first_token_ms()),
          Figure(inter.p50(), s.has_inter_token_ms()),
          Figure(inter.p90(), s.has_inter_token_ms()),
          Figure(inter.p99(), s.has_inter_token_ms()),
          Figure(s.chunk_gap_ms().p99(), s.has_chunk_gap_ms()),
          Figure(s.request_ms().p50(), s.has_request_ms())};
}

Table BySummary(const Run& run, std::string title, Row headings,
                Row (*cells)(const Summary&)) {
  Table table = {std::move(title), {std::move(headings)}};
  const auto add = [&](const std::string& name, const Summary& summary) {
    Row& row = table.rows.emplace_back(cells(summary));
    row.insert(row.begin(), name);
  };
  for (const Level& level : run.levels()) {
    add(LoadName(level.load()), level.summary());
    if (level.has_saved_summary()) add("  saved", level.saved_summary());
  }
  return table;
}

Table Comparison(const Run& run) {
  Table table = {"Against the saved run (above 1x is faster)",
                 {{"Load", "Output/s", "TTFT p50", "ITL p50", "Identical",
                   "Common prefix"}}};
  for (const Level& level : run.levels()) {
    const Summary& now = level.summary();
    const Summary& saved = level.saved_summary();
    const Agreement& agreement = level.agreement();
    table.rows.push_back(
        {LoadName(level.load()),
         Ratio(now.output_tokens_per_s(), saved.output_tokens_per_s()),
         Ratio(saved.first_token_ms().p50(), now.first_token_ms().p50()),
         Ratio(saved.inter_token_ms().p50(), now.inter_token_ms().p50()),
         level.has_agreement()
             ? absl::StrCat(agreement.identical(), " of ", agreement.compared())
             : kAbsent,
         Percent(agreement.common_prefix_share(), agreement.compared() > 0)});
  }
  return table;
}

void AddErrors(const std::string& load, const Summary& summary,
               std::vector<std::string>& lines) {
  std::vector<std::pair<int, std::string>> errors;
  for (const auto& [message, count] : summary.errors()) {
    errors.emplace_back(count, message);
  }
  std::sort(errors.rbegin(), errors.rend());
  int others = summary.failed();
  errors.resize(std::min(errors.size(), kMaxErrorsShown));
  for (const auto& [count, message] : errors) {
    lines.push_back(absl::StrCat(load, ": ", count, " failed with ", message));
    others -= count;
  }
  if (others > 0) {
    lines.push_back(absl::StrCat(load, ": ", others, " failed in other ways"));
  }
}

std::string AsText(const Table& table) {
  std::vector<int> widths(table.rows.front().size());
  for (const Row& row : table.rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max<int>(widths[i], row[i].size());
    }
  }
  std::string text = absl::StrCat("\n", table.title, "\n");
  for (const Row& row : table.rows) {
    absl::StrAppendFormat(&text, "%-*s", widths[0], row[0]);
    for (size_t i = 1; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "  %*s", widths[i], row[i]);
    }
    text += '\n';
  }
  return text;
}

}  // namespace

std::string LoadName(const Load& load) {
  return load.concurrency() > 0 ? absl::StrCat(load.concurrency(), " at once")
                                : absl::StrCat(load.rate(), "/s");
}

std::vector<std::string> Subject(const Run& run) {
  const Workload& workload = run.workload();
  std::vector<std::string> lines = {"Server: " + run.server()};
  if (!run.saved_server().empty()) {
    lines.push_back("Saved run: " + run.saved_server());
  }
  lines.push_back(absl::StrCat("Prompts: ", workload.source(),
                               ", at temperature ", workload.temperature(),
                               workload.ignore_eos() ? ", ignoring EOS" : ""));
  return lines;
}

std::vector<std::string> Warnings(const Run& run) {
  const Workload& workload = run.workload();
  std::vector<std::string> warnings;
  if (workload.synthetic()) {
    warnings.emplace_back(
        "Random prompts mislead speculation: their answers are nonsense or "
        "loops, which a drafter predicts far worse or far better than real "
        "text. Use --prompts with your own traffic.");
  } else if (workload.ignore_eos()) {
    warnings.emplace_back(
        "Past its end token a model tends to loop, which flatters "
        "speculation.");
  }
  if (!run.saved_server().empty() && workload.temperature() > 0) {
    warnings.emplace_back(
        "The saved run is not greedy, so answers are not compared.");
  }
  return warnings;
}

std::vector<Table> Tables(const Run& run) {
  std::vector<Table> tables = {
      BySummary(run, "Throughput (prompt and output in tokens)",
                {"Load", "Answers", "Errors", "Answers/s", "Prompt/s",
                 "Output/s", "Tokens/pass", "Cached"},
                Throughput),
      BySummary(run,
                "Milliseconds to the first token (TTFT), between tokens (ITL) "
                "and between chunks",
                {"Load", "TTFT p50", "p90", "p99", "ITL p50", "p90", "p99",
                 "Gap p99", "Total p50"},
                Latency)};
  if (!run.saved_server().empty()) tables.push_back(Comparison(run));
  return tables;
}

std::vector<std::string> Findings(const Run& run) {
  std::vector<std::string> lines;
  for (const Level& level : run.levels()) {
    const std::string load = LoadName(level.load());
    AddErrors(load, level.summary(), lines);
    const Agreement& agreement = level.agreement();
    if (agreement.other_prompt_length() > 0) {
      lines.push_back(absl::StrCat(
          load, ": ", agreement.other_prompt_length(),
          " prompts had another number of tokens in the saved run, so the "
          "tokenizers or chat templates differ"));
    }
    if (!agreement.first_difference().empty()) {
      lines.push_back(absl::StrCat(load, ": the first difference is in ",
                                   agreement.first_difference()));
    }
  }
  return lines;
}

std::string TextReport(const Run& run) {
  std::string text;
  for (const Table& table : Tables(run)) text += AsText(table);
  const std::vector<std::string> findings = Findings(run);
  if (!findings.empty()) text += '\n';
  for (const std::string& line : findings) absl::StrAppend(&text, line, "\n");
  return text;
}

}  // namespace kdtree::load
