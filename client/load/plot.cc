#include "client/load/plot.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace kdtree::load {
namespace {

constexpr int kWidth = 520, kHeight = 300;
constexpr int kLeft = 62, kRight = 500, kTop = 12, kBottom = 254;

// Okabe and Ito's, which the colour-blind can tell apart.
constexpr const char* kColours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                    "#e69f00", "#56b4e9", "#777777"};

struct Axis {
  double Pixel(double value) const {
    return first_pixel + (last_pixel - first_pixel) * value / (step * steps);
  }

  double step;
  int steps;
  double first_pixel;
  double last_pixel;
};

// At most five steps of 1, 2 or 5 times a power of ten. REQUIRES: largest > 0.
Axis NumberAxis(double largest, double first_pixel, double last_pixel) {
  const double unit = std::pow(10, std::floor(std::log10(largest / 5)));
  const double least = largest / 5 / unit;
  const double step = unit * (least <= 1   ? 1
                              : least <= 2 ? 2
                              : least <= 5 ? 5
                                           : 10);
  return {step, static_cast<int>(std::ceil(largest / step)), first_pixel,
          last_pixel};
}

std::string Label(double x, double y, const char* anchor,
                  const std::string& text) {
  return absl::StrFormat(
      R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
      EscapeHtml(text));
}

std::string Grid(const Plot& plot, const Axis& x, const Axis& y) {
  std::string svg;
  for (int i = 0; i <= y.steps; ++i) {
    const double at = y.Pixel(i * y.step);
    absl::StrAppendFormat(&svg, R"(<path class="grid" d="M%d %.1fH%d"/>)",
                          kLeft, at, kRight);
    svg += Label(kLeft - 6, at + 4, "end", absl::StrCat(i * y.step));
  }
  for (int i = 0; i <= x.steps; ++i) {
    svg += Label(x.Pixel(i * x.step), kBottom + 18, "middle",
                 plot.categories.empty() ? absl::StrCat(i * x.step)
                                         : plot.categories[i]);
  }
  return absl::StrCat(
      svg, Label((kLeft + kRight) / 2.0, kHeight - 6, "middle", plot.x_label),
      R"svg(<g transform="rotate(-90)">)svg",
      Label(-(kTop + kBottom) / 2.0, 13, "middle", plot.y_label), "</g>");
}

const char* Colour(const Series& series) {
  return kColours[series.colour % std::size(kColours)];
}

std::string Line(const Series& series, const std::string& points) {
  return absl::StrFormat(R"(<polyline stroke="%s"%s points="%s"/>)",
                         Colour(series),
                         series.dashed ? R"( class="dashed")" : "", points);
}

std::string Curve(const Series& series, bool markers, const Axis& x,
                  const Axis& y) {
  std::string points, circles;
  for (const Point& point : series.points) {
    const double across = x.Pixel(point.x), down = y.Pixel(point.y);
    absl::StrAppendFormat(&points, "%.1f,%.1f ", across, down);
    if (!markers) continue;
    absl::StrAppendFormat(
        &circles,
        R"(<circle cx="%.1f" cy="%.1f" r="3.5" fill="%s"><title>%.1f</title>)"
        "</circle>",
        across, down, Colour(series), point.y);
  }
  return Line(series, points) + circles;
}

}  // namespace

std::string Draw(const Plot& plot) {
  Point largest;
  for (const Series& series : plot.series) {
    for (const Point& point : series.points) {
      largest = {std::max(largest.x, point.x), std::max(largest.y, point.y)};
    }
  }
  if (largest.y == 0) return "";
  constexpr int kInset = 24;
  const Axis x = plot.categories.empty()
                     ? NumberAxis(largest.x, kLeft, kRight)
                     : Axis{1, static_cast<int>(plot.categories.size()) - 1,
                            kLeft + kInset, kRight - kInset};
  const Axis y = NumberAxis(largest.y, kBottom, kTop);

  std::string svg = Grid(plot, x, y), legend;
  for (const Series& series : plot.series) {
    svg += Curve(series, plot.markers, x, y);
    absl::StrAppend(&legend, R"(<span><svg viewBox="0 0 26 8">)",
                    Line(series, "0,4 26,4"), "</svg>", EscapeHtml(series.name),
                    "</span>");
  }
  return absl::StrFormat(
      R"(<figure><figcaption>%s</figcaption><svg role="img" )"
      R"(viewBox="0 0 %d %d">%s</svg><div class="legend">%s</div></figure>)"
      "\n",
      EscapeHtml(plot.title), kWidth, kHeight, svg, legend);
}

std::string EscapeHtml(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

}  // namespace kdtree::load
