// `quantjit info`: what this machine has, or what a model holds and which GPUs it fits.
#include <fmt/format.h>

#include <array>
#include <utility>

#include "tools/commands/commands.hpp"
#include "tools/files/roles.hpp"
#include "tools/json.hpp"
#include "tools/text.hpp"
#include "tools/workload/fit.hpp"

namespace qj::tools {
namespace {

/// The first line gets the label.
void print_lines(std::string_view label, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) fmt::print("{:<10}{}\n", std::exchange(label, ""), line);
}

std::string device_line(const Json& device) {
  std::string kernels = text_at(device, "target");
  if (kernels.empty()) return text_at(device, "problem");
  if (device.at("is_gpu")) kernels += ", class " + text_at(device, "card_class");
  if (device.contains("tcgen05")) kernels += ", tcgen05 " + text_at(device, "tcgen05");
  return fmt::format("{}: {} ({}), {}, {} of cache, {} of memory", text_at(device, "name"), text_at(device, "model"),
                     kernels, count_text(device.at("processors"), device.at("is_gpu") ? "multiprocessor" : "thread"),
                     size_text(device.at("cache_bytes")), size_text(device.at("memory_bytes")));
}

/// Reading a verdict takes a context, so only cards of the generations that have tcgen05 are opened.
void add_verdicts(const quantjit::Library& library, Json& devices) {
  constexpr std::array<std::string_view, 4> kVerdictNames{"unavailable", "unchecked", "passed", "failed"};
  for (Json& device : devices) {
    const std::string capability = device.value("capability", "");
    if (device.contains("problem") || !(capability.starts_with("10.") || capability.starts_with("11."))) continue;
    try {
      qj_verdict verdict = QJ_NO_CHECK;
      quantjit::check(qj_family_verdict(quantjit::Device(library, text_at(device, "name")).get(), "tcgen05", &verdict));
      device["tcgen05"] = kVerdictNames.at(verdict);
    } catch (const quantjit::Error& error) {
      device["tcgen05"] = fmt::format("unknown: {}", error.what());
    }
  }
}

/// `found` if the component has a version, and else why it is missing.
std::string component_line(const Json& component, const std::string& found) {
  return text_at(component, "version").empty() ? "none: " + component.at("problem").get<std::string>() : found;
}

/// The first choice, then that of each GPU that cannot use it.
std::vector<std::string> nvrtc_lines(const Json& machine) {
  const auto line = [](const Json& nvrtc) {
    return component_line(nvrtc, text_at(nvrtc, "version") + ", " + text_at(nvrtc, "path"));
  };
  const Json& first = machine.at("compilers").at("nvrtc");
  std::vector<std::string> lines{line(first)};
  for (const Json& device : machine.at("devices"))
    if (device.contains("nvrtc") && device.at("nvrtc") != first)
      lines.push_back(fmt::format("for {}, {}", text_at(device, "name"), line(device.at("nvrtc"))));
  return lines;
}

void print_machine(const Json& machine) {
  const auto each = [&](const char* list, auto to_text) {
    std::vector<std::string> texts;
    for (const Json& item : machine.at(list)) texts.push_back(to_text(item));
    return texts;
  };
  const auto joined = [](const std::vector<std::string>& words) { return fmt::to_string(fmt::join(words, " ")); };
  const Json& driver = machine.at("driver");
  const Json& cache = machine.at("cache");
  const std::string folder = text_at(cache, "folder");

  print_lines("quantjit", {text_at(machine, "version")});
  print_lines("Devices", each("devices", device_line));
  print_lines("Driver", {component_line(driver, "CUDA " + text_at(driver, "version"))});
  print_lines("NVRTC", nvrtc_lines(machine));
  print_lines("Host", {text_at(machine.at("compilers"), "host")});
  print_lines("Targets", {joined(machine.at("targets"))});
  print_lines("Formats", {joined(each("formats", [](const Json& format) { return text_at(format, "name"); }))});
  print_lines("Cache", {folder.empty() ? "none" : folder + ", up to " + size_text(cache.at("max_bytes"))});
  fmt::print("\n");
  for (const Json& setting : machine.at("settings"))
    fmt::print("{}={}\n    {} ({})\n", text_at(setting, "name"), text_at(setting, "value"), text_at(setting, "help"),
               text_at(setting, "range"));
}

/// The gated projections that take several kernels on a target, and why.
Json unfused_json(const quantjit::Library& library, const std::string& target,
                  const std::vector<Projection>& projections) {
  Json unfused = Json::array();
  for (const Projection& projection : projections) {
    if (!projection.gated()) continue;
    const auto [fuses, reason] = library.will_fuse(target, projection.problem(QJ_MATMUL, QJ_PACKED));
    if (!fuses) unfused.push_back({{"tensors", projection.tensors_text()}, {"reason", reason}});
  }
  return unfused;
}

/// A GPU that cannot be opened, as when it is too full for a context, has only a name and a problem.
Json fit_json(const Model& model, const std::vector<Projection>& projections, std::int64_t tokens) {
  const quantjit::Library library = open_library();
  Json gpus = Json::array();
  for (int ordinal = 0; ordinal < library.gpu_count(); ++ordinal) {
    const std::string name = fmt::format("cuda:{}", ordinal);
    try {
      const quantjit::Device device(library, name);
      const Fit sizes = fit(model, projections, tokens, device);
      gpus.push_back({{"name", name},
                      {"model", device.info().model},
                      {"weight_bytes", sizes.weight_bytes},
                      {"workspace_bytes", sizes.workspace_bytes},
                      {"needed_bytes", sizes.needed_bytes()},
                      {"free_bytes", sizes.free_bytes},
                      {"fits", sizes.fits()},
                      {"unfused", unfused_json(library, device.info().target, projections)}});
    } catch (const quantjit::Error& error) {
      gpus.push_back({{"name", name}, {"problem", error.what()}, {"fits", false}});
    }
  }
  return {{"tokens", tokens}, {"gpus", gpus}, {"left_out", left_out_of_fit(model)}};
}

std::string fit_line(const Json& gpu) {
  if (gpu.contains("problem")) return text_at(gpu, "problem");
  const std::uint64_t needed = gpu.at("needed_bytes");
  const std::uint64_t free = gpu.at("free_bytes");
  const std::string verdict = gpu.at("fits") ? fmt::format("fits, with {} to spare", size_text(free - needed))
                                             : fmt::format("does not fit, by {}", size_text(needed - free));
  return fmt::format("{} ({}): {}: {} of weights and {} of workspace, and {} free", text_at(gpu, "name"),
                     text_at(gpu, "model"), verdict, size_text(gpu.at("weight_bytes")),
                     size_text(gpu.at("workspace_bytes")), size_text(free));
}

void print_fit(const Json& memory) {
  if (memory.at("gpus").empty()) {
    fmt::print("\nThere is no GPU here to fit the model to.\n");
    return;
  }
  fmt::print("\nWith up to {} in one matmul:\n", count_text(memory.at("tokens"), "token"));
  for (const Json& gpu : memory.at("gpus")) {
    fmt::print("  {}\n", fit_line(gpu));
    for (const Json& one : gpu.value("unfused", Json::array()))
      fmt::print("    Not fused: {}: {}\n", text_at(one, "tensors"), text_at(one, "reason"));
  }
  fmt::print("Not counted: {}.\n", fmt::join(memory.at("left_out").get<std::vector<std::string>>(), "; "));
}

/// A model does not name its activation.
std::string kind_text(const Projection& projection) {
  if (projection.gated()) return projection.form.fused_weight ? "gated, fused weight" : "gated";
  if (!projection.siblings.empty()) return "siblings";
  return projection.form.combine ? "combined" : "plain";
}

Json matmuls_json(const std::vector<Projection>& projections) {
  Json matmuls = Json::array();
  for (const Projection& projection : projections) {
    Json uses = Json::array();
    for (const auto& tensors : projection.uses) {
      Json& names = uses.emplace_back(Json::array());
      for (const Tensor* tensor : tensors) names.push_back(tensor->name);
    }
    matmuls.push_back({{"kind", kind_text(projection)},
                       {"format", projection.format_text()},
                       {"shape", projection.shape_text()},
                       {"tensors", uses}});
  }
  return matmuls;
}

Json model_json(const Model& model, const std::vector<Projection>& projections, const Json& memory) {
  Json tensors = Json::array();
  for (const Tensor& tensor : model.tensors()) {
    Json& entry = tensors.emplace_back(
        Json{{"name", tensor.name}, {"type", type_name(tensor)}, {"shape", tensor.dims}, {"skipped", nullptr}});
    if (const auto reason = why_skipped(model, tensor)) entry["skipped"] = *reason;
  }
  return {{"files", model.paths()}, {"tensors", tensors}, {"matmuls", matmuls_json(projections)}, {"memory", memory}};
}

void print_model(const Model& model, const std::vector<Projection>& projections, const Json& memory) {
  constexpr int kUsualNameLength = 32;
  const Table table({{"tensor", -kUsualNameLength}, {"type", -8}, {"shape", -16}, {"skipped", -1}}, false);
  for (const Tensor& tensor : model.tensors())
    table.print({tensor.name, type_name(tensor), fmt::to_string(fmt::join(tensor.dims, "x")),
                 why_skipped(model, tensor).value_or("")});
  fmt::print("\n");
  const Table matmuls({{"matmul", -19}, {"format", -15}, {"shape", -16}, {"tensors", -1}}, false);
  for (const Projection& one : projections)
    matmuls.print({kind_text(one), one.format_text(), one.shape_text(), one.tensors_text()});
  print_fit(memory);
}

}  // namespace

void info(const InfoOptions& options) {
  if (options.model.empty()) {
    const quantjit::Library library = open_library();
    Json machine = Json::parse(library.describe());
    add_verdicts(library, machine.at("devices"));
    options.json ? print_json(machine) : print_machine(machine);
  } else {
    const Model model(options.model);
    const std::vector<Projection> projections = projections_of(model);
    const Json memory = fit_json(model, projections, options.tokens);
    options.json ? print_json(model_json(model, projections, memory)) : print_model(model, projections, memory);
  }
}

}  // namespace qj::tools
