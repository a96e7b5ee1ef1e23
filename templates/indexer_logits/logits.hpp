// The indexer's logits. The grid is fixed, and the work follows the lengths on the device.
//
// A *team* is the waves that issue a matrix instruction together, and a *tile* a strip of keys for
// each of them. A workgroup stages the queries of as many of its requests as fit in LDS, and its
// teams then take those requests' tiles in turn. A team scores one tile for every query while the
// next tile's keys, and the page numbers of the one after, are on their way to its registers.
#pragma once

#include "../../_device/grid.hpp"
#include "../../_device/indexer/strip.hpp"
#include "schedule.hpp"

namespace ws::indexer {

// The target's matrix product, from `_device/indexer/<target>/scorer.hpp`.
template <u32 kHeads>
struct Scorer;

template <class T>
struct Rows {
  T* data;
  i64 stride;

  WS_DEVICE T* operator[](u32 row) const { return data + row * stride; }
};

struct LogitsArguments {
  struct {
    const u8* data;
    i64 request_stride, query_stride, head_stride;
  } q;
  Rows<const float> weights;
  Rows<const u8> cache;
  Rows<const int> page_table;
  Rows<float> out;
  const int* lengths;
  int requests, queries, width, pages, table_width;
};

template <class Problem>
class Logits {
 public:
  static constexpr u32 kSlots = smaller(512 / Problem::kHeads, 16u);

  struct Shared {
    typename Scorer<Problem::kHeads>::Query queries[kSlots];
  };

  WS_DEVICE explicit Logits(const LogitsArguments& arguments) : a_(arguments) {}

  WS_DEVICE void run() const {
    const u32 me = xcd_swizzled(Problem::kWorkgroups);
    const Schedule<kTileKeys, Problem::kWorkgroups> schedule(a_.lengths, a_.requests, a_.width);
    int prefetched = prefetch(me);
    // How many requests' queries fit. The half makes the rough quotient exact.
    const u32 most = uniform((kSlots + 0.5f) * fast_reciprocal(a_.queries));
    bool is_first = true;
    schedule.for_each_group(me, most, [&](const Group& group) {
      score_group(group, is_first, prefetched);
      is_first = false;
    });
  }

 private:
  using Page = typename Problem::Page;
  using Product = Scorer<Problem::kHeads>;

  static constexpr u32 kHeads = Problem::kHeads, kThreads = Problem::kThreads;
  static constexpr int kTileKeys = kMmaWaves * kWaveLanes, kTeams = kThreads / kTileKeys;

  static constexpr bool kWholeStrips = Page::kSize % kWaveLanes == 0;  // In one page.
  static constexpr bool kWholeRuns = Page::kSize > 1;
  static constexpr u32 kStripPages = kWholeStrips ? 1 : kRuns;  // As a lane sees them.

  struct Pages {
    Group::Tile tile;
    u32 numbers[kStripPages];
  };

  // A lane's part of a tile.
  struct Keys {
    Group::Tile tile;
    Strip chunks;
    float scale;  // This and `exists` are for the key whose logits the lane writes.
    bool exists;
  };

  // While the lengths are on their way, brings into the caches the first pages of the request that
  // this workgroup would take if all were equally long.
  WS_DEVICE int prefetch(u32 workgroup) const {
    const u32 request = (u64(2 * workgroup + 1) * u32(a_.requests)) / (2 * Problem::kWorkgroups);
    const Buffer row(a_.page_table[request], wave_index() == 0 ? 4 * a_.table_width : 0);
    return row.load<int>(8192 / kWaveLanes * lane_index());
  }

  WS_DEVICE void score_group(const Group& group, bool is_first, int prefetched) const {
    int number = wave_index() / kMmaWaves;
    const Pages first = look_up(group.tile(number));
    Pages pages = look_up(group.tile(number += kTeams));
    if (!is_first) sync_workgroup();  // The previous group's queries have been read.
    // Wait for the pages now. After the copies, clang's wait would include those.
    pin(pages.numbers[kStripPages - 1]), pin(prefetched);
    stage_queries(group);
    Keys keys = load_keys(first);
    Product::finish_staging();
    sync_workgroup();
    for (keys = arrived(keys); keys.tile.exists;) {
      const Pages later = look_up(group.tile(number += kTeams));
      const Keys next = load_keys(pages);
      keep_order();
      // Bound by memory, waves would drift apart, and the slowest finish alone. All of them come
      // here if the round of `later` has any tile.
      const bool has_rounds_left = number / kTeams * kTeams < group.tiles();
      if (Product::kKeepsInStep && a_.queries == 1 && has_rounds_left) sync_workgroup();
      write_logits(keys);
      keys = arrived(next), pages = later;
    }
  }

  // Left to itself, clang would wait at the head of a loop, and so for later loads and stores too.
  static WS_DEVICE Keys arrived(Keys keys) {
    Product::arrange(keys.chunks);
    pin(keys.scale);
    return keys;
  }

  WS_DEVICE void stage_queries(const Group& group) const {
    constexpr u32 kStagingWaves = kThreads / kWaveLanes - Product::kFirstStagingWave;
    const u32 wave = wave_index() - Product::kFirstStagingWave;
    if (wave >= kStagingWaves) return;
    auto* slot = shared_memory<Shared>().queries;
    group.for_each_request([&](u32 request) {
      for (u32 query = 0; query < a_.queries; ++query) {
        const u8* heads = a_.q.data + request * a_.q.request_stride + query * a_.q.query_stride;
        const float* weights = a_.weights[request * a_.queries + query];
        Product::template stage<kStagingWaves>(*slot++, heads, a_.q.head_stride, weights, wave);
      }
    });
  }

  static WS_DEVICE u32 first_key(u32 tile) {
    return tile * kTileKeys + wave_index() % kMmaWaves * kWaveLanes;
  }

  // Where a lane's key is: its column of the page table, and its place in that page.
  static WS_DEVICE u32 column_of(u32 tile, u32 run) {
    return (first_key(tile) + (kWholeStrips ? 0 : key_in_strip(run))) / Page::kSize;
  }
  static WS_DEVICE u32 place_of(u32 tile, u32 run) {
    if (kWholeStrips) return first_key(tile) % Page::kSize + key_in_strip(run);
    return (first_key(tile) + key_in_strip(run)) % Page::kSize;
  }

  WS_DEVICE Pages look_up(Group::Tile tile) const {
    const Buffer table(a_.page_table[tile.request], tile.exists ? 4 * a_.table_width : 0);
    Pages pages = {tile};
#pragma unroll
    for (u32 run = 0; run < kStripPages; ++run) {
      pages.numbers[run] = table.load<u32>(4 * column_of(tile.index, run));
    }
    return pages;
  }

  // Every load is issued, even for a tile or a page that does not exist: with a branch, the
  // compiler would copy the keys' registers about. Those read nothing, or the cache's start.
  WS_DEVICE Keys load_keys(const Pages& pages) const {
    const u32 tile = pages.tile.index, columns = pages.tile.exists ? a_.table_width : 0;
    Keys keys = {pages.tile};
    const u8* scale;
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      u32 number = column_of(tile, run) < columns ? pages.numbers[run % kStripPages] : ~0u;
      if (kWholeRuns) number = uniform(number);
      const bool exists = number < a_.pages;
      const u8* page = a_.cache[exists ? number : 0];
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 offset = Page::chunk(place_of(tile, run), 4 * half + lane_quarter());
        keys.chunks[run][half] = load_chunk(page, exists, offset);
      }
      if (run == 0 || (!kWholeStrips && run == lane_quarter())) scale = page, keys.exists = exists;
    }
    keys.scale = load<float>(scale + Page::scale(place_of(tile, lane_quarter())));
    return keys;
  }

  static WS_DEVICE u32x4 load_chunk(const u8* page, bool exists, u32 offset) {
    if constexpr (kWholeRuns) {
      // In a plain page two loads share each line, so the first must leave it in L1.
      constexpr Cache kCache = Page::kShuffled ? Cache::kReadOnce : Cache::kKeep;
      return Product::template load_chunk<kCache>(page, exists, offset);
    } else {
      const auto word = [&](u32 n) { return load<u32>(page + offset + 4 * n); };
      return {word(0), word(1), word(2), word(3)};
    }
  }

  WS_DEVICE void write_logits(const Keys& keys) const {
    const Group::Tile tile = keys.tile;
    const auto* queries = shared_memory<Shared>().queries + tile.member * a_.queries;
    const u32 offset = sizeof(float) * (first_key(tile.index) + key_in_strip(lane_quarter()));
    int query = 0;
#pragma unroll 1
    do {
      const float sum = Product::score(queries[query], keys.chunks);
      const int seen = smaller(larger(tile.length - a_.queries + query + 1, 0), a_.width);
      const Buffer row(a_.out[tile.request * a_.queries + query], 4 * seen);
      // Written through, so that the launch's end does not wait for the L2.
      row.store<Cache::kCoherent>(offset, keys.exists ? sum * keys.scale : -kInfinity);
    } while (++query < a_.queries);
  }

  const LogitsArguments a_;
};

}  // namespace ws::indexer
