#include "kernels/check/rig.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "kernels/random_weights.h"

namespace kdtree::check {
namespace {

constexpr size_t kBandBytes = 1024;
constexpr char kPoison = '\xFF';

}  // namespace

std::vector<float> RandomValues(size_t count, uint64_t seed, float radius,
                                float center) {
  std::vector<float> values(count);
  ParallelRanges(count, /*work=*/20, [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      values[i] = ToFloat(ToBf16(center + radius * RandomUniform(seed, i)));
    }
  });
  return values;
}

Rig::~Rig() {
  if (!backend_.Finish().ok()) return;  // A download has reported it.
  for (const auto& [buffer, bytes] : allocations_) {
    for (const size_t offset : {size_t{0}, kBandBytes + bytes}) {
      std::string band(kBandBytes, 0);
      Read(band.data(), buffer.get() + offset, kBandBytes);
      const size_t changed = band.find_first_not_of(kPoison);
      trial_.Expect(
          changed == std::string::npos,
          absl::StrFormat(
              "an op wrote %s an array of %d bytes, from byte %d of the band",
              offset == 0 ? "before" : "after", bytes, changed));
    }
  }
}

void Rig::Poison(std::byte* out, size_t bytes) {
  static const std::string poison(1 << 20, kPoison);
  for (size_t done = 0; done < bytes; done += poison.size()) {
    backend_.Copy(out + done, poison.data(),
                  std::min(poison.size(), bytes - done));
  }
}

std::byte* Rig::AllocateBetweenBands(size_t bytes) {
  absl::StatusOr<Buffer> buffer = backend_.Allocate(bytes + 2 * kBandBytes);
  if (!trial_.Expect(buffer.status())) return nullptr;
  std::byte* array = buffer->get() + kBandBytes;
  Poison(array - kBandBytes, kBandBytes);
  Poison(array + bytes, kBandBytes);
  allocations_.push_back({*std::move(buffer), bytes});
  return array;
}

void* Rig::Allocate(const void* contents, size_t bytes) {
  std::byte* array = AllocateBetweenBands(bytes);
  if (array == nullptr) return nullptr;
  if (contents == nullptr) {
    Poison(array, bytes);
  } else {
    backend_.Copy(array, contents, bytes);
  }
  return array;
}

void Rig::Read(void* to, const void* from, size_t bytes) {
  backend_.Copy(to, from, bytes);
  trial_.Expect(backend_.Finish());
}

Real* Rig::PoisonedReals(size_t count) {
  return static_cast<Real*>(Allocate(nullptr, count * backend_.real_size()));
}

Bf16* Rig::UploadBf16(const std::vector<float>& values) {
  std::vector<Bf16> rounded(values.size());
  ParallelRanges(values.size(), /*work=*/10, [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) rounded[i] = ToBf16(values[i]);
  });
  return Upload(rounded);
}

Real* Rig::UploadReals(const std::vector<float>& values) {
  if (backend_.real_size() == sizeof(float)) {
    return reinterpret_cast<Real*>(Upload(values));
  }
  return reinterpret_cast<Real*>(UploadBf16(values));
}

Streams Rig::UploadStreams(const std::vector<Stream>& streams) {
  // What an earlier step could have left behind.
  std::vector<Stream> items = streams;
  items.push_back({.budget = 4, .width = 4});
  const int32_t count = std::ssize(streams);
  return {Upload(items), Upload<int32_t>({count}), count + 1};
}

std::vector<float> Rig::DownloadReals(const Real* array, size_t count) {
  if (backend_.real_size() == sizeof(float)) {
    return Download(reinterpret_cast<const float*>(array), count);
  }
  std::vector<float> values(count);
  std::ranges::transform(Download(reinterpret_cast<const Bf16*>(array), count),
                         values.begin(), ToFloat);
  return values;
}

Real* Rig::Advance(Real* array, int64_t count) const {
  return reinterpret_cast<Real*>(reinterpret_cast<uintptr_t>(array) +
                                 count * backend_.real_size());
}

uint32_t* Rig::RandomWords(size_t count) {
  std::byte* out = AllocateBetweenBands(count * sizeof(uint32_t));
  backend_.FillRandom({FillRandomParams::Kind::kBits, out, count, NextSeed()});
  return reinterpret_cast<uint32_t*>(out);
}

Bf16* Rig::RandomBf16(size_t count, float radius, float center) {
  std::byte* out = AllocateBetweenBands(count * sizeof(Bf16));
  backend_.FillRandom({FillRandomParams::Kind::kUniform, out, count, NextSeed(),
                       center, radius});
  return reinterpret_cast<Bf16*>(out);
}

Real* Rig::RandomReals(size_t count) {
  return UploadReals(RandomValues(count, NextSeed()));
}

Matrix Rig::RandomMatrix(int rows, int cols, Format format, int count) {
  Matrix matrix = {.rows = count * rows, .cols = cols, .format = format};
  matrix.data = reinterpret_cast<Bf16*>(AllocateBetweenBands(matrix.bytes()));
  backend_.FillRandom(RandomWeights(matrix, rows, NextSeed(),
                                    1 / std::sqrt(static_cast<float>(cols))));
  return matrix;
}

MlpWeights Rig::RandomMlp(int hidden, int width, Format format, int count) {
  return {RandomMatrix(2 * width, hidden, format, count),
          RandomMatrix(hidden, width, format, count)};
}

Norm Rig::RandomNorm(int count) {
  // This epsilon is large enough that leaving it out shows.
  return {RandomBf16(count, /*radius=*/0.5F, /*center=*/1),
          /*epsilon=*/0.25F};
}

Rotary Rig::RandomRotary(int pairs, float amplitude) {
  const uint64_t seed = NextSeed();
  std::vector<uint64_t> turns(pairs);
  for (int i = 0; i < pairs; ++i) {
    turns[i] = MixBits(seed * pairs + i) >> (2 + 20 * i / pairs);
  }
  return {Upload(turns), amplitude};
}

}  // namespace kdtree::check
