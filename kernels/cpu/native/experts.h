// The mixture-of-experts op. It reads only the selected experts, each once for all of its rows.
//
// The threads share all experts' up projections at once, and then their down projections. So the
// op takes the same few hand-overs, however many experts are selected.
#pragma once

#include <numeric>
#include <vector>

#include "linear.h"

struct ExpertsOp {
  RowIo io;
  const float* router_logits;  // [row][expert]
  long num_experts, top_k;
  long renormalize;            // whether the softmax is over the top-k logits only
  const float* expert_scales;  // [expert], or null
  Norm norm;
  Linear up, down;        // the experts are concatenated, each in whole panels; there are no biases
  Activation activation;  // always gated

  struct Choice {
    long expert;
    float weight;
    long slot = 0;  // its position among all rows' choices, when they are sorted by expert
  };

  // An expert with at least one row. Its choices have consecutive slots.
  struct Selected {
    long expert, first_slot, rows;
    long parts = 1;  // the number of tasks that share each of its two products
  };

  // Routes the rows, and adds the selected experts' outputs to the residual. Experts are added in
  // index order, so a row's result is bit-identical in any batch.
  void run(Context& ctx, long rows) const {
    long width = up.inputs, slots = rows * top_k, vectors = ceil_div(down.inputs, LANES);
    std::vector<Choice> choices(slots);
    for_each_row(ctx, rows, top_k * num_experts, [&](long row) {
      route(router_logits + row * num_experts, &choices[row * top_k]);
    });
    std::vector<long> row_of_slot(slots);
    std::vector<Selected> selected = assign_slots(choices, row_of_slot);
    choose_parts(selected, rows, ctx.pool.threads());

    Floats* hidden = ctx.extra_scratch.get<Floats>(slots * vectors);
    Floats* outputs = ctx.scratch.get<Floats>(slots * width / LANES);
    multiply_all(
        ctx, selected, up, norm, [&](long slot) { return io.x + row_of_slot[slot] * width; },
        [=, kind = activation](long slot, long panel, Floats left, Floats right) {
          hidden[slot * vectors + panel] = activate(left, kind) * right;
        });
    multiply_all(ctx, selected, down, Norm{}, Rows{(const float*)hidden, vectors * LANES},
                 [=](long slot, long panel, Floats left, Floats right) {
                   Floats* to = outputs + slot * width / LANES + 2 * panel;
                   to[0] = left, to[1] = right;
                 });
    for_each_row(ctx, rows, top_k * width,
                 [&](long row) { add_outputs(row, &choices[row * top_k], outputs); });
  }

  // Selects a row's top-k experts, and lists them in index order. Selection sort keeps the indices
  // valid even if logits are NaN.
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
    std::ranges::sort(choices, choices + top_k, {}, &Choice::expert);
  }

  // Sorts the choices by expert: sets each one's slot, and each slot's row.
  std::vector<Selected> assign_slots(std::vector<Choice>& choices,
                                     std::vector<long>& row_of_slot) const {
    std::vector<long> counts(num_experts), next_slot(num_experts);
    for (const Choice& choice : choices) counts[choice.expert]++;
    std::exclusive_scan(counts.begin(), counts.end(), next_slot.begin(), 0L);
    std::vector<Selected> selected;
    for (long expert = 0; expert < num_experts; expert++)
      if (counts[expert]) selected.push_back({expert, next_slot[expert], counts[expert]});
    for (long i = 0; Choice& choice : choices)
      row_of_slot[choice.slot = next_slot[choice.expert]++] = i++ / top_k;
    return selected;
  }

  // Each part packs its expert's rows again, so there are no more parts than the threads need.
  // With one row, all experts take equally long, and the number of tasks is made a multiple of the
  // threads. Otherwise parts follow the work, where reading the weights counts as a tile of rows.
  void choose_parts(std::vector<Selected>& selected, long rows, long threads) const {
    auto work_of = [](const Selected& each) { return TILE_ROWS + each.rows; };
    long all_work = 0;
    for (const Selected& each : selected) all_work += work_of(each);
    for (Selected& each : selected)
      each.parts = rows == 1 ? threads / std::gcd(threads, top_k)
                             : ceil_div(work_of(each) * TASKS_PER_THREAD * threads, all_work);
  }

  // Multiplies each slot's input by its expert's part of `all`, and calls put(slot, panel, left,
  // right) with the results.
  void multiply_all(Context& ctx, const std::vector<Selected>& selected, const Linear& all,
                    const Norm& input_norm, auto input_at, auto put) const {
    long panels = all.panels() / num_experts;
    auto parts_of = [=](const Selected& each) { return std::min(each.parts, panels); };
    RaggedTasks tasks(selected, parts_of);
    ctx.run_nested(tasks.count(), [&](long task, Context& nested) {
      auto [index, part] = tasks.locate(task);
      const Selected& each = selected[index];
      auto [first, count] = Part{part, parts_of(each)}.range(panels);
      apply_layer(
          nested, each.rows, [&](long row) { return input_at(each.first_slot + row); }, input_norm,
          panels_of(all, each.expert * panels + first, count), Lora{},
          [=, slot = each.first_slot](long row, long panel, Floats left, Floats right) {
            put(slot + row, first + panel, left, right);
          },
          no_prefetch);
    });
  }

  // Stores a row's residual plus the weighted outputs of its experts.
  void add_outputs(long row, const Choice* choices, const Floats* outputs) const {
    long width = up.inputs;
    for (long i = 0; i < width; i += LANES) {
      Floats sum = io.residual ? load(io.residual + row * width + i) : Floats{};
      for (const Choice* choice = choices; choice < choices + top_k; choice++)
        sum = fma(outputs[(choice->slot * width + i) / LANES], splat(choice->weight), sum);
      store(io.out + row * width + i, sum);
    }
  }

  // Returns `count` of a layer's panels as a layer.
  static Linear panels_of(const Linear& all, long first, long count) {
    Linear layer = all;
    layer.outputs = count * PANEL;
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
