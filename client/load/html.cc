#include "client/load/html.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/load/plot.h"
#include "client/load/summary.h"
#include "client/load/tables.h"

namespace kdtree::load {
namespace {

constexpr char kHead[] = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kdtree bench</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px;
       margin: 2em auto; padding: 0 1em }
h2, figcaption { font-size: 1em; font-weight: 600; margin: 1.8em 0 .5em }
p { margin: .2em 0; overflow-wrap: anywhere }
.warning { margin: 1em 0; padding: .5em .8em; background: #e69f0022;
           border-left: 4px solid #e69f00 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: right; white-space: pre;
         border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left; padding-left: 0 }
.plots { display: grid; gap: 0 2em;
         grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
figure { margin: 0 }
text { font-size: 12px; fill: currentColor }
polyline { fill: none; stroke-width: 2 }
.dashed { stroke-dasharray: 5 4 }
.grid { stroke: #8884 }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.2em; font-size: 13px;
          justify-content: center }
.legend svg { width: 26px; margin-right: .4em }
</style>
<h1>kdtree bench</h1>
)";

std::string Paragraphs(const std::vector<std::string>& lines,
                       const char* attributes = "") {
  std::string html;
  for (const std::string& line : lines) {
    absl::StrAppend(&html, "<p", attributes, ">", EscapeHtml(line), "</p>\n");
  }
  return html;
}

std::string AsHtml(const Table& table) {
  std::string html = absl::StrCat("<h2>", EscapeHtml(table.title),
                                  R"(</h2><div class="table"><table>)");
  for (const std::vector<std::string>& row : table.rows) {
    html += "\n<tr>";
    for (const std::string& cell : row) {
      absl::StrAppend(&html, &row == &table.rows.front() ? "<th>" : "<td>",
                      EscapeHtml(cell));
    }
  }
  return html + "</table></div>\n";
}

// A figure for each level. 0 is absent.
struct Measure {
  const char* name;
  double (*of)(const Summary&);
};

double Output(const Summary& s) { return s.output_tokens_per_s(); }

class Plots {
 public:
  Plots(const Run& run, const Run& saved) : run_(run), saved_(saved) {}

  Plot ByLoad(const char* title, const char* unit,
              const std::vector<Measure>& measures) const {
    const bool concurrent = run_.levels(0).load().concurrency() > 0;
    Plot plot = {
        .title = title,
        .x_label = concurrent ? "conversations at once" : "arrivals a second",
        .y_label = unit};
    for (const Level& level : run_.levels()) {
      plot.categories.push_back(absl::StrCat(
          concurrent ? level.load().concurrency() : level.load().rate()));
    }
    for (int colour = 0; const Measure& measure : measures) {
      AddBoth(plot, measure.name, colour++, [&](const Run& run) {
        return EachLevel(run, [&](int index, const Summary& summary) {
          return Point{1.0 * index, measure.of(summary)};
        });
      });
    }
    return plot;
  }

  Plot Frontier() const {
    Plot plot = {.title = "What each stream gets, against what all get",
                 .x_label = "output tokens/s in all",
                 .y_label = "tokens/s for the median stream"};
    AddBoth(plot, "each load", 0, [&](const Run& run) {
      return EachLevel(run, [](int, const Summary& summary) {
        const double inter_token = summary.inter_token_ms().p50();
        return Point{Output(summary), inter_token > 0 ? 1000 / inter_token : 0};
      });
    });
    return plot;
  }

  Plot Percentiles(const char* title, std::vector<double> Times::*which) const {
    Plot plot = {.title = title,
                 .x_label = "percentile of requests",
                 .y_label = "ms",
                 .markers = false};
    for (int i = 0; i < run_.levels_size(); ++i) {
      AddBoth(plot, LoadName(run_.levels(i).load()), i, [&](const Run& run) {
        const std::vector<double> times =
            TimesOf(run.levels(i).samples()).*which;
        std::vector<Point> points;
        for (int percent = 0; percent <= 100 && !times.empty(); ++percent) {
          points.push_back({1.0 * percent, Quantile(times, percent / 100.0)});
        }
        return points;
      });
    }
    return plot;
  }

 private:
  // The saved run may have levels that this one has not reached.
  std::vector<Point> EachLevel(const Run& run, const auto& point_of) const {
    std::vector<Point> points;
    for (int i = 0; i < run_.levels_size(); ++i) {
      const Point point = point_of(i, run.levels(i).summary());
      if (point.y > 0) points.push_back(point);
    }
    return points;
  }

  void AddBoth(Plot& plot, const std::string& name, int colour,
               const auto& points_of) const {
    plot.series.push_back({name, colour, /*dashed=*/false, points_of(run_)});
    if (saved_.levels().empty()) return;
    plot.series.push_back(
        {name + ", saved", colour, /*dashed=*/true, points_of(saved_)});
  }

  const Run& run_;
  const Run& saved_;
};

std::string DrawSweep(const Plots& plots) {
  using S = const Summary&;
  return absl::StrCat(
      Draw(plots.ByLoad("Throughput", "tokens/s", {{"output", Output}})),
      Draw(plots.Frontier()),
      Draw(plots.ByLoad(
          "Time to the first token", "ms",
          {{"p50", [](S s) { return s.first_token_ms().p50(); }},
           {"p99", [](S s) { return s.first_token_ms().p99(); }}})),
      Draw(plots.ByLoad(
          "Time between tokens", "ms",
          {{"p50", [](S s) { return s.inter_token_ms().p50(); }},
           {"p99", [](S s) { return s.inter_token_ms().p99(); }}})));
}

}  // namespace

std::string HtmlReport(const Run& run, const Run& saved) {
  std::string html =
      absl::StrCat(kHead, Paragraphs(Subject(run)),
                   Paragraphs({"Started: " + run.started()}),
                   Paragraphs(Warnings(run), R"( class="warning")"));
  for (const Table& table : Tables(run)) html += AsHtml(table);
  if (const auto findings = Findings(run); !findings.empty()) {
    absl::StrAppend(&html, "<h2>Errors and differences</h2>",
                    Paragraphs(findings));
  }
  const Plots plots(run, saved);
  return absl::StrCat(
      html, R"(<div class="plots">)",
      run.levels_size() > 1 ? DrawSweep(plots) : "",
      Draw(plots.Percentiles("Spread of the time to the first token",
                             &Times::first_token)),
      Draw(plots.Percentiles("Spread of the time between tokens",
                             &Times::inter_token)),
      "</div></html>\n");
}

}  // namespace kdtree::load
