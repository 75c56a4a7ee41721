// Chooses each row's token. kernels/reference/sampling.py defines how.
#pragma once

#include "workshop.h"

constexpr int SAMPLE_COLUMNS = 21;
constexpr int NO_TOKEN = -1;

struct Controls {
  float temperature, top_k, top_p, min_p, noise, repetition_penalty, has_penalties, wanted_logprobs,
      forced_token;
};

// A number for each token, and after them a filler that completes the last vector.
struct Scores {
  float* values;
  long count;

  void change(auto function) const {
    for (long i = 0; i < count; i += LANES) store(values + i, function(load(values + i)));
  }

  float sum(auto function) const {
    Floats sums = {};
    for (long i = 0; i < count; i += LANES) sums += function(load(values + i));
    return lane_sum(sums);
  }

  float highest() const {
    Floats highests = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) highests = max(load(values + i), highests);
    return lane_max(highests);
  }

  bool has_nan() const {
    return sum([](Floats score) { return score == score ? Floats{} : splat(1); }) > 0;
  }

  // The highest value such that the odds at or above it are worth `target` together.
  float highest_floor(float target, auto worth) const {
    uint32_t floor = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1) {
      float raised = std::bit_cast<float>(floor + bit);
      if (sum([&](Floats odds) { return odds >= raised ? worth(odds) : Floats{}; }) >= target)
        floor += bit;
    }
    return std::bit_cast<float>(floor);
  }

  void drop_below(float floor) const {
    change([&](Floats odds) { return odds >= floor ? odds : Floats{}; });
  }
};

inline long draw(Scores scores, const Controls& controls) {
  float highest = scores.highest(), *values = scores.values;
  if (!std::isfinite(highest) || scores.has_nan()) return NO_TOKEN;
  if (controls.forced_token >= 0)
    return controls.forced_token < scores.count ? long(controls.forced_token) : NO_TOKEN;
  if (controls.temperature == 0)
    return std::find(values, values + scores.count - 1, highest) - values;

  auto itself = [](Floats odds) { return odds; };
  scores.change(
      [&](Floats score) { return exp2((score - highest) * (LOG2_E / controls.temperature)); });
  float floor = controls.top_k > 0
                    ? scores.highest_floor(controls.top_k, [](Floats) { return splat(1); })
                    : 0;
  scores.drop_below(std::max(floor, controls.min_p));
  if (controls.top_p < 1)
    scores.drop_below(
        std::min(1.f, scores.highest_floor(controls.top_p * scores.sum(itself), itself)));

  double left = double(controls.noise) * scores.sum(itself);
  long chosen = 0;
  for (long id = 0; id < scores.count; id++) {
    if (values[id] == 0) continue;
    chosen = id;
    if ((left -= values[id]) <= 0) break;
  }
  return chosen;
}

// The `count` highest, in order. Among equals the lowest id comes first.
inline void find_best(const float* logits, long vocab, int32_t* best, long count) {
  for (long id = 0; count && id < vocab; id++) {
    if (id >= count && !(logits[id] > logits[best[count - 1]])) continue;
    long place = std::min(id, count - 1);
    for (; place && logits[id] > logits[best[place - 1]]; place--) best[place] = best[place - 1];
    best[place] = id;
  }
}

struct SampleOp {
  int32_t* ids;
  float* logprobs;
  const float* logits;
  const Controls* controls;
  const float* bias;
  const uint8_t* seen;
  long vocab;

  void run(Workshop& shop, long rows) const {
    long stride = round_up(vocab, LANES);
    float* room = shop.scratch.take<float>(rows * stride);
    shop.pool.run(rows, [&](long row) { sample(row, Scores{room + row * stride, vocab}); });
  }

  void sample(long row, Scores scores) const {
    const float* raw = logits + row * vocab;
    auto reset = [&] {
      std::fill(std::copy_n(raw, vocab, scores.values), scores.values + round_up(vocab, LANES),
                -INFINITY);
    };
    reset();
    if (controls[row].has_penalties) {
      if (float penalty = controls[row].repetition_penalty; penalty != 1)
        for (long id = 0; id < vocab; id++)
          if (seen[row * vocab + id])
            scores.values[id] = raw[id] > 0 ? raw[id] / penalty : raw[id] * penalty;
      for (long id = 0; id < vocab; id++) scores.values[id] += bias[row * vocab + id];
    }
    int32_t* chosen = ids + row * SAMPLE_COLUMNS;
    chosen[0] = draw(scores, controls[row]);

    long wanted = controls[row].wanted_logprobs;
    if (!wanted || chosen[0] == NO_TOKEN) return;
    find_best(raw, vocab, chosen + 1, wanted - 1);
    reset();
    float highest = scores.highest();
    float total = scores.sum([&](Floats logit) { return exp2((logit - highest) * LOG2_E); });
    for (long i = 0; i < wanted; i++)
      logprobs[row * SAMPLE_COLUMNS + i] = raw[chosen[i]] - highest - std::log(total);
  }
};
