#include "tools/completion/placeholders.hpp"

#include <algorithm>
#include <cctype>
#include <span>

#include "tools/completion/shells.hpp"
#include "tools/files/model.hpp"
#include "tools/floats.hpp"
#include "tools/json.hpp"
#include "tools/mxfp8.hpp"
#include "tools/options.hpp"
#include "tools/workload/selection.hpp"

namespace qj::tools::placeholder {
namespace {

std::vector<std::string> strings(std::span<const std::string_view> names) { return {names.begin(), names.end()}; }

Json machine() { return Json::parse(quantjit::Library{}.describe()); }

std::vector<std::string> device_names() {
  const Json devices = machine().at("devices");
  std::vector<std::string> names;
  for (const Json& device : devices) names.push_back(text_at(device, "name"));
  return names;
}

/// Bash puts a completion on the command line unquoted, and these come from a file: so only plain names are offered.
std::vector<std::string> tensor_names(const Model& model) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '-'; };
  std::vector<std::string> names;
  for (const Tensor& tensor : model.tensors())
    if (std::ranges::all_of(tensor.name, is_plain)) names.push_back(tensor.name);
  return names;
}

}  // namespace

std::vector<std::string> values(std::string_view placeholder, const std::string& model) {
  if (placeholder == kActivation) return strings(kActivationNames);
  if (placeholder == kCode) return strings(kCodeFormNames);
  if (placeholder == kDevice) return device_names();
  if (placeholder == kFormat) return strings(format_names());
  if (placeholder == kLayout) return strings(kLayoutNames);
  if (placeholder == kOperation) return strings(kOperationNames);
  if (placeholder == kScales || placeholder == kScalesBySide) return strings(kScaleLayoutNames);
  if (placeholder == kShell) return shell_names();
  if (placeholder == kTarget) return machine().at("targets");
  if (placeholder == kTensor) return tensor_names(Model(model));
  if (placeholder == kType || placeholder == kTypes) return strings(kTypeNames);
  return {};
}

}  // namespace qj::tools::placeholder
