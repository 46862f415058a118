#include "engine/checkpoint/quantization.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/settings.h"
#include "engine/checkpoint/checkpoint.h"

namespace kdtree {
namespace {

std::vector<Settings> ConfigGroups(const Settings& quantization) {
  const Settings groups = quantization.Object("config_groups");
  std::vector<Settings> each;
  for (const std::string& name : groups.Keys()) {
    each.push_back(groups.Object(name));
  }
  if (each.empty()) {
    quantization.Refuse("config_groups", "must describe the weights");
  }
  return each;
}

void RequireInt4(const Settings& quantization) {
  quantization.Require("format", {"pack-quantized"});
  for (const Settings& group : ConfigGroups(quantization)) {
    group.RequireIfSet("format", {"pack-quantized"});
    for (const char* key : {"input_activations", "output_activations"}) {
      if (group.Has(key)) group.Refuse(key, "only null is supported");
    }
    const Settings weights = group.Object("weights");
    weights.Require("type", {"int"});
    weights.Require("num_bits", {4});
    weights.Require("group_size", {kInt4Group});
    weights.RequireIfSet("strategy", {"group"});
    weights.RequireIfSet("symmetric", {true});
    weights.RequireIfSet("actorder", {false});
  }
}

void RequireFp8(const Settings& quantization) {
  quantization.RequireIfSet("fmt", {"e4m3"});
  quantization.Require("weight_block_size", {kFp8Block});
}

void RequireNvfp4(const Settings& quantization) {
  quantization.Require("quant_algo", {"NVFP4"});
  for (const Settings& group : ConfigGroups(quantization)) {
    const Settings weights = group.Object("weights");
    weights.Require("type", {"float"});
    weights.Require("num_bits", {4});
    weights.Require("group_size", {kNvfp4Group});
  }
}

}  // namespace

Quantization Quantization::Read(const Settings& holder,
                                const std::string& prefix) {
  if (!holder.Has("quantization_config")) return Quantization();
  const Settings settings = holder.Object("quantization_config");
  settings.Require("quant_method", {"compressed-tensors", "fp8", "modelopt"});
  const std::string method = settings.String("quant_method");
  if (method == "compressed-tensors") {
    RequireInt4(settings);
    return Quantization(Format::kInt4);
  }
  const bool fp8 = method == "fp8";
  (fp8 ? RequireFp8 : RequireNvfp4)(settings);
  Quantization quantization(fp8 ? Format::kFp8 : Format::kNvfp4);
  const char* key = fp8 ? "modules_to_not_convert" : "ignore";
  if (!settings.Has(key)) return quantization;
  for (const std::string& module : settings.Strings(key)) {
    quantization.excepted_.push_back(
        std::string(absl::StripPrefix(module, prefix)) + ".*");
  }
  return quantization;
}

void Quantization::Survey(const Checkpoint& checkpoint,
                          const std::string& prefix) {
  if (format_ == Format::kBf16) return;
  found_in_bf16_.emplace();
  checkpoint.ForEach([&](const std::string& name, DType dtype) {
    if (dtype == DType::kBf16 && name.ends_with(".weight") &&
        name.starts_with(prefix)) {
      found_in_bf16_->insert(name.substr(prefix.size()));
    }
  });
}

Format Quantization::Of(const std::string& tensor) const {
  // INT4 has no dense kernel. No format has one for tables or the router.
  if (!absl::StrContains(tensor,
                         format_ == Format::kInt4 ? ".experts." : "_proj")) {
    return Format::kBf16;
  }
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), tensor.c_str(), /*flags=*/0) == 0;
  };
  const bool plain = found_in_bf16_ ? found_in_bf16_->contains(tensor)
                                    : std::ranges::any_of(excepted_, matches);
  return plain ? Format::kBf16 : format_;
}

}  // namespace kdtree
