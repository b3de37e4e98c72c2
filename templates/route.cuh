// Sorts the slots of a mixture of experts by expert, and cuts each expert's into tiles of tokens.
//
// Atomics decide the order of experts, and of an expert's slots. No sum depends on either, so results still repeat.
#pragma once

#include "arguments.cuh"
#include "block.cuh"

namespace qj::gpu {

/// Plan: kMostExperts, kThreads and kSharedBytes. One block does it all.
template <class Plan>
QJ_DEVICE void route(const RouteArguments& arguments) {
  struct Shared {
    int places[Plan::kMostExperts];  // first each expert's count, then its first position
    int positions;
    int tiles;
  };
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const Routes& routes = arguments.routes;
  const auto for_each = [](int count, auto visit) {
    for (int i = thread_index(); i < count; i += Plan::kThreads) visit(i);
  };
  // A thread has several slots' loads in flight, since one block has too few threads to hide them.
  const auto for_each_slot = [&](auto load, auto visit) {
    constexpr int kAtOnce = 8;
    for (int first = thread_index(); first < arguments.slots; first += kAtOnce * Plan::kThreads) {
      decltype(load(0)) loaded[kAtOnce];
      QJ_UNROLL
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(lesser(first + i * Plan::kThreads, arguments.slots - 1));
      QJ_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        if (const int slot = first + i * Plan::kThreads; slot < arguments.slots) visit(slot, loaded[i]);
    }
  };

  allow_next_kernel();
  for_each(routes.experts, [&](int expert) { shared.places[expert] = 0; });
  if (thread_index() == 0) shared.positions = shared.tiles = 0;
  sync_block();
  await_previous_kernel();

  for_each_slot([&](int slot) { return routes.ids[slot]; },
                [&](int slot, int id) {
                  arguments.positions[slot] = is_expert(id, routes.experts) ? atomic_add(shared.places[id], 1) : -1;
                });
  sync_block();

  for_each(routes.experts, [&](int expert) {
    const int count = shared.places[expert];
    if (count == 0) return;
    const int first = atomic_add(shared.positions, divide_up(count, 8) * 8);
    int tile = atomic_add(shared.tiles, divide_up(count, arguments.tile_tokens));
    shared.places[expert] = first;
    for (int at = 0; at < count; at += arguments.tile_tokens)
      routes.tiles[tile++] = {expert, first + at, lesser(count - at, arguments.tile_tokens)};
  });
  sync_block();

  for_each(arguments.most_tiles - shared.tiles, [&](int spare) { routes.tiles[shared.tiles + spare] = {}; });
  for_each_slot([&](int slot) { return Vector<int, 2>{{routes.ids[slot], arguments.positions[slot]}}; },
                [&](int slot, const Vector<int, 2>& loaded) {
                  const auto [id, rank] = loaded.at;
                  if (rank >= 0) arguments.positions[slot] = shared.places[id] + rank;
                });
}

}  // namespace qj::gpu
