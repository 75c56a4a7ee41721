// A mixture of experts. Only the chosen ones' weights are read, each once for all of its rows.
#pragma once

#include <vector>

#include "linear.h"

struct ExpertsOp {
  Flow flow;
  const float* scores;  // [row][expert]
  long count, chosen;
  long renormalize;  // the softmax is over the chosen experts' scores, not over all
  Norm norm;
  Linear up, down;  // the experts one after another, each in whole panels

  struct Visit {
    long row;
    float share;
  };

  // A row takes its experts in rising order, so its sum has the same bits in any batch.
  void run(Workshop& shop, long rows) const {
    std::vector<std::vector<Visit>> visits(count);
    for (long row = 0; row < rows; row++) route(row, visits);
    for (long i = 0; i < rows * up.inputs; i++) flow.out[i] = flow.residual ? flow.residual[i] : 0;
    for (long expert = 0; expert < count; expert++)
      if (!visits[expert].empty()) add(shop, expert, visits[expert]);
  }

  // By selection, which stays within the experts even where scores are not numbers.
  void route(long row, std::vector<std::vector<Visit>>& visits) const {
    const float* own = scores + row * count;
    std::vector<long> order(count);
    for (long expert = 0; expert < count; expert++) order[expert] = expert;
    float total = 0;
    for (long place = 0; place < chosen; place++) {
      for (long other = place + 1; other < count; other++)
        if (own[order[other]] > own[order[place]]) std::swap(order[other], order[place]);
      total += std::exp(own[order[place]] - own[order[0]]);
    }
    for (long place = chosen; place < count && !renormalize; place++)
      total += std::exp(own[order[place]] - own[order[0]]);
    for (long place = 0; place < chosen; place++)
      visits[order[place]].push_back({row, std::exp(own[order[place]] - own[order[0]]) / total});
  }

  void add(Workshop& shop, long expert, const std::vector<Visit>& visits) const {
    long width = up.inputs;
    Mlp{norm, only(up, expert), only(down, expert), GATED_SILU}.apply(
        shop, visits.size(), [&](long row) { return flow.x + visits[row].row * width; },
        [&](long row, long panel, Floats left, Floats right) {
          float* sums = flow.out + visits[row].row * width + panel * PANEL;
          store(sums, fma(left, splat(visits[row].share), load(sums)));
          store(sums + LANES, fma(right, splat(visits[row].share), load(sums + LANES)));
        },
        expect_nothing);
  }

  Linear only(const Linear& all, long expert) const {
    long first = expert * all.panels() / count;
    return with_weight_type(all.format, [&]<class Weight>(Weight) {
      Panel<Weight> panel(all, first);
      Linear own = all;
      own.weight = panel.weights, own.scales = panel.scales, own.outputs /= count;
      return own;
    });
  }
};
