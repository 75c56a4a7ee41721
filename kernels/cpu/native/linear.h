// Linear layers and MLPs, with the norm before them and the residual after.
#pragma once

#include "operands.h"
#include "product.h"

enum Activation : long { GELU, GELU_TANH, GATED_SILU, QUICK_GELU };

struct Rows {
  const float* first;
  long stride;

  const float* operator()(long row) const { return first + row * stride; }
};

void with_operands(Workshop& shop, long rows, long width, const Norm& norm, auto row_at, auto use) {
  Scaling scaling{norm, nullptr};
  if constexpr (!HAS_AMX)
    if (rows <= TILE_ROWS) return use(to_own_tiles<Operands<>>(shop, rows, width, scaling, row_at));
  use(to_operands(shop, rows, width, scaling, row_at));
}

// Multiplies the normalised rows, as operands of the kind that the layer's weights meet.
void apply_layer(Workshop& shop, long rows, auto row_at, const Norm& norm, const Linear& layer,
                 auto put, auto expect) {
  auto times = [&]<class Weight>(Weight, const auto& a) {
    multiply<Weight>(shop.pool, a, rows, layer, put, expect);
  };
  long width = layer.inputs;
  Scaling scaling{norm, layer.input_scales};
  auto in_groups = [&]<class Weight>(Weight weight) {
    using Rounded = std::conditional_t<sizeof weight == 1, Int8Operands, GroupOperands<Int16Block>>;
    if constexpr (!HAS_AMX)
      if (rows <= TILE_ROWS)
        return times(weight, to_own_tiles<Rounded>(shop, rows, width, scaling, row_at));
    times(weight, to_groups<Rounded>(shop, rows, width, scaling, row_at));
  };
  if (layer.format == INT8) return in_groups(int8_t{});
#ifndef __AVX512BF16__
  if (layer.format == INT16) return in_groups(int16_t{});
#endif
#if defined(__AVX512VNNI__) && !defined(__AMX_BF16__)
  if (layer.format == TWINS) return times(Twins{}, to_bytes(shop, rows, width, scaling, row_at));
#endif
  with_operands(shop, rows, width, norm, row_at, [&](const auto& a) { times(Bf16{}, a); });
}

inline Floats times_sigmoid(Floats x, Floats of) { return x / (1 + exp2(of * -LOG2_E)); }

inline Floats gelu(Floats x, Activation kind) {
  if (kind == QUICK_GELU) return times_sigmoid(x, x * 1.702f);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  if (kind == GELU_TANH)
    return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
  for (int lane = 0; lane < LANES; lane++) x[lane] *= std::erfc(x[lane] * -0.707106781f) / 2;
  return x;
}

constexpr auto expect_nothing = [](long, long) {};

struct Mlp {
  Norm norm;
  Linear up, down;
  Activation activation;

  void apply(Workshop& shop, long rows, auto row_at, auto put, auto expect) const {
    long vectors = ceil_div(down.inputs, LANES);
    auto activated = [=, kind = activation](auto keep) {  // keep(row, index, a hidden vector)
      return [=](long row, long panel, Floats left, Floats right) {
        if (kind == GATED_SILU) return keep(row, panel, times_sigmoid(left, left) * right);
        keep(row, 2 * panel, gelu(left, kind));
        if (2 * panel + 1 < vectors) keep(row, 2 * panel + 1, gelu(right, kind));
      };
    };
    if (up.format == BF16 && down.format == BF16) {
      auto hidden = blank_operands<Operand>(shop.more_scratch, rows, steps_for(down.inputs));
      for (long row = 0; vectors < hidden.steps && row < rows; row++)
        store_operands(hidden.at(row, vectors), Floats{});
      auto keep = [=](long row, long i, Floats some) { store_operands(hidden.at(row, i), some); };
      auto claim = [=, each = activation == GATED_SILU ? 1 : 2](long row, long panel) {
        if (rows <= TILE_ROWS) prefetch<TO_WRITE>(hidden.at(row, panel * each), 1);
      };
      with_operands(shop, rows, up.inputs, norm, row_at, [&](const auto& a) {
        multiply<Bf16>(shop.pool, a, rows, up, activated(keep), claim);
      });
      return multiply<Bf16>(shop.pool, hidden, rows, down, put, expect);
    }
    // The scales for rounding are only known once all of a row is there.
    float* hidden = shop.more_scratch.take<float>(rows * vectors * LANES);
    auto keep = [=](long row, long i, Floats some) {
      store(hidden + (row * vectors + i) * LANES, some);
    };
    auto claim = [=, each = activation == GATED_SILU ? LANES : PANEL](long row, long panel) {
      prefetch<TO_WRITE>(hidden + row * vectors * LANES + panel * each, each * sizeof(float));
    };
    apply_layer(shop, rows, row_at, norm, up, activated(keep), claim);
    apply_layer(shop, rows, Rows{hidden, vectors * LANES}, Norm{}, down, put, expect);
  }
};

// The rows that go into a layer and come out of it.
struct Flow {
  float* out;
  const float *x, *residual;

  Flow from(long row, long inputs, long outputs) const {
    return {out + row * outputs, x + row * inputs, residual ? residual + row * outputs : nullptr};
  }

  auto writer(long width) const {
    return [=, *this](long row, long panel, Floats left, Floats right) {
      auto put = [&](long column, Floats sums) {
        long at = row * width + column;
        if (residual) sums += load_first(residual + at, width - column);
        store_first(out + at, width - column, sums);
      };
      put(panel * PANEL, left);
      put(panel * PANEL + LANES, right);
    };
  }

  auto fetcher(long width) const {
    return [=, *this](long row, long panel) {
      prefetch<TO_WRITE>(out + row * width + panel * PANEL, PANEL * sizeof(float));
      if (residual) prefetch(residual + row * width + panel * PANEL, PANEL * sizeof(float));
    };
  }
};

struct LinearOp {
  Flow flow;
  Norm norm;
  Linear layer;

  void run(Workshop& shop, long all_rows, Part part) const {
    auto [first, rows] = part.of(all_rows);
    Flow own = flow.from(first, layer.inputs, layer.outputs);
    apply_layer(shop, rows, Rows{own.x, layer.inputs}, norm, layer, own.writer(layer.outputs),
                own.fetcher(layer.outputs));
  }
};

struct MlpOp {
  Flow flow;
  Mlp mlp;

  void run(Workshop& shop, long all_rows, Part part) const {
    auto [first, rows] = part.of(all_rows);
    long inputs = mlp.up.inputs, outputs = mlp.down.outputs;
    Flow own = flow.from(first, inputs, outputs);
    mlp.apply(shop, rows, Rows{own.x, inputs}, own.writer(outputs), own.fetcher(outputs));
  }
};
