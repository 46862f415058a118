// The words and figures of a report, for the terminal and for HTML alike.
#pragma once

#include <string>
#include <vector>

#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

struct Table {
  std::string title;
  std::vector<std::vector<std::string>> rows;  // The first holds the headings.
};

// "8 at once" or "2.5/s".
std::string LoadName(const Load& load);

// What was measured, as lines.
std::vector<std::string> Subject(const Run& run);

// What would make the figures mislead. Known before the run starts.
std::vector<std::string> Warnings(const Run& run);

std::vector<Table> Tables(const Run& run);

// Errors, and the first answer of each level that differs from the saved one.
std::vector<std::string> Findings(const Run& run);

// Tables and findings as plain text.
std::string TextReport(const Run& run);

}  // namespace kdtree::load
