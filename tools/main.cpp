// The `quantjit` command's grammar and exit status. The work is in commands/.
#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <new>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "tools/commands/commands.hpp"
#include "tools/completion/complete.hpp"
#include "tools/completion/placeholders.hpp"
#include "tools/completion/shells.hpp"
#include "tools/options.hpp"

namespace qj::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
constexpr int kMaxThreads = 1024;
constexpr const char* kShapeHelp = "Weights per row by rows; then experts, and how many each token uses";
constexpr const char* kModelHelp = "A GGUF or safetensors file, or any of its shards";
constexpr const char* kOperationHelp = "matmul, pack, unpack, dequantize or quantize";
constexpr const char* kScalesHelp = "The layout of MXFP8's scales: linear or 128x4 (default: linear)";
constexpr const char* kTypeHelp = "f32, f16, bf16 or mxfp8 (default: f32)";
constexpr const char* kActivationHelp = "Gate the matmul with swiglu, geglu or swiglu-clamped";

/// A kind of value: what stands for it in --help, which also tells completion what to offer, and how it is read.
template <class T>
struct Kind {
  const char* placeholder;
  T (*parse)(const std::string&);

  [[nodiscard]] T read(const std::string& option, const std::string& text) const try {
    return parse(text);
  } catch (const std::invalid_argument& error) {
    throw CLI::ValidationError(option, error.what());
  }
};

constexpr Kind<qj_format> kFormat{placeholder::kFormat, parse_format};
constexpr Kind<qj_type> kType{placeholder::kType, parse_type};
constexpr Kind<Types> kTypes{placeholder::kTypes, parse_types};
constexpr Kind<qj_layout> kLayout{placeholder::kLayout, parse_layout};
constexpr Kind<qj_scale_layout> kScales{placeholder::kScales, parse_scale_layout};
constexpr Kind<ScaleLayouts> kScalesBySide{placeholder::kScalesBySide, parse_scale_layouts};
constexpr Kind<qj_operation> kOperation{placeholder::kOperation, parse_operation};
constexpr Kind<qj_activation> kActivation{placeholder::kActivation, parse_activation};
constexpr Kind<qj_code_form> kCode{placeholder::kCode, parse_code_form};
constexpr Kind<std::int64_t> kTokens{"M", parse_tokens};
constexpr Kind<Shape> kShape{"KxN[xEXPERTSxTOPK]", parse_shape};
constexpr Kind<Sibling> kSibling{"FORMAT:N", parse_sibling};
constexpr Kind<qj_clamp> kClamp{"LIMIT,ALPHA,OFFSET", parse_clamp};

/// An option with one value.
template <class T, class Parsed>
CLI::Option* add_value(CLI::App& app, const std::string& name, T& value, Kind<Parsed> kind, const std::string& help) {
  const auto set = [&value, name, kind](const std::string& text) { value = kind.read(name, text); };
  return app.add_option_function<std::string>(name, set, help)->type_name(kind.placeholder);
}

/// An option that may repeat, and takes a list with commas. It leaves the next word alone, which may be the model.
template <class T, class Parsed>
CLI::Option* add_list(CLI::App& app, const std::string& name, std::vector<T>& values, Kind<Parsed> kind,
                      const std::string& help) {
  const auto add = [&values, name, kind](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) values.push_back(kind.read(name, text));
  };
  return app.add_option_function<std::vector<std::string>>(name, add, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name(placeholder::list_of(kind.placeholder));
}

template <class Paths>
CLI::Option* add_file(CLI::App& app, const std::string& name, Paths& paths, const std::string& help) {
  return app.add_option(name, paths, help)->type_name(placeholder::kFile);
}

struct Example {
  std::string purpose;
  std::string arguments;
};

/// They end the command's --help, and a test runs them all.
void add_examples(CLI::App& command, std::initializer_list<Example> examples) {
  std::string text = "Examples:";
  for (const auto& [purpose, arguments] : examples)
    text.append("\n  # ").append(purpose).append("\n  quantjit ").append(arguments);
  command.footer(text);
}

void add_threads(CLI::App& app, int& threads) {
  app.add_option("--threads", threads, "CPU threads")->check(CLI::Range(1, kMaxThreads));
}

void add_device(CLI::App& app, DeviceOptions& device) {
  app.add_option("--device", device.name, "cpu or cuda:N (default: the first GPU, or else the CPU)")
      ->type_name(placeholder::kDevice);
  add_threads(app, device.threads);
}

void add_unpacked(CLI::App& app, qj_layout& layout) {
  app.add_flag_callback("--unpacked", [&layout] { layout = QJ_UNPACKED; }, "Read the weights without packing them");
}

CLI::Option* add_fused_weight(CLI::App& app, Form& form) {
  return app.add_flag("--fused-weight", form.fused_weight, "One weight holds the gate's N rows and then N up rows")
      ->needs("--activation");
}

/// The options that a model would settle by itself.
std::vector<CLI::Option*> add_form(CLI::App& app, Form& form, std::vector<Sibling>& siblings) {
  return {
      add_fused_weight(app, form),
      add_value(app, "--up-format", form.up_format, kFormat, "The up weight's format, if not the gate's")
          ->needs("--activation")
          ->excludes("--fused-weight"),
      app.add_flag("--per-slot", form.per_slot, "With experts: the input has a row for each slot"),
      app.add_flag("--combine", form.combine, "With experts: add up each token's slots, weighted"),
      add_list(app, "--siblings", siblings, kSibling, "Further weights on the same input, such as Q4_K:1024,Q6_K:1024")
          ->excludes("--activation")};
}

void add_matrices(CLI::App& app, Selection& selection) {
  CLI::Option* const model = add_file(app, "model", selection.model, kModelHelp);
  app.add_option("--tensor", selection.tensors, "Only the model's tensors that match, such as 'blk.0.*'; may repeat")
      ->type_name(placeholder::kTensor)
      ->allow_extra_args(false)
      ->needs(model);
  add_list(app, "--format", selection.formats, kFormat, "Weight formats, such as Q4_K,Q8_0");
  add_list(app, "--shape", selection.shapes, kShape, kShapeHelp);
  add_list(app, "--activation", selection.activations, kActivation, kActivationHelp);
  for (CLI::Option* option : add_form(app, selection.form, selection.siblings)) option->excludes(model);
  add_list(app, "--types", selection.types, kTypes, "f32, f16, bf16, mxfp8, or INPUT:OUTPUT (default: f32)");
  add_list(app, "--scales", selection.scale_layouts, kScales, kScalesHelp);
  add_list(app, "--operation", selection.operations, kOperation, kOperationHelp);
  add_list(app, "--layout", selection.layouts, kLayout, "packed or unpacked weights (default: packed)");
  app.add_flag_callback(
      "--unpacked", [&selection] { selection.layouts.push_back(QJ_UNPACKED); }, "The same as --layout unpacked");
}

void add_cases(CLI::App& app, Selection& selection) {
  add_matrices(app, selection);
  add_list(app, "--tokens", selection.tokens, kTokens, "Token counts");
  app.add_option("--plan", selection.plans, "Use this plan, or the best that has these words; may repeat")
      ->allow_extra_args(false);
  app.add_option("--candidates", selection.candidates, "Use the planner's N best plans for each case")
      ->check(CLI::PositiveNumber)
      ->type_name("N");
  app.add_flag("--families", selection.families, "Use the best plan of each family and arithmetic for each case");
}

CLI::Option* add_targets(CLI::App& app, const std::string& name, std::vector<std::string>& targets,
                         const std::string& help) {
  return app.add_option(name, targets, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name(placeholder::list_of(placeholder::kTarget));
}

void add_device_or_prewarm(CLI::App& app, DeviceOptions& device, std::vector<std::string>& targets) {
  add_device(app, device);
  add_targets(app, "--prewarm", targets, "Run nothing: compile the kernels into the cache for this target")
      ->excludes("--device");
}

/// Adds a subcommand, and returns it with the options that `action` will receive.
template <class Options>
std::pair<CLI::App&, Options&> add_command(CLI::App& parent, const std::string& name, const std::string& help,
                                           void (*action)(const Options&)) {
  const auto options = std::make_shared<Options>();
  return {*parent.add_subcommand(name, help)->callback([options, action] { action(*options); }), *options};
}

void define_info(CLI::App& app) {
  auto [command, options] = add_command(app, "info", "Describe this machine, or a model", info);
  CLI::Option* const model =
      add_file(command, "model", options.model, "A GGUF or safetensors file, to list and fit to each GPU");
  add_value(command, "--tokens", options.tokens, kTokens, "The most tokens in one matmul (default: 512)")->needs(model);
  command.add_flag("--json", options.json, "Print JSON");
  add_examples(command,
               {{"Devices, compilers, the cache and the settings", "info"},
                {"Whether a model fits each GPU, with batches of 2048 tokens", "info model.gguf --tokens 2048"}});
}

void define_prewarm(CLI::App& app) {
  auto [command, options] = add_command(app, "prewarm", "Compile a model's kernels into the cache", prewarm);
  add_matrices(command, options.selection);
  add_targets(command, "--target", options.targets,
              "Such as sm_86, compute_75 or cpu (default: the GPUs here, and for a model or with no GPU the CPU)");
  add_threads(command, options.threads);
  command.add_flag("--check", options.check_only, "Compile nothing, and fail if a kernel is missing");
  command.add_flag("--json", options.json, "Print JSON");
  add_examples(command, {{"For this machine, with f32 and bf16 activations", "prewarm model.gguf --types f32,bf16"},
                         {"Fail unless all of that is cached", "prewarm model.gguf --types f32,bf16 --check"},
                         {"For an RTX 30 card elsewhere, with no model",
                          "prewarm --format Q8_0 --shape 4096x4096 --target sm_86"}});
}

void define_run(CLI::App& app) {
  auto [command, options] = add_command(app, "run", "Multiply activations by a tensor of a model", run);
  add_file(command, "model", options.model, kModelHelp)->required();
  command.add_option("tensor", options.tensors, "Such as blk.0.ffn_up.weight; several share the input, in one call")
      ->type_name(placeholder::kTensor)
      ->required();
  add_file(command, "--input", options.input, "A .npy file of floats, of shape (..., K)")->required();
  add_file(command, "--output", options.outputs,
           "The .npy file to write, once for each tensor: float32, of shape (..., N)")
      ->allow_extra_args(false)
      ->required();
  add_file(command, "--input-scales", options.input_scales, "A .npy file of scales: the input is then MXFP8's codes");
  add_file(command, "--output-scales", options.output_scales,
           "The .npy file for scales, likewise: the output is then MXFP8's codes")
      ->allow_extra_args(false);
  add_value(command, "--input-type", options.input_type, kType,
            "Round floats to f16 or bf16 first, or quantize them to mxfp8");
  add_value(command, "--output-type", options.output_type, kType, kTypeHelp);
  add_value(command, "--scales", options.scale_layouts, kScalesBySide,
            "The layout of MXFP8's scales: linear, 128x4, or INPUT:OUTPUT (default: linear)");
  CLI::Option* const activation =
      add_value(command, "--activation", options.form.activation, kActivation, kActivationHelp);
  add_fused_weight(command, options.form);
  command.add_option("--up", options.up, "The up tensor; the first is then the gate")
      ->type_name(placeholder::kTensor)
      ->needs(activation)
      ->excludes("--fused-weight");
  add_value(command, "--clamp", options.clamp, kClamp, "For swiglu-clamped (default: 7,1.702,1)");
  add_file(command, "--experts", options.experts, "A .npy file of each token's expert ids, of shape (..., top_k)");
  add_file(command, "--slot-weights", options.slot_weights,
           "A .npy file of the ids' shape: add up each token's slots with these weights")
      ->needs("--experts");
  command.add_flag("--bias", options.bias, "Add its bias to the product with each tensor that has one");
  add_device(command, options.device);
  add_unpacked(command, options.layout);
  add_examples(command, {{"One matmul", "run model.gguf blk.0.ffn_up.weight --input x.npy --output y.npy"},
                         {"Gate and up in one call",
                          "run model.gguf blk.0.ffn_gate.weight --up blk.0.ffn_up.weight --activation swiglu --input "
                          "x.npy --output y.npy"}});
}

void define_quantize(CLI::App& app) {
  auto [command, options] = add_command(app, "quantize", "Quantize activations to MXFP8", quantize);
  add_file(command, "--input", options.input, "A .npy file of floats, of shape (..., K)")->required();
  add_file(command, "--output", options.output, "The .npy file for the codes: uint8, of that shape")->required();
  add_file(command, "--output-scales", options.output_scales, "The .npy file for their scales")->required();
  add_value(command, "--scales", options.scale_layout, kScales, kScalesHelp);
  add_device(command, options.device);
  add_examples(command, {{"Codes, and scales in tiles",
                          "quantize --input x.npy --output codes.npy --output-scales scales.npy --scales 128x4"}});
}

void define_emit(CLI::App& app) {
  auto [command, options] = add_command(app, "emit", "Print the code of one kernel", emit);
  add_value(command, "--format", options.format, kFormat, "The weight format; quantize needs none");
  add_value(command, "--shape", options.shape, kShape, kShapeHelp)->required();
  add_value(command, "--activation", options.form.activation, kActivation, kActivationHelp);
  add_form(command, options.form, options.siblings);
  add_value(command, "--tokens", options.tokens, kTokens, "The token count (default: 1)");
  command.add_option("--target", options.target, "Such as sm_90a or cpu (default: the first GPU, or else the CPU)")
      ->type_name(placeholder::kTarget);
  add_value(command, "--as", options.code, kCode, "source, ptx or cubin for a GPU; llvm-ir for a CPU");
  add_value(command, "--input-type", options.input, kType,
            "f32, f16, bf16 or mxfp8 (default: f32, or mxfp8 for MXFP8 weights)");
  add_value(command, "--output-type", options.output, kType, kTypeHelp);
  add_value(command, "--scales", options.scale_layout, kScales, kScalesHelp);
  add_value(command, "--operation", options.operation, kOperation, kOperationHelp);
  command.add_option("--plan", options.plan, "Use this plan, or the best that has these words");
  add_unpacked(command, options.layout);
  add_examples(command,
               {{"The CUDA source that an H100 gets for 512 tokens",
                 "emit --format Q4_K --shape 4096x12288 --tokens 512 --target sm_90a"},
                {"The LLVM IR for this CPU", "emit --format Q6_K --shape 4096x4096 --target cpu --as llvm-ir"}});
}

void define_bench(CLI::App& app) {
  auto [command, options] = add_command(app, "bench", "Time kernels on weights that come cold from memory", bench);
  add_cases(command, options.selection);
  add_device_or_prewarm(command, options.device, options.prewarm);
  CLI::Option* const block =
      command.add_flag("--block", options.block, "Time a feed-forward block: KxN gated, then NxK; fused and not");
  for (const char* other :
       {"model", "--operation", "--per-slot", "--combine", "--siblings", "--candidates", "--families"})
    block->excludes(other);
  add_value(command, "--hidden-type", options.hidden_type, kType,
            "The type between a block's matmuls (default: the input's)")
      ->needs(block);
  command.add_flag("--between", options.between, "Also time with an unrelated kernel after each call");
  command.add_flag("--host-cost", options.host_cost, "Also time the calling thread, beside a plain kernel launch");
  CLI::Option* const host_experts =
      command.add_flag("--host-experts", options.host_experts,
                       "Time a block whose experts are in host memory, with and without the CPU");
  for (const char* other : {"model", "--operation", "--per-slot", "--combine", "--candidates", "--families", "--plan",
                            "--layout", "--unpacked", "--siblings", "--prewarm", "--block", "--between", "--host-cost"})
    host_experts->excludes(other);
  command.add_flag("--two-calls", options.two_calls, "Make a call for each of that block's matmuls")
      ->needs(host_experts);
  command.add_option("--cpu-share", options.cpu_share, "The CPU's fraction of the routed experts (default: auto's)")
      ->check(CLI::Range(0.0, 1.0).description(""))
      ->type_name("FRACTION")
      ->needs(host_experts);
  command.add_flag("--csv", options.csv, "Print CSV");
  add_examples(command,
               {{"One shape, at 1 and 8 tokens", "bench --format Q4_K --shape 4096x4096 --tokens 1,8"},
                {"One tensor of a model, as CSV", "bench model.gguf --tensor blk.0.ffn_down.weight --tokens 1 --csv"}});
}

void define_check(CLI::App& app) {
  auto [command, options] = add_command(app, "check", "Compare kernels with the float64 reference", check);
  add_cases(command, options.selection);
  add_device_or_prewarm(command, options.device, options.prewarm);
  command.add_option("--time-limit", options.time_limit, "A tcgen05 case that takes longer has hung (default: 60)")
      ->check(CLI::Range(1, 86400).description(""))
      ->type_name("SECONDS");
  command.add_flag("--verbose", options.verbose, "Print a row for each case");
  command.add_flag("--csv", options.csv, "Print a row for each case, as CSV");
  add_examples(command,
               {{"A model's first layer, on its own weights", "check model.gguf --tensor 'blk.0.*'"},
                {"Every kernel family on one shape", "check --format Q4_K --shape 1024x256 --families --verbose"}});
}

void define_cache(CLI::App& app) {
  CLI::App& group = *app.add_subcommand("cache", "Look after the kernel cache")->require_subcommand(1);
  const auto add = [&](const std::string& name, qj_cache_action action, const std::string& help,
                       const Example& example) {
    auto added = add_command(group, name, help, cache);
    auto& [command, options] = added;
    options.action = action;
    add_examples(command, {example});
    command.add_flag("--json", options.json, "Print JSON");
    if (action == QJ_CACHE_EXPORT || action == QJ_CACHE_IMPORT)
      add_file(command, "archive", options.archive, "The archive file")->required();
    if (action == QJ_CACHE_PRUNE) {
      command.add_option("--keep", options.keep_bytes, "The size to leave, such as 500M or 0 (default: the size cap)")
          ->transform(CLI::AsSizeValue(false))
          ->check(CLI::Range(std::int64_t{0}, INT64_MAX).description(""))
          ->type_name("SIZE");
    }
  };
  add("list", QJ_CACHE_LIST, "List the cached kernels", {"Every entry, for a script", "cache list --json"});
  add("verify", QJ_CACHE_VERIFY, "Check every entry, and fail if one is damaged",
      {"After copying a cache", "cache verify"});
  add("prune", QJ_CACHE_PRUNE, "Delete the least recently used entries", {"Leave 200 MiB", "cache prune --keep 200M"});
  add("export", QJ_CACHE_EXPORT, "Write the cache to an archive",
      {"On the machine that prewarmed", "cache export kernels.qjk"});
  add("import", QJ_CACHE_IMPORT, "Add an archive's entries to the cache",
      {"On one that is to run the kernels", "cache import kernels.qjk"});
  add_examples(group, {{"What is cached", "cache list"}, {"Empty the cache", "cache prune --keep 0"}});
}

void define_sample(CLI::App& app) {
  auto [command, path] = add_command(app, "sample", "Write a small model of made-up weights", sample);
  add_file(command, "output", path, "The GGUF file to write")->required();
  add_examples(command, {{"A model for trying the other commands", "sample sample.gguf"}});
}

void define_completion(CLI::App& app) {
  auto [command, shell] = add_command(app, "completion", "Print a shell's completion script", print_completion_script);
  command.add_option("shell", shell, "bash, zsh or fish")
      ->check(CLI::IsMember(shell_names()).description(""))
      ->type_name(placeholder::kShell)
      ->required();
  add_examples(command, {{"For ~/.bashrc, inside eval \"$(...)\"", "completion bash"},
                         {"For ~/.config/fish/completions/quantjit.fish", "completion fish"}});
}

/// A script's unset variable must not pass for an option that was left out: `check "$MODEL"` would check no model.
void refuse_empty_values(CLI::App& app) {  // NOLINT(misc-no-recursion): commands nest two deep
  for (CLI::Option* option : app.get_options())
    if (option->get_expected_min() > 0)
      option->check([](const std::string& text) { return text.empty() ? "it is empty" : ""; });
  for (CLI::App* command : app.get_subcommands({})) refuse_empty_values(*command);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Quantized matmul kernels, written at run time for this device, format and shape.", "quantjit");
  app.set_version_flag("--version", qj_version());
  app.require_subcommand(0, 1);
  for (const auto define : {define_info, define_prewarm, define_run, define_quantize, define_emit, define_bench,
                            define_check, define_cache, define_sample, define_completion})
    define(app);
  add_examples(app, {{"Write a model to try things on", "sample sample.gguf"},
                     {"Compile a model's kernels, so that its first run need not", "prewarm model.gguf"},
                     {"Each command has examples of its own", "run --help"}});
  if (argc > 2 && argv[1] == kCompleteCommand) return complete(app, {argv + 2, argv + argc});
  refuse_empty_values(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadUsage;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the results");
  return 0;
}

}  // namespace
}  // namespace qj::tools

int main(int argc, char** argv) {
  try {
    return qj::tools::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("quantjit: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "quantjit: %s\n", error.what());
  }
  return qj::tools::kFailed;
}
