#include "runtime/cuda/backend.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/cuda/blueprint.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/kernels.hpp"
#include "runtime/cuda/measure.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/cuda/verdict.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {
namespace {

CUdeviceptr address_of(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }

NvrtcFacts describe_nvrtc(const Settings& settings, const Nvrtc::Needs& needs) try {
  const auto nvrtc = Nvrtc::find(settings, needs);
  return {.version = nvrtc->version(), .problem = {}, .path = nvrtc->path()};
} catch (const Error& error) {
  return {.version = {}, .problem = error.what(), .path = {}};
}

GpuFacts describe_gpu(const Settings& settings, CUdevice device) {
  const Hardware hardware = query_hardware(device);
  GpuFacts facts{.info = query_info(device), .capability = fmt::format("{}.{}", hardware.major, hardware.minor)};
  try {
    const Choice choice = choose_target(settings, hardware, driver_version());
    facts.info.target = choice.code.name();
    facts.info.card_class = choice.card->name;
    facts.nvrtc = describe_nvrtc(settings, choice.code.needs(driver_version()));
  } catch (const Error& error) {
    facts.problem = error.what();
  }
  return facts;
}

class GpuDevice final : public Device {
 public:
  GpuDevice(std::shared_ptr<Library> library, CUdevice device, CUcontext context)
      : gpu_(std::move(library), device, context) {}

  const Gpu& gpu() const { return gpu_; }
  const DeviceInfo& info() const override { return gpu_.info(); }

  std::vector<std::unique_ptr<Kernel>> prepare(std::span<const Request> requests) override {
    return cuda::prepare(gpu_, requests);
  }

  std::vector<std::string> plans(const Request& request, std::int64_t tokens) const override {
    return cuda::plans(gpu_.target(), &gpu_, request, tokens);
  }

  std::unique_ptr<const Kernel> outline(const Request& request) const override { return cuda::outline(gpu_, request); }

  qj_verdict verdict(const std::string& family) const override { return read_verdict(gpu_, family); }
  void record_verdict(const std::string& family, bool passed) override { cuda::record_verdict(gpu_, family, passed); }

  std::uint64_t free_bytes() const override {
    const ContextScope scope = gpu_.enter();
    const BesideCapture beside_capture;
    std::size_t total = 0;
    return driver().memory_info.get<std::size_t>(&total);
  }

  void* alloc(std::size_t bytes) override {
    const ContextScope scope = gpu_.enter();
    const BesideCapture beside_capture;
    CUdeviceptr address = 0;
    driver().allocate.needing(gpu_.device(), "a buffer needs " + mebibytes(bytes), &address,
                              std::max<std::size_t>(bytes, 1));
    return reinterpret_cast<void*>(address);
  }

  void free(void* memory) noexcept override try {
    const ContextScope scope = gpu_.enter();
    const BesideCapture beside_capture;
    driver().free(address_of(memory));
  } catch (const Error& error) {
    gpu_.library().log().debug(error.what());  // the memory went with its context
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const ContextScope scope = gpu_.enter();
    driver().copy(address_of(to), address_of(from), bytes);
    driver().synchronize_stream(nullptr);  // a copy to the device may return before it ends
  }

  void sweep(const void* memory, std::size_t bytes, qj_stream stream) override {
    sweeper_.sweep(gpu_, memory, bytes, static_cast<CUstream>(stream));
  }

  double time(const std::function<void(qj_stream)>& work) override { return time_launches(gpu_, work); }

 private:
  Gpu gpu_;
  Sweeper sweeper_;
};

}  // namespace

int device_count(Library& library) try { return driver().device_count.get<int>(); } catch (const Error& error) {
  library.log().debug(error.what());
  return 0;
}

std::shared_ptr<Device> open_device(std::shared_ptr<Library> library, int ordinal) {
  if (const int count = driver().device_count.get<int>(); ordinal < 0 || ordinal >= count)
    throw Error(QJ_NO_DEVICE,
                fmt::format("there is no cuda:{}: the driver shows {} GPU{}", ordinal, count, count == 1 ? "" : "s"));
  return std::make_shared<GpuDevice>(std::move(library), driver().device.get<CUdevice>(ordinal), nullptr);
}

std::shared_ptr<Device> open_context(std::shared_ptr<Library> library, void* context) {
  if (context == nullptr) throw std::invalid_argument("the context is NULL");
  auto* const handle = static_cast<CUcontext>(context);
  const ContextScope scope(handle);
  return std::make_shared<GpuDevice>(std::move(library), driver().context_device.get<CUdevice>(), handle);
}

const Gpu* gpu_of(const Device& device) {
  const auto* const found = dynamic_cast<const GpuDevice*>(&device);
  return found != nullptr ? &found->gpu() : nullptr;
}

Facts describe(Library& library) {
  Facts facts;
  int usable_driver = 0;
  try {
    const int count = driver().device_count.get<int>();
    for (int ordinal = 0; ordinal < count; ++ordinal)
      facts.gpus.push_back(describe_gpu(library.settings(), driver().device.get<CUdevice>(ordinal)));
    usable_driver = driver_version();
    facts.driver.version = version_text(usable_driver);
  } catch (const Error& error) {
    facts.driver.problem = error.what();
  }
  facts.nvrtc = describe_nvrtc(library.settings(), {.driver = usable_driver});
  return facts;
}

}  // namespace qj::cuda
