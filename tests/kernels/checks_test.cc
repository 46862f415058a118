// Each of the product's checks, as a test of its own.

#include "kernels/check/checks.h"

#include <string>
#include <tuple>

#include "tests/kernels/backends.h"
#include "tests/kernels/rig.h"

namespace kdtree {
namespace {

using check::Check;
using check::Size;
using Case = std::tuple<Device, Check>;

class CheckTest : public DeviceTest, public testing::WithParamInterface<Case> {
 protected:
  Device device() const override { return std::get<Device>(GetParam()); }

  void RunWithin(const OpLimits& limits) {
    ASSERT_OK(backend().Reserve(limits));
    std::get<Check>(GetParam()).run(TrialOf(backend()));
  }
};

auto Cases(Device device, bool real) {
  check::Checks checks = check::AllChecks();
  std::erase_if(checks, [&](const Check& check) {
    return (check.size == Size::kReal) != real;
  });
  return testing::Combine(testing::Values(device), testing::ValuesIn(checks));
}

// With the failure scenario that it covers, if any.
std::string Name(const testing::TestParamInfo<Case>& info) {
  std::string name = std::get<Check>(info.param).name;
  if (name.ends_with("InChunks")) return "Scenario3_6_" + name;
  if (name.ends_with("ToFarCells")) return "Scenario3_7_" + name;
  return name;
}

using SmallShapeTest = CheckTest;
TEST_P(SmallShapeTest, Passes) { RunWithin(check::kTinyLimits); }
INSTANTIATE_TEST_SUITE_P(Cpu, SmallShapeTest,
                         Cases(Device::kCpu, /*real=*/false), Name);
INSTANTIATE_TEST_SUITE_P(Cuda, SmallShapeTest,
                         Cases(Device::kCuda, /*real=*/false), Name);

using RealShapeTest = CheckTest;
TEST_P(RealShapeTest, Passes) { RunWithin(check::kRealLimits); }
INSTANTIATE_TEST_SUITE_P(Cuda, RealShapeTest,
                         Cases(Device::kCuda, /*real=*/true), Name);

using LinkedTest = BackendTest;
TEST_P(LinkedTest, ProjectsAfterAnAllReduce) {
  ASSERT_OK_AND_ASSIGN(
      const auto linked,
      MakeCudaBackend({.simulated_link = [](size_t) { return 0.0; }}));
  ASSERT_OK(linked->Reserve(check::kRealLimits));
  check::CheckRealProject(TrialOf(*linked));
}
INSTANTIATE_FOR_CUDA(LinkedTest);

}  // namespace
}  // namespace kdtree
