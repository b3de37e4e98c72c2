// On a card that we have not timed, our kernels for a format must beat ggml's before any weight is left packed.
#pragma once

#include "gpu/card.hpp"

namespace qj::llama {

/// Gives the card a verdict on each format of these units, from the cache or else from a race on their own weights.
/// `stock` is a backend of ggml's on that card. The card is locked.
void judge_formats(Card& card, ggml_backend_t stock, std::span<const Unit> units);

}  // namespace qj::llama
