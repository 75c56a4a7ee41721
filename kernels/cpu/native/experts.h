// The mixture-of-experts op. It reads only the selected experts, each once for all of its rows.
#pragma once

#include <vector>

#include "linear.h"

struct ExpertsOp {
  RowIo io;
  const float* router_logits;  // [row][expert]
  long num_experts, top_k;
  long renormalize;            // whether the softmax is over the top-k logits only
  const float* expert_scales;  // [expert], or null
  Norm norm;
  Linear up, down;  // the experts are concatenated, each in whole panels
  Activation activation;

  struct RoutedRow {
    long row;
    float weight;
  };

  struct Choice {
    long expert;
    float weight;
  };

  // Routes the rows, and adds the selected experts' outputs to the residual. Experts are added in
  // index order, so a row's result is bit-identical in any batch.
  void run(Context& ctx, long rows) const {
    long width = up.inputs;
    std::vector<Choice> choices(rows * top_k);
    for_each_row(ctx, rows, width + top_k * num_experts, [&](long row) {
      route(router_logits + row * num_experts, &choices[row * top_k]);
      for (long i = row * width; i < (row + 1) * width; i++)
        io.out[i] = io.residual ? io.residual[i] : 0;
    });
    std::vector<std::vector<RoutedRow>> routed(num_experts);
    for (long i = 0; i < rows * top_k; i++)
      routed[choices[i].expert].push_back({i / top_k, choices[i].weight});
    for (long expert = 0; expert < num_experts; expert++)
      if (!routed[expert].empty()) add_expert(ctx, expert, routed[expert]);
  }

  // Selects a row's top-k experts. Selection sort keeps the indices valid even if logits are NaN.
  void route(const float* logits, Choice* choices) const {
    long order[num_experts];
    for (long expert = 0; expert < num_experts; expert++) order[expert] = expert;
    float total = 0;
    for (long rank = 0; rank < top_k; rank++) {
      for (long other = rank + 1; other < num_experts; other++)
        if (logits[order[other]] > logits[order[rank]]) std::swap(order[other], order[rank]);
      total += std::exp(logits[order[rank]] - logits[order[0]]);
    }
    for (long rank = top_k; rank < num_experts && !renormalize; rank++)
      total += std::exp(logits[order[rank]] - logits[order[0]]);
    for (long rank = 0; rank < top_k; rank++) {
      long expert = order[rank];
      float weight = std::exp(logits[expert] - logits[order[0]]) / total;
      choices[rank] = {expert, expert_scales ? weight * expert_scales[expert] : weight};
    }
  }

  void add_expert(Context& ctx, long expert, const std::vector<RoutedRow>& routed) const {
    long width = up.inputs;
    Mlp{norm, expert_layer(up, expert), expert_layer(down, expert), activation}.apply(
        ctx, routed.size(), [&](long row) { return io.x + routed[row].row * width; },
        [&](long row, long panel, Floats left, Floats right) {
          float* sums = io.out + routed[row].row * width + panel * PANEL;
          store(sums, fma(left, splat(routed[row].weight), load(sums)));
          store(sums + LANES, fma(right, splat(routed[row].weight), load(sums + LANES)));
        },
        no_prefetch);
  }

  // Returns one expert's part of a concatenated layer.
  Linear expert_layer(const Linear& all, long expert) const {
    long first = expert * all.panels() / num_experts;
    Linear layer = all;
    layer.outputs /= num_experts;
    with_weight_type(all.format, [&]<class Weight>(Weight) {
      Panel<Weight> panel(all, first);
      layer.weight = panel.weights, layer.scales = panel.scales;
    });
    if (all.storage != AS_MULTIPLIED) {
      StoredPanel panel(all, first);
      layer.weight = panel.values, layer.group_scales = panel.group_scales;
    }
    return layer;
  }
};
