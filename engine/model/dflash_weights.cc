// The drafter's tensors, and each rank's slice of them.
#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/rope.h"
#include "engine/model/dflash.h"
#include "engine/model/manifest.h"

namespace kdtree {
namespace {

constexpr int kTapColumnUnit = 8;

std::string LayerPrefix(int layer) {
  return absl::StrCat("layers.", layer, ".");
}

class DflashDescriber {
 public:
  DflashDescriber(const DraftConfig& config, int hidden, Shard shard,
                  ManifestWriter& manifest)
      : config_(config), hidden_(hidden), shard_(shard), manifest_(manifest) {}

  DflashWeights Model() {
    std::vector<Slice> context_kv;
    std::vector<Slice> key_norms;
    for (int i = 0; i < config_.num_hidden_layers; ++i) {
      const std::string prefix = LayerPrefix(i) + "self_attn.";
      AppendKeysAndValues(prefix, context_kv);
      key_norms.push_back(Slice::OfVector(prefix + "k_norm.weight", kHeadDim));
    }
    DflashWeights weights = {
        .heads = shard_.Of(config_.num_attention_heads).count,
        .kv_heads = KvHeads().count,
        .rotary = manifest_.AddRotary(MakeRope(config_.rope, kHeadDim)),
        .fc = Fc(),
        .context_norm = NormOf("hidden_norm", hidden_),
        .context_kv = manifest_.AddMatrix(Stack(context_kv)),
        .context_key_norms =
            manifest_.AddNorms(Stack(key_norms), config_.rms_norm_eps),
        .first_norm = NormBefore(0)};
    for (int i = 0; i < config_.num_hidden_layers; ++i) {
      weights.layers.push_back(Layer(i));
    }
    return weights;
  }

 private:
  // When ranks outnumber the KV heads, several of them hold the same one.
  Range KvHeads() const {
    const int all = config_.num_key_value_heads;
    return {shard_.rank * all / shard_.ranks, std::max(all / shard_.ranks, 1)};
  }

  void AppendKeysAndValues(const std::string& prefix,
                           std::vector<Slice>& slices) const {
    const int rows = config_.num_key_value_heads * kHeadDim;
    const Range heads = KvHeads();
    for (int head = heads.first; head < heads.first + heads.count; ++head) {
      for (const char* name : {"k_proj.weight", "v_proj.weight"}) {
        slices.push_back(Slice::OfMatrix(prefix + name, rows, hidden_)
                             .Rows({head * kHeadDim, kHeadDim}));
      }
    }
  }

  Matrix Fc() {
    const auto taps = static_cast<int>(config_.target_layer_ids.size());
    const Slice fc = Slice::OfMatrix("fc.weight", hidden_, taps * hidden_);
    const Range mine = shard_.Of(hidden_);
    std::vector<Slice> slices(taps);
    for (int tap = 0; tap < taps; ++tap) {
      slices[tap] = fc.Columns({tap * hidden_ + mine.first, mine.count});
    }
    return manifest_.AddMatrix(SideBySide(slices));
  }

  Norm NormOf(const std::string& name, int size) {
    return manifest_.AddNorm(name + ".weight", size, config_.rms_norm_eps);
  }

  Norm NormBefore(int layer) {
    return NormOf(layer < config_.num_hidden_layers
                      ? LayerPrefix(layer) + "input_layernorm"
                      : "norm",
                  hidden_);
  }

  DflashLayer Layer(int index) {
    const std::string prefix = LayerPrefix(index);
    const std::string attention = prefix + "self_attn.";
    const int queries = config_.num_attention_heads * kHeadDim;
    const Range mine = shard_.Of(queries);
    std::vector<Slice> qkv = {
        Slice::OfMatrix(attention + "q_proj.weight", queries, hidden_)
            .Rows(mine)};
    AppendKeysAndValues(attention, qkv);
    const Slice out =
        Slice::OfMatrix(attention + "o_proj.weight", hidden_, queries)
            .Columns(mine);
    return {.qkv = manifest_.AddMatrix(Stack(qkv)),
            .query_norm = NormOf(attention + "q_norm", kHeadDim),
            .key_norm = NormOf(attention + "k_norm", kHeadDim),
            .window = config_.sliding_layers.contains(index)
                          ? config_.sliding_window
                          : 0,
            .attention_out = manifest_.AddMatrix(out, kResidualGain),
            .mlp_norm = NormOf(prefix + "post_attention_layernorm", hidden_),
            .mlp = manifest_.AddMlp(SliceMlp(
                prefix + "mlp.", hidden_, config_.intermediate_size, shard_)),
            .next_norm = NormBefore(index + 1)};
  }

  const DraftConfig& config_;
  int hidden_;
  Shard shard_;
  ManifestWriter& manifest_;
};

}  // namespace

absl::Status CheckDflashSplit(const DraftConfig& config, int hidden,
                              Shard shard) {
  const auto check = [&](const char* key, int64_t size, int unit) {
    return shard.CheckSplit(absl::StrCat("the drafter's ", key), size, unit);
  };
  RETURN_IF_ERROR(check("num_attention_heads", config.num_attention_heads, 1));
  if (shard.ranks % config.num_key_value_heads != 0) {
    RETURN_IF_ERROR(
        check("num_key_value_heads", config.num_key_value_heads, 1));
  }
  RETURN_IF_ERROR(
      check("intermediate_size", config.intermediate_size, kMatrixColUnit));
  RETURN_IF_ERROR(check("hidden_size", hidden, kTapColumnUnit));
  return check("hidden_size times the number of target_layer_ids",
               hidden * std::ssize(config.target_layer_ids), kMatrixColUnit);
}

DflashWeights DescribeDflash(const DraftConfig& config, int hidden, Shard shard,
                             ManifestWriter& manifest) {
  return DflashDescriber(config, hidden, shard, manifest).Model();
}

std::string DflashTensorPrefix(const Checkpoint& checkpoint) {
  return checkpoint.Contains("model.norm.weight") ? "model." : "";
}

std::vector<Tap> DflashTaps(const DraftConfig& config,
                            const TargetConfig& target, Shard shard) {
  const Range mine = shard.Of(target.hidden_size);
  const auto count = static_cast<int>(config.target_layer_ids.size());
  std::vector<Tap> taps(target.num_hidden_layers);
  for (int i = 0; i < count; ++i) {
    taps[config.target_layer_ids[i]] = {.out_width = count * mine.count,
                                        .out_column = i * mine.count,
                                        .column = mine.first,
                                        .columns = mine.count};
  }
  return taps;
}

}  // namespace kdtree
