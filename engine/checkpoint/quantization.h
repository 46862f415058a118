// Which of a model's matrices are quantised, and how.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/format.h"

namespace kdtree {

class Checkpoint;
class Settings;

// Tensors are named without the wrapper's prefix.
class Quantization {
 public:
  // From the quantization_config in `holder`, whose status takes any refusal.
  static Quantization Read(const Settings& holder, const std::string& prefix);

  Quantization() = default;
  explicit Quantization(Format format) : format_(format) {}

  // From now on the tensors decide. Until then, Of() is a forecast: the lists
  // of exceptions in published configs are incomplete.
  void Survey(const Checkpoint& checkpoint, const std::string& prefix);

  // Either format() or BF16. `tensor` ends in ".weight".
  Format Of(const std::string& tensor) const;

  Format format() const { return format_; }

 private:
  Format format_ = Format::kBf16;
  std::vector<std::string> excepted_;  // Shell patterns.
  std::optional<std::set<std::string>> found_in_bf16_;
};

}  // namespace kdtree
