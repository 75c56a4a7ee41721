// The choices that change the kernels' speed but never their results.
#pragma once

// kernels/cpu/tuning.py describes and chooses these fields, and lists them in the same order.
struct Tuning {
  bool non_temporal_tile;
  bool three_streams;
  bool non_temporal_row;
  bool two_streams;
  bool two_tiles;
  bool private_tiles;
  bool prefetch_outputs;
  bool sequential_kv_prefetch;
  bool prefault_kv;
  bool stagger_kv_caches;
};
