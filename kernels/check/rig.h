// Device memory for checks, and the seeded values that fill it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "kernels/check/trial.h"

namespace kdtree::check {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Uniform in center +- radius and exact in BF16, so that both back ends get the
// same numbers. The defaults give a variance of 1.
std::vector<float> RandomValues(size_t count, uint64_t seed,
                                float radius = 1.732F, float center = 0);

// Owns arrays on one back end. Each lies between two bands of poison, which is
// NaN as a float and -1 as an integer; a band that changes is a miss. So is
// a failure of the device, after which arrays are null and downloads are zero.
class Rig {
 public:
  explicit Rig(Trial trial)
      : trial_(std::move(trial)), backend_(trial_.backend()) {}
  ~Rig();

  const Trial& trial() const { return trial_; }
  Backend& backend() { return backend_; }

  template <typename T>
  T* Poisoned(size_t count) {
    return static_cast<T*>(Allocate(nullptr, count * sizeof(T)));
  }
  Real* PoisonedReals(size_t count);

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    return static_cast<T*>(Allocate(values.data(), values.size() * sizeof(T)));
  }
  Bf16* UploadBf16(const std::vector<float>& values);
  Real* UploadReals(const std::vector<float>& values);

  // The capacity exceeds the count, as it does in a replayed graph.
  Streams UploadStreams(const std::vector<Stream>& streams);

  template <typename T>
  std::vector<T> Download(const T* array, size_t count) {
    std::vector<T> values(count);
    Read(values.data(), array, count * sizeof(T));
    return values;
  }
  std::vector<float> DownloadReals(const Real* array, size_t count);

  // `array + count`, which C++ cannot compute for a Real.
  Real* Advance(Real* array, int64_t count) const;

  // Rigs that are asked the same things in the same order give the same values.
  uint64_t NextSeed() { return ++seed_; }
  uint32_t* RandomWords(size_t count);
  Bf16* RandomBf16(size_t count, float radius, float center = 0);
  Real* RandomReals(size_t count);
  // Keeps a vector's variance. It is a stack of `count` matrices.
  Matrix RandomMatrix(int rows, int cols, Format format = Format::kBf16,
                      int count = 1);
  MlpWeights RandomMlp(int hidden, int width, Format format = Format::kBf16,
                       int count = 1);
  Norm RandomNorm(int count);
  Rotary RandomRotary(int pairs, float amplitude);

 private:
  struct Allocation {
    Buffer buffer;
    size_t bytes;  // Between the bands.
  };

  std::byte* AllocateBetweenBands(size_t bytes);
  void* Allocate(const void* contents, size_t bytes);
  void Poison(std::byte* out, size_t bytes);
  void Read(void* to, const void* from, size_t bytes);

  Trial trial_;
  Backend& backend_;
  std::vector<Allocation> allocations_;
  uint64_t seed_ = 0;
};

}  // namespace kdtree::check
