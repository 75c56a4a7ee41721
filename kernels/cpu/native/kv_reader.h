// Feeds one task's keys and values from the KV cache to an Attention, and prefetches the next ones.
#pragma once

#include "paged_tasks.h"
#include "prefetch.h"

class KvReader {
 public:
  // The task reads `keys` of `head`. Prefetching stops there, unless the thread expects the next
  // task too. The sequences' list ends at `end`. The first KV tile is prefetched here, unless the
  // thread's previous task has done that.
  KvReader(const KvCache& cache, KvHead head, KeyRange keys, const PagedSequence* end,
           TaskInfo info)
      : cache_(cache),
        head_(head),
        end_(info.expects_next ? end : head.sequence),
        end_key_(info.expects_next ? LONG_MAX : keys.end) {
    if (!PREFETCH_ACROSS_PAGES || info.ran_previous) return;
    if (!head.sequence->is_read_once() || cache.is_fp8) return;
    long end_group = std::min(keys.end_group(), keys.first_group() + KV_TILE / LANES);
    for (long group = keys.first_group(); group < end_group; group++)
      prefetch(group_of(head, group).keys, 2 * LANES * cache.head_dim * sizeof(Bf16));
  }

  void run(Attention& attention) const {
    auto list_next = [this](long first_key, auto& addresses) {
      if (!head_.sequence->is_read_once()) return;
      if (first_key + KV_TILE >= end_key_)
        std::ranges::fill(addresses, nullptr);
      else if (PREFETCH_ACROSS_PAGES)
        find_one_tile_ahead(head_, first_key, addresses);
      else
        find_next_tile(head_, first_key, addresses);
    };
    if (cache_.is_fp8) return run_in_fp8(attention);
    attention.run([this](long index) { return group_of(head_, index); }, list_next);
  }

 private:
  // Advances `head` to the next task's KV head. Returns whether to prefetch that head: its sequence
  // must come before `end_` and satisfy is_read_once.
  bool advance(KvHead& head) const {
    if (++head.index == cache_.heads) head = {head.sequence + 1, 0};
    return head.sequence < end_ && head.sequence->is_read_once();
  }

  template <class Stored = Bf16>
  TokenGroup<Stored> group_of(KvHead head, long group) const {
    // A 32-bit division is measurably faster.
    uint32_t token = group * LANES, size = cache_.page_size;
    return cache_.group<Stored>(head.sequence->pages[token / size], token % size, head.index);
  }

  // Fills `addresses` with the token groups to prefetch: those of the next KV tile or, after the
  // head's last tile, the first groups of the next task.
  void find_next_tile(KvHead head, long first_key, auto& addresses) const {
    long group = (first_key + KV_TILE) / LANES, end_group = head.sequence->keys.end_group();
    if (group >= end_group && advance(head))
      group = head.sequence->keys.first_group(), end_group = head.sequence->keys.end_group();
    for (const Bf16*& address : addresses)
      address = group < end_group ? group_of(head, group++).keys : nullptr;
  }

  // Fills `addresses` with the token groups to prefetch: for each group of the current KV tile, the
  // one KV_TILE keys further on. This keeps the prefetch distance constant when a tile is short.
  // The groups may belong to later tasks, in sequences before `end_`.
  void find_one_tile_ahead(KvHead head, long first_key, auto& addresses) const {
    KeyRange keys = head.sequence->keys;
    long now = std::max(first_key / LANES, keys.first_group()), group = now + KV_TILE / LANES;
    long left = std::min(keys.end_group(), (first_key + KV_TILE) / LANES) - now;
    for (const Bf16*& address : addresses) {
      while (left > 0 && group >= keys.end_group()) {
        group -= keys.end_group();
        if (advance(head))
          keys = head.sequence->keys, group += keys.first_group();
        else
          left = 0;
      }
      address = left-- > 0 ? group_of(head, group++).keys : nullptr;
    }
  }

  // This is not inlined, so that only an FP8 cache takes the stack for a widened KV tile.
  [[gnu::noinline]] void run_in_fp8(Attention& attention) const {
    long size = LANES * cache_.head_dim;
    alignas(CACHE_LINE) Bf16 kv_tile[2 * KV_TILE * MAX_HEAD_DIM];
    auto widened = [&](long index) {
      TokenGroup<Fp8> stored = group_of<Fp8>(head_, index);
      Bf16* keys = kv_tile + index % (KV_TILE / LANES) * 2 * size;
      prefetch(stored.keys, size), prefetch(stored.values, size);
      widen_all(stored.keys, size, keys);
      widen_all(stored.values, size, keys + size);
      return TokenGroup<>{keys, keys + size};
    };
    attention.run(widened, [](long, auto&) {});
  }

  const KvCache& cache_;
  KvHead head_;
  const PagedSequence* end_;  // other heads are prefetched only in sequences before this one
  long end_key_;              // no KV tile from this key on is prefetched
};
