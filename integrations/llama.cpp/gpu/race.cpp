#include "gpu/race.hpp"

#include <ggml-cpp.h>

#include <cctype>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "program.hpp"

namespace qj::llama {
namespace {

constexpr std::string_view kTimedCard = "H100";
constexpr std::string_view kOurs = "quantjit", kTheirs = "ggml";  // what a verdict's file holds

/// Weights of one format and shape, which are taken in turn so that no cache holds them.
struct Field {
  std::vector<ggml_tensor*> weights;
  std::int64_t top_k = 0;  // of experts

  [[nodiscard]] std::size_t bytes() const { return weights.empty() ? 0 : weights.size() * ggml_nbytes(weights[0]); }
};

/// For each contest that has no verdict, the shape that has the most bytes.
std::map<Card::Contest, Field> fields_of(Card& card, std::span<const Unit> units) {
  const auto contest_of = [&](const ggml_tensor* weight) {
    return Card::Contest(weight->type, card.layout_for(weight));
  };
  std::map<std::array<std::int64_t, 5>, Field> by_shape;
  for (const Unit& unit : units)
    for (const Projection& one : unit.projections()) {
      if (card.verdicts.contains(contest_of(one.weight))) continue;
      const std::int64_t top_k = unit.ids != nullptr ? unit.ids->ne[0] : 0;
      Field& field = by_shape[{one.weight->type, one.weight->ne[0], one.weight->ne[1], one.weight->ne[2], top_k}];
      field.top_k = top_k;
      field.weights.push_back(one.weight);
    }
  std::map<Card::Contest, Field> largest;
  for (const auto& [shape, field] : by_shape)
    if (Field& best = largest[contest_of(field.weights[0])]; field.bytes() > best.bytes()) best = field;
  return largest;
}

/// A graph of some matmuls of one input into one output, which either side can run.
class Heat {
 public:
  Heat(ggml_backend_t stock, const Field& field, std::int64_t tokens, int matmuls)
      : stock_(stock),
        context_(ggml_init({ggml_graph_overhead() + (matmuls + 3) * ggml_tensor_overhead(), nullptr, true})) {
    constexpr std::int64_t kMostResults = 16 << 20;
    const ggml_tensor* shape = field.weights[0];
    const std::int64_t slots = std::max<std::int64_t>(field.top_k, 1);
    tokens = std::clamp<std::int64_t>(kMostResults / (slots * shape->ne[1]), 1, tokens);
    ggml_context* context = context_.get();
    ggml_tensor* ids = field.top_k > 0 ? ggml_new_tensor_2d(context, GGML_TYPE_I32, slots, tokens) : nullptr;
    ggml_tensor* x = ids != nullptr ? ggml_new_tensor_3d(context, GGML_TYPE_F32, shape->ne[0], 1, tokens)
                                    : ggml_new_tensor_2d(context, GGML_TYPE_F32, shape->ne[0], tokens);
    const ggml_tensor* y = ggml_new_tensor_2d(context, GGML_TYPE_F32, shape->ne[1], slots * tokens);
    memory_.reset(ggml_backend_alloc_ctx_tensors(context, stock));
    if (!memory_) throw std::bad_alloc();

    std::minstd_rand random;
    fill<float>(x, [&] { return std::normal_distribution<float>()(random); });
    if (ids != nullptr) fill<std::int32_t>(ids, [&, slot = 0]() mutable { return slot++ % shape->ne[2]; });
    graph_ = ggml_new_graph(context);
    for (int i = 0; i < matmuls; ++i) {
      ggml_tensor* weight = field.weights[i % field.weights.size()];
      ggml_tensor* node = ids != nullptr ? ggml_mul_mat_id(context, weight, x, ids) : ggml_mul_mat(context, weight, x);
      node->buffer = y->buffer;
      node->data = y->data;
      ggml_build_forward_expand(graph_, node);
    }
  }

  [[nodiscard]] quantjit::Problem problem(Card& card) const {
    const Unit unit = *unit_of(graph_->nodes[0]);
    return unit.problem(card.layout_for(unit.weight()));
  }

  [[nodiscard]] double time_ggml() const {
    return best_seconds([&] {
      if (stock_->iface.graph_compute(stock_, graph_) != GGML_STATUS_SUCCESS) throw std::runtime_error("ggml failed");
    });
  }

  /// Replayed, as ggml's are, or else short kernels would lose by the time that launching takes.
  [[nodiscard]] double time_ours(Card& card) const {
    const quantjit::Kernel& kernel = card.kernels[problem(card)];
    const quantjit::Buffer workspace = card.device.alloc(kernel.workspace_bytes(unit_of(graph_->nodes[0])->tokens()));
    const cuda::Stream stream = cuda::make_stream();
    cuda::Graph captured;
    const bool can_replay = captured.capture(stream, [&] {
      for (const ggml_tensor* node : nodes_of(*graph_)) {
        const Unit unit = *unit_of(node);
        const Launch launch(unit, kernel.get(), unit.ids != nullptr ? unit.ids->data : nullptr,
                            {workspace.data(), workspace.size()});
        quantjit::check(qj_matmul(launch.kernel, &launch.args, stream.get()));
      }
    });
    if (!can_replay) throw std::runtime_error("they could not be captured");
    return best_seconds([&] { captured.launch(stream); });
  }

 private:
  template <class T>
  static void fill(ggml_tensor* tensor, auto next) {
    std::vector<T> values(ggml_nelements(tensor));
    std::ranges::generate(values, next);
    ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
  }

  /// The first runs load code, and ggml captures its second.
  static double best_seconds(const auto& queue) {
    constexpr int kRuns = 5;
    double best = INFINITY;
    for (int run = 0; run < kRuns; ++run) {
      const auto start = std::chrono::steady_clock::now();
      queue();
      cuda::synchronize_context();
      best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  }

  ggml_backend_t stock_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr memory_;
  ggml_cgraph* graph_ = nullptr;
};

/// Ours must keep up in decoding, in batches and in prompts alike. Nothing if the race could not be run.
std::optional<bool> race(Card& card, ggml_backend_t stock, Field field) {
  constexpr int kMostMatmuls = 16;
  constexpr double kTie = 1.02;
  field.weights.resize(std::min<std::size_t>(field.weights.size(), kMostMatmuls));
  std::optional<bool> wins;
  try {
    const std::array heats{Heat(stock, field, 1, kMostMatmuls), Heat(stock, field, 16, 8), Heat(stock, field, 512, 2)};
    const auto [pack, unpack] = Card::conversions(field.weights[0]);
    const std::array problems{pack, unpack, heats[0].problem(card)};
    card.kernels.prepare(problems);
    if (std::ranges::any_of(problems, [&](const auto& one) { return card.kernels.has_failed(one); })) return {};
    std::array<double, heats.size()> theirs{};
    std::ranges::transform(heats, theirs.begin(), &Heat::time_ggml);
    card.pack(field.weights);
    wins = std::ranges::equal(heats, theirs,
                              [&](const Heat& heat, double seconds) { return heat.time_ours(card) <= kTie * seconds; });
  } catch (const std::exception& error) {
    warn_once("race on " + card.name,
              card.name + ": ggml's kernels run, since ours could not be timed: " + error.what());
  }
  return wins;
}

/// Empty if there is no cache.
std::filesystem::path file_of_verdict(const Card& card, const std::string& contest) {
  static const nlohmann::json folder = nlohmann::json::parse(library().describe()).at("cache").at("folder");
  if (!folder.is_string() || folder.get<std::string>().empty()) return {};
  std::string name = std::string(card.device.info().model) + " " + contest + " quantjit " + qj_version() + " ggml " +
                     ggml_version() + " " + ggml_commit();
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '_'; }, '-');
  return std::filesystem::path(folder.get<std::string>()) / "llama.cpp" / name;
}

bool verdict_on(Card& card, ggml_backend_t stock, const Card::Contest& contest, const Field& field) {
  const auto [format, layout] = contest;
  const std::string name = std::string(layout == QJ_PACKED ? "" : "unpacked ") + ggml_type_name(format);
  const std::filesystem::path file = file_of_verdict(card, name);
  std::string winner;
  std::ifstream(file) >> winner;
  if (winner != kOurs && winner != kTheirs) {
    const std::optional<bool> wins = race(card, stock, field);
    if (!wins) return false;
    winner = *wins ? kOurs : kTheirs;
    // Where that cannot be written, the next start races again.
    std::error_code ignored;
    std::filesystem::create_directories(file.parent_path(), ignored);
    std::ofstream(file) << winner << '\n';
  }
  if (winner == kTheirs) tell(card.name + ": ggml's kernels for " + name + " won the race, and run");
  return winner == kOurs;
}

}  // namespace

void judge_formats(Card& card, ggml_backend_t stock, std::span<const Unit> units) {
  for (const auto& [contest, field] : fields_of(card, units)) {
    const bool is_timed = contest.second == QJ_PACKED &&
                          std::string_view(card.device.info().model).find(kTimedCard) != std::string_view::npos;
    const bool wins = card.verdicts[contest] = is_timed || verdict_on(card, stock, contest, field);
    if (!wins)
      for (ggml_tensor* weight : field.weights) card.leave_to_ggml(weight);
  }
}

}  // namespace qj::llama
