// Decides which matmuls of a graph a GPU gives to our kernels, and brings each weight into the layout that it then
// needs.
#pragma once

#include <vector>

#include "gpu/card.hpp"

namespace qj::llama {

/// The units that we run, with their kernels prepared and their weights packed. Every other node finds its weights as
/// the file has them. Unless `may_pack`, that is all weights on the card. The card is locked.
std::vector<Unit> place(Card& card, ggml_backend_t stock, const ggml_cgraph& graph, bool may_pack);

/// Of a unit that was placed.
const qj_kernel* kernel_of(Card& card, const Unit& unit);

}  // namespace qj::llama
