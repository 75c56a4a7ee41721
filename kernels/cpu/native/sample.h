// The sampler. kernels/reference/sampling.py defines its behaviour.
#pragma once

#include <numeric>

#include "context.h"

constexpr int SAMPLE_COLUMNS = 21;
constexpr int NO_TOKEN = -1;

struct SamplingControls {
  float temperature, top_k, top_p, min_p, noise, repetition_penalty, has_penalties, num_logprobs,
      forced_token;
};

// One logit or unnormalised probability for each token, padded to a whole vector. Sums are taken
// block by block, so they have the same bits whether or not threads share the blocks.
struct Scores {
  static constexpr long BLOCK_SIZE = 2048;
  float* values;
  long count;
  float* by_block;   // each block's result in the latest `sum` or `maximum`
  ThreadPool* pool;  // null if the calling thread takes all blocks

  long blocks() const { return ceil_div(count, BLOCK_SIZE); }
  long end_of(long block) const { return std::min(count, (block + 1) * BLOCK_SIZE); }

  // Calls function(first token, end) for each block.
  void for_each_block(auto function) const {
    auto task = [=, *this](long block) { function(block * BLOCK_SIZE, end_of(block)); };
    if (pool) return pool->run_rows(blocks(), VALUES_PER_TASK / BLOCK_SIZE, task);
    for (long block = 0; block < blocks(); block++) task(block);
  }

  void transform(auto function) const {
    for_each_block([=, *this](long first, long end) {
      for (long i = first; i < end; i += LANES) store(values + i, function(load(values + i)));
    });
  }

  float sum(auto function) const {
    for_each_block([=, *this](long first, long end) {
      Floats sums = {};
      for (long i = first; i < end; i += LANES) sums += function(load(values + i));
      by_block[first / BLOCK_SIZE] = reduce_sum(sums);
    });
    return std::accumulate(by_block, by_block + blocks(), 0.0);
  }

  float maximum() const {
    for_each_block([*this](long first, long end) {
      Floats maxima = splat(-INFINITY);
      for (long i = first; i < end; i += LANES) maxima = max(load(values + i), maxima);
      by_block[first / BLOCK_SIZE] = reduce_max(maxima);
    });
    return *std::max_element(by_block, by_block + blocks());
  }

  // Returns the first token with the highest score. It must directly follow `maximum`.
  long find_maximum(float highest) const {
    long block = std::find(by_block, by_block + blocks() - 1, highest) - by_block;
    return std::find(values + block * BLOCK_SIZE, values + end_of(block) - 1, highest) - values;
  }

  // Returns the token at which the running sum of the probabilities reaches this part of the total.
  long find_quantile(double fraction) const {
    double remaining = fraction * sum([](Floats probs) { return probs; });
    // Rounding may leave the sum short. The result is then the last item that can be chosen.
    auto walk = [&](const float* probs, long first, long end) {
      long chosen = first;
      for (long i = first; i < end; i++) {
        if (probs[i] == 0) continue;
        chosen = i;
        if (remaining <= probs[i]) return chosen;
        remaining -= probs[i];
      }
      remaining = INFINITY;
      return chosen;
    };
    long block = walk(by_block, 0, blocks());
    return walk(values, block * BLOCK_SIZE, end_of(block));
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
      if (sum([=](Floats probs) { return probs >= raised ? weight(probs) : Floats{}; }) >= target)
        threshold += bit;
    }
    return std::bit_cast<float>(threshold);
  }

  void drop_below(float threshold) const {
    transform([=](Floats probs) { return probs >= threshold ? probs : Floats{}; });
  }
};

// Returns the sampled token, or NO_TOKEN if the logits are not usable. It overwrites `scores`.
inline long sample_token(Scores scores, const SamplingControls& controls) {
  if (scores.has_nan()) return NO_TOKEN;
  float maximum = scores.maximum();
  if (!std::isfinite(maximum)) return NO_TOKEN;
  if (controls.forced_token >= 0)
    return controls.forced_token < scores.count ? long(controls.forced_token) : NO_TOKEN;
  if (controls.temperature == 0) return scores.find_maximum(maximum);

  auto identity = [](Floats probs) { return probs; };
  float slope = LOG2_E / controls.temperature;
  scores.transform([=](Floats score) { return exp2((score - maximum) * slope); });
  float threshold = controls.top_k > 0
                        ? scores.find_threshold(controls.top_k, [](Floats) { return splat(1); })
                        : 0;
  scores.drop_below(std::max(threshold, controls.min_p));
  if (controls.top_p < 1)
    scores.drop_below(
        std::min(1.f, scores.find_threshold(controls.top_p * scores.sum(identity), identity)));
  return scores.find_quantile(controls.noise);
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
    long padded = round_up(vocab, LANES);
    long stride = round_up(padded + ceil_div(vocab, Scores::BLOCK_SIZE), CACHE_LINE);
    float* buffer = ctx.scratch.get<float>(rows * stride);
    // Sharing a row costs a hand-over for each pass over it, so several rows get one thread each.
    ThreadPool* pool = rows == 1 ? &ctx.pool : nullptr;
    ctx.pool.run(rows, [=, this](long row) {
      sample(row, {buffer + row * stride, vocab, buffer + row * stride + padded, pool});
    });
  }

  // Copies a row's logits to `scores`, with or without its penalties.
  void load_logits(long row, Scores scores, bool has_penalties) const {
    const float *raw = logits + row * vocab, penalty = controls[row].repetition_penalty;
    scores.for_each_block([=, this](long first, long end) {
      float* values = scores.values;
      std::copy(raw + first, raw + end, values + first);
      std::fill(values + end, values + round_up(end, LANES), -INFINITY);
      if (!has_penalties) return;
      for (long id = first; id < end && penalty != 1; id++)
        if (seen[row * vocab + id])
          values[id] = raw[id] > 0 ? raw[id] / penalty : raw[id] * penalty;
      for (long id = first; id < end; id++) values[id] += bias[row * vocab + id];
    });
  }

  void sample(long row, Scores scores) const {
    const float* raw = logits + row * vocab;
    load_logits(row, scores, controls[row].has_penalties);
    int32_t* chosen = ids + row * SAMPLE_COLUMNS;
    chosen[0] = sample_token(scores, controls[row]);

    long count = controls[row].num_logprobs;
    if (!count || chosen[0] == NO_TOKEN) return;
    find_top(raw, vocab, chosen + 1, count - 1);
    load_logits(row, scores, false);
    float maximum = scores.maximum();
    float total = scores.sum([=](Floats logit) { return exp2((logit - maximum) * LOG2_E); });
    for (long i = 0; i < count; i++)
      logprobs[row * SAMPLE_COLUMNS + i] = raw[chosen[i]] - maximum - std::log(total);
  }
};
