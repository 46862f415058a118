// Line charts, as HTML with inline SVG.
#pragma once

#include <string>
#include <vector>

namespace kdtree::load {

struct Point {
  double x = 0;
  double y = 0;
};

struct Series {
  std::string name;
  int colour = 0;
  bool dashed = false;
  std::vector<Point> points;  // None is negative.
};

struct Plot {
  std::string title;
  std::string x_label;
  std::string y_label;
  // If given, two or more, which label x = 0, 1 and so on.
  std::vector<std::string> categories;
  bool markers = true;
  std::vector<Series> series;
};

// A <figure> whose axes start at 0, or nothing if there is nothing to show.
std::string Draw(const Plot& plot);

std::string EscapeHtml(const std::string& text);

}  // namespace kdtree::load
