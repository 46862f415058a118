#include "base/json.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/status.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

// Builds a document from the parser's events. The library's own hook for such
// checks takes quadratic time on an object with many members.
class StrictBuilder final : public nlohmann::json_sax<Json> {
 public:
  StrictBuilder(Json& root, size_t max_values, KeyOrder* order)
      : max_values_(max_values), order_(order), slot_(&root) {}

  const std::string& error() const { return error_; }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string&) override {
    return Add(value);
  }
  bool string(std::string& value) override { return Add(value); }
  bool binary(binary_t& value) override { return Add(value); }
  bool start_object(size_t) override { return Enter(Json::object()); }
  bool start_array(size_t) override { return Enter(Json::array()); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(std::string& name) override {
    auto& members = open_.back()->get_ref<Json::object_t&>();
    // Keys often come sorted, and then the hint saves the search.
    const size_t before = members.size();
    const auto member = members.try_emplace(members.end(), name);
    slot_ = &member->second;
    if (order_ != nullptr) order_->Add(member->first);
    return members.size() > before ||
           Fail(absl::StrCat("the key ", Excerpt(name), " is repeated"));
  }

  bool parse_error(size_t, const std::string&,
                   const Json::exception& error) override {
    // The message quotes the last token, which can be as long as the file.
    return Fail(absl::StrCat("not JSON: ",
                             absl::string_view(error.what()).substr(0, 300)));
  }

 private:
  bool Add(Json value) {
    if (!open_.empty() && open_.back()->is_array()) {
      slot_ = &open_.back()->emplace_back();
    }
    *slot_ = std::move(value);
    return ++values_ <= max_values_ ||
           Fail(absl::StrCat("more than ", max_values_, " values"));
  }

  bool Enter(Json container) {
    if (!Add(std::move(container))) return false;
    open_.push_back(slot_);
    return open_.size() <= kMaxJsonDepth ||
           Fail(absl::StrCat("nested more than ", kMaxJsonDepth, " deep"));
  }

  bool Leave() {
    open_.pop_back();
    return true;
  }

  bool Fail(std::string error) {
    error_ = std::move(error);
    return false;
  }

  const size_t max_values_;
  KeyOrder* const order_;  // May be null.
  size_t values_ = 0;
  Json* slot_;               // Where the next value goes.
  std::vector<Json*> open_;  // Unfinished containers, outermost first.
  std::string error_;
};

}  // namespace

std::vector<const std::string*> KeyOrder::Keys(const Json& value) const {
  std::vector<const std::string*> keys;
  if (!value.is_object()) return keys;
  for (const auto& member : value.get_ref<const Json::object_t&>()) {
    keys.push_back(&member.first);
  }
  std::ranges::sort(keys, {}, [this](auto key) { return places_.at(key); });
  return keys;
}

std::string KeyOrder::Dump(const Json& value) const {
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> parts;
  if (value.is_array()) {
    for (const Json& item : value) parts.push_back(Dump(item));
    return absl::StrCat("[", absl::StrJoin(parts, ","), "]");
  }
  for (const std::string* key : Keys(value)) {
    parts.push_back(absl::StrCat(Json(*key).dump(), ":", Dump(value[*key])));
  }
  return absl::StrCat("{", absl::StrJoin(parts, ","), "}");
}

absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     const std::filesystem::path& source,
                                     size_t max_values, KeyOrder* order) {
  const auto invalid = [&](const std::string& why) {
    return absl::InvalidArgumentError(absl::StrCat(source.string(), ": ", why));
  };
  if (text.size() > kMaxJsonBytes) {
    return invalid(absl::StrCat("more than ", kMaxJsonBytes, " bytes of JSON"));
  }
  Json root;
  StrictBuilder builder(root, max_values, order);
  if (!Json::sax_parse(text, &builder)) return invalid(builder.error());
  if (!root.is_object()) return invalid("not a JSON object");
  return root;
}

absl::StatusOr<Json> ReadJsonObject(const File& file, size_t offset,
                                    size_t bytes) {
  // One byte past the limit is enough to be refused.
  ASSIGN_OR_RETURN(const std::string text,
                   file.ReadString(offset, std::min(bytes, kMaxJsonBytes + 1)));
  return ParseJsonObject(text, file.path());
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const auto file, File::Open(path));
  return ReadJsonObject(*file, 0, file->size());
}

const Json& Member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string Excerpt(const Json& value) {
  constexpr size_t kMaxLength = 200;
  const std::string text = value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                                      Json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace kdtree
