#include "runtime/library.hpp"

#include "cache/cache.hpp"
#include "runtime/builder.hpp"

namespace qj {

std::string digest(std::string_view text) { return cache::digest({text}); }

Library::Library(const qj_library_options& options) {
  std::vector<std::string> warnings;
  settings_ = read_settings({options.settings, options.setting_count}, warnings);
  log_ = std::make_unique<Log>(settings_.log_level, options);
  for (const std::string& warning : warnings) log_->warn(warning);
  cache_ = std::make_unique<cache::Cache>(cache::Options{
      .folder = settings_.cache_dir,
      .search = settings_.cache_search,
      .trust_anyone = settings_.cache_trust,
      .max_bytes = settings_.cache_max_bytes,
      .warn = [this](std::string_view message, std::string_view topic) { log_->warn_once(message, topic); }});
  builder_ = std::make_unique<Builder>(settings_, *log_, *cache_);
}

Library::~Library() = default;

std::vector<std::string> Library::build(std::span<const Recipe> recipes, const Accept& accept) const {
  return builder_->build(recipes, accept);
}

Tally Library::prewarm(std::span<const Recipe> recipes, bool check_only) const {
  return builder_->prewarm(recipes, check_only);
}

}  // namespace qj
