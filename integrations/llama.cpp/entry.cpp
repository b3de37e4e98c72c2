// What ggml calls when it loads this library: a check that it is the ggml we were built for, then the adoption.
#include <string>
#include <string_view>

#include "cpu.hpp"
#include "gpu/devices.hpp"
#include "session.hpp"

namespace qj::llama {
namespace {

constexpr std::string_view kOurCommit = QJ_GGML_COMMIT;
constexpr std::string_view kNoCommit = "unknown";

/// ggml names its commit by a short hash, perhaps with "-dirty", or as "unknown" outside git.
bool may_be_same_commit(std::string_view theirs) {
  return kOurCommit == kNoCommit || theirs.empty() || theirs == kNoCommit ||
         kOurCommit.starts_with(theirs.substr(0, theirs.find('-')));
}

/// What can be asked of the host's structs and enums without touching one.
bool has_same_layouts() {
  constexpr std::size_t kObjectBytes = 32;  // the header of each thing in a ggml context
  const auto is_named = [](ggml_op op, std::string_view name) { return ggml_op_name(op) == name; };
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  return (cpu == nullptr || cpu->api_version == GGML_BACKEND_API_VERSION) &&
         ggml_tensor_overhead() == kObjectBytes + sizeof(ggml_tensor) && is_named(GGML_OP_ADD, "ADD") &&
         is_named(GGML_OP_MUL_MAT_ID, "MUL_MAT_ID") && is_named(GGML_OP_CUSTOM, "CUSTOM") &&
         is_named(GGML_OP_GLU, "GLU");
}

/// We reach into ggml's private structs, which change without a new version. So the commit must be the same too.
bool is_our_host() {
  const bool is_same_release = std::string_view(ggml_version()) == QJ_GGML_VERSION && may_be_same_commit(ggml_commit());
  if (is_same_release && has_same_layouts()) return true;
  tell(std::string("error: this backend was built for ggml " QJ_GGML_VERSION " (") +
       std::string(kOurCommit.substr(0, 9)) + "), and the program has " + ggml_version() + " (" + ggml_commit() +
       (is_same_release ? ") with other structs" : ")") +
       ". It stays off until it is built against the program's tree");
  return false;
}

ggml_backend_reg_t adopt_host() {
  if (!is_our_host()) return nullptr;
  // A device that cannot be adopted goes on as it was.
  const auto attempt = [](auto adopt, auto* part) {
    guarded([&] {
      if (part != nullptr) adopt(part);
      return GGML_STATUS_SUCCESS;
    });
  };
  attempt(adopt_cpu, ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
  attempt(adopt_gpus, ggml_backend_reg_by_name("CUDA"));

  // The devices stay ggml's own, so we list none.
  static ggml_backend_reg registry{};
  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return "quantjit"; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{0}; };
  return &registry;
}

}  // namespace
}  // namespace qj::llama

/// Programs load their backends several times over.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg* const registry = qj::llama::adopt_host();
  return registry;
}
