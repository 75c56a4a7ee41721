// The sampler. kernels/reference/sampling.py defines its behaviour.
#pragma once

#include "context.h"

constexpr int SAMPLE_COLUMNS = 21;
constexpr int NO_TOKEN = -1;

struct SamplingControls {
  float temperature, top_k, top_p, min_p, noise, repetition_penalty, has_penalties, num_logprobs,
      forced_token;
};

// One logit or unnormalised probability for each token, padded to a whole vector.
struct Scores {
  float* values;
  long count;

  void transform(auto function) const {
    for (long i = 0; i < count; i += LANES) store(values + i, function(load(values + i)));
  }

  float sum(auto function) const {
    Floats sums = {};
    for (long i = 0; i < count; i += LANES) sums += function(load(values + i));
    return reduce_sum(sums);
  }

  float maximum() const {
    Floats maxima = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) maxima = max(load(values + i), maxima);
    return reduce_max(maxima);
  }

  bool has_nan() const {
    return sum([](Floats score) { return score == score ? Floats{} : splat(1); }) > 0;
  }

  // Returns the largest threshold for which the sum of weight(p), over all probabilities p >=
  // threshold, reaches `target`. It bisects on the float's bits, so top-k and top-p need no sort.
  float find_threshold(float target, auto weight) const {
    uint32_t threshold = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1) {
      float raised = std::bit_cast<float>(threshold + bit);
      if (sum([&](Floats probs) { return probs >= raised ? weight(probs) : Floats{}; }) >= target)
        threshold += bit;
    }
    return std::bit_cast<float>(threshold);
  }

  void drop_below(float threshold) const {
    transform([&](Floats probs) { return probs >= threshold ? probs : Floats{}; });
  }
};

// Returns the sampled token, or NO_TOKEN if the logits are not usable. It overwrites `scores`.
inline long sample_token(Scores scores, const SamplingControls& controls) {
  float maximum = scores.maximum(), *values = scores.values;
  if (!std::isfinite(maximum) || scores.has_nan()) return NO_TOKEN;
  if (controls.forced_token >= 0)
    return controls.forced_token < scores.count ? long(controls.forced_token) : NO_TOKEN;
  if (controls.temperature == 0)
    return std::find(values, values + scores.count - 1, maximum) - values;

  auto identity = [](Floats probs) { return probs; };
  scores.transform(
      [&](Floats score) { return exp2((score - maximum) * (LOG2_E / controls.temperature)); });
  float threshold = controls.top_k > 0
                        ? scores.find_threshold(controls.top_k, [](Floats) { return splat(1); })
                        : 0;
  scores.drop_below(std::max(threshold, controls.min_p));
  if (controls.top_p < 1)
    scores.drop_below(
        std::min(1.f, scores.find_threshold(controls.top_p * scores.sum(identity), identity)));

  double remaining = double(controls.noise) * scores.sum(identity);
  long chosen = 0;
  for (long id = 0; id < scores.count; id++) {
    if (values[id] == 0) continue;
    chosen = id;
    if ((remaining -= values[id]) <= 0) break;
  }
  return chosen;
}

// Finds the ids of the `count` largest logits, in descending order. Ties go to the lowest id.
inline void find_top(const float* logits, long vocab, int32_t* best, long count) {
  for (long id = 0; count && id < vocab; id++) {
    if (id >= count && !(logits[id] > logits[best[count - 1]])) continue;
    long rank = std::min(id, count - 1);
    for (; rank && logits[id] > logits[best[rank - 1]]; rank--) best[rank] = best[rank - 1];
    best[rank] = id;
  }
}

struct SampleOp {
  int32_t* ids;
  float* logprobs;
  const float* logits;
  const SamplingControls* controls;
  const float* bias;
  const uint8_t* seen;
  long vocab;

  void run(Context& ctx, long rows) const {
    long stride = round_up(vocab, LANES);
    float* buffer = ctx.scratch.get<float>(rows * stride);
    ctx.pool.run(rows, [&](long row) { sample(row, Scores{buffer + row * stride, vocab}); });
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
    chosen[0] = sample_token(scores, controls[row]);

    long count = controls[row].num_logprobs;
    if (!count || chosen[0] == NO_TOKEN) return;
    find_top(raw, vocab, chosen + 1, count - 1);
    reset();
    float maximum = scores.maximum();
    float total = scores.sum([&](Floats logit) { return exp2((logit - maximum) * LOG2_E); });
    for (long i = 0; i < count; i++)
      logprobs[row * SAMPLE_COLUMNS + i] = raw[chosen[i]] - maximum - std::log(total);
  }
};
