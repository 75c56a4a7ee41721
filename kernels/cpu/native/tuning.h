// The choices that change the kernels' speed but never their results.
#pragma once

// kernels/cpu/tuning.py describes and chooses these fields, and lists them in the same order.
struct Tuning {
  bool non_temporal_tile;
  bool three_streams;
  bool non_temporal_row;
  bool private_tiles;
  bool prefetch_outputs;
};
