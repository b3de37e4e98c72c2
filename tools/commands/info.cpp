// `quantjit info`: what this machine has, or what a model holds.
#include <fmt/format.h>

#include <utility>

#include "tools/commands/commands.hpp"
#include "tools/json.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// The first line gets the label.
void print_lines(std::string_view label, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) fmt::print("{:<10}{}\n", std::exchange(label, ""), line);
}

std::string device_line(const Json& device) {
  const std::string target = text_at(device, "target");
  return fmt::format("{}: {} ({}), {}, {} of cache, {} of memory", text_at(device, "name"), text_at(device, "model"),
                     target.empty() ? "no kernels for it" : target,
                     count_text(device.at("processors"), device.at("is_gpu") ? "multiprocessor" : "thread"),
                     size_text(device.at("cache_bytes")), size_text(device.at("memory_bytes")));
}

/// `found` if the component has a version, and else why it is missing.
std::string component_line(const Json& component, const std::string& found) {
  return text_at(component, "version").empty() ? "none: " + component.at("problem").get<std::string>() : found;
}

void print_machine(const Json& machine) {
  const auto each = [&](const char* list, auto to_text) {
    std::vector<std::string> texts;
    for (const Json& item : machine.at(list)) texts.push_back(to_text(item));
    return texts;
  };
  const auto joined = [](const std::vector<std::string>& words) { return fmt::to_string(fmt::join(words, " ")); };
  const Json& driver = machine.at("driver");
  const Json& nvrtc = machine.at("compilers").at("nvrtc");
  const Json& cache = machine.at("cache");
  const std::string folder = text_at(cache, "folder");

  print_lines("quantjit", {text_at(machine, "version")});
  print_lines("Devices", each("devices", device_line));
  print_lines("Driver", {component_line(driver, "CUDA " + text_at(driver, "version"))});
  print_lines("NVRTC", {component_line(nvrtc, text_at(nvrtc, "version") + ", " + text_at(nvrtc, "path"))});
  print_lines("Host", {text_at(machine.at("compilers"), "host")});
  print_lines("Targets", {joined(machine.at("targets"))});
  print_lines("Formats", {joined(each("formats", [](const Json& format) { return text_at(format, "name"); }))});
  print_lines("Cache", {folder.empty() ? "none" : folder + ", up to " + size_text(cache.at("max_bytes"))});
  fmt::print("\n");
  for (const Json& setting : machine.at("settings"))
    fmt::print("{}={}\n    {} ({})\n", text_at(setting, "name"), text_at(setting, "value"), text_at(setting, "help"),
               text_at(setting, "range"));
}

Json model_json(const Model& model) {
  Json tensors = Json::array();
  for (const Tensor& tensor : model.tensors()) {
    Json& entry = tensors.emplace_back(
        Json{{"name", tensor.name}, {"type", type_name(tensor.type)}, {"shape", tensor.dims}, {"skipped", nullptr}});
    if (const auto reason = why_skipped(tensor)) entry["skipped"] = *reason;
  }
  return {{"files", model.paths()}, {"tensors", tensors}};
}

void print_model(const Model& model) {
  constexpr int kUsualNameLength = 32;
  const Table table({{"tensor", -kUsualNameLength}, {"type", -8}, {"shape", -16}, {"skipped", -1}}, false);
  for (const Tensor& tensor : model.tensors())
    table.print({tensor.name, type_name(tensor.type), fmt::to_string(fmt::join(tensor.dims, "x")),
                 why_skipped(tensor).value_or("")});
}

}  // namespace

void info(const InfoOptions& options) {
  if (options.model.empty()) {
    const Json machine = Json::parse(open_library().describe());
    options.json ? print_json(machine) : print_machine(machine);
  } else {
    const Model model(options.model);
    options.json ? print_json(model_json(model)) : print_model(model);
  }
}

}  // namespace qj::tools
