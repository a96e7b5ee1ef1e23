// The indexer's logits. The grid is fixed, and the work follows the lengths on the device.
//
// A *team* is the waves that issue a matrix instruction together, and a *tile* a strip of keys for
// each of them. All requests' tiles form one line, of which each workgroup takes an equal share.
// For each request in its share it stages the queries in LDS, and its teams then take the tiles in
// turn, with no further barrier. A team scores one tile for every query while the next tile's keys,
// and the page numbers of the one after, are on their way to its registers.
#pragma once

#include "../../_device/grid.hpp"
#include "../../_device/indexer/strip.hpp"

namespace ws::indexer {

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
  WS_DEVICE explicit Logits(const LogitsArguments& arguments) : a_(arguments) {}

  WS_DEVICE void run() const {
    // Each wave walks the line by itself, a request to a lane.
    const u32 me = xcd_swizzled(Problem::kWorkgroups);
    int length = length_of(lane_index()), likely_pages = prefetch_pages(me);
    const u32 later_cost = cost_from(kWaveLanes);
    int stop = prefix_sum(cost_of(tiles_of(length)));
    const u64 total = read_lane(stop, kWaveLanes - 1) + later_cost;
    const int begin = total * me / Problem::kWorkgroups;
    const int end = total * (me + 1) / Problem::kWorkgroups;
    for (int first = 0;;) {
      const int tiles = tiles_of(length), start = stop - tiles;
      const int from = larger(begin - start, 0), to = smaller(end - start, tiles);
      for (u64 waiting = ws::ballot(from < to); waiting; waiting &= waiting - 1) {
        const u32 lane = first_lane(waiting >> lane_index() & 1);
        score_tiles(first + lane, read_lane(length, lane), read_lane(from, lane),
                    read_lane(to, lane));
      }
      const int passed = read_lane(stop, kWaveLanes - 1);
      if ((first += kWaveLanes) >= a_.requests || passed >= end) break;
      length = length_of(first + lane_index());
      stop = passed + prefix_sum(cost_of(tiles_of(length)));
    }
    pin(likely_pages);
  }

 private:
  using Page = typename Problem::Page;
  using Product = Scorer<Problem::kHeads>;

  static constexpr u32 kHeads = Problem::kHeads;
  static constexpr u32 kThreads = Problem::kThreads;
  static constexpr u32 kTileKeys = kMmaWaves * kWaveLanes, kTeams = kThreads / kTileKeys;
  static constexpr int kStartCost = 8;  // Of turning to another request, in tiles.

  static_assert(Problem::kMaxQueries * kHeads <= kThreads, "a thread stages each weight");

  struct Shared {
    typename Product::Query queries[Problem::kMaxQueries];
    alignas(16) float weights[kThreads];  // Query after query.
  };

  struct Pages {
    u32 numbers[kRuns];  // For each of a lane's runs.
  };

  // A lane's part of a tile.
  struct Keys {
    Strip chunks;
    float scale;  // This and `exists` are for the key whose logits the lane writes.
    bool exists;
  };

  // A thread's part of a request's queries, on its way to LDS.
  static constexpr u32 kQueryItems = kHeads * kChannels / 16;
  static constexpr u32 kPasses = ceil_div(Problem::kMaxQueries * kQueryItems, kThreads);
  struct Queries {
    u32x4 chunks[kPasses];
    float weight;
  };

  static WS_DEVICE Shared& shared() { return shared_memory<Shared>(); }

  WS_DEVICE int length_of(u32 request) const {
    return larger(Buffer(a_.lengths, 4 * a_.requests).load<int>(4 * request), 0);
  }
  WS_DEVICE int tiles_of(int length) const {
    return ceil_div(smaller(length, a_.width), kTileKeys);
  }
  static WS_DEVICE int cost_of(int tiles) { return tiles ? tiles + kStartCost : 0; }

  // Of the requests from `first` on.
  WS_DEVICE u32 cost_from(u32 first) const {
    if (first >= a_.requests) return 0;
    constexpr u32 kAtOnce = 256;
    int cost = 0;
    for (; first < a_.requests; first += kAtOnce) {
#pragma unroll
      for (u32 n = 0; n < kAtOnce; n += kWaveLanes) {
        cost += cost_of(tiles_of(length_of(first + n + lane_index())));
      }
    }
    return uniform(reduce_neighbours<kWaveLanes>(cost, Sum()));
  }

  // While the lengths are on their way, brings the start of the row of pages into the caches that
  // this workgroup would take if all were equally long.
  WS_DEVICE int prefetch_pages(u32 workgroup) const {
    const u32 request = (u64(2 * workgroup + 1) * a_.requests) / (2 * Problem::kWorkgroups);
    const Buffer row(a_.page_table[request], wave_index() == 0 ? 4 * a_.table_width : 0);
    return row.load<int>(8192 / kWaveLanes * lane_index());
  }

  // Tiles `from` up to `to` of one request.
  WS_DEVICE void score_tiles(u32 request, int length, u32 from, u32 to) const {
    const Buffer table(a_.page_table[request], 4 * a_.table_width);
    u32 tile = from + wave_index() / kMmaWaves;
    const Pages first_pages = look_up(table, tile);
    Pages pages = look_up(table, tile + kTeams);
    const Queries queries = load_queries(request);
    keep_order();
    Keys next = load_keys(first_pages, tile, to);
    stage(queries);
    for (; tile < to; tile += kTeams) {
      Keys keys = next;
      wait_for(keys);
      const Pages later = look_up(table, tile + 2 * kTeams);
      next = load_keys(pages, tile + kTeams, to), pages = later;
      keep_order();
      write_logits(keys, request, length, tile);
    }
  }

  // Here, and not inside the loop over queries, where clang would wait for the next tile too.
  static WS_DEVICE void wait_for(Keys& keys) {
#pragma unroll
    for (auto& run : keys.chunks) pin(run[0]), pin(run[1]);
    pin(keys.scale);
  }

  // A query that does not exist is not read.
  WS_DEVICE Queries load_queries(u32 request) const {
    Queries queries;
    const u32 query_bytes = (kHeads - 1) * a_.q.head_stride + kChannels;
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const u32 item = pass * kThreads + thread_index(), part = item % kQueryItems;
      const u32 query = uniform(item / kQueryItems);
      const Buffer heads(a_.q.data + request * a_.q.request_stride + query * a_.q.query_stride,
                         query < a_.queries ? query_bytes : 0);
      const u32 head = Product::staged_head(part) * u32(a_.q.head_stride);
      queries.chunks[pass] = heads.load<u32x4>(head + 16 * Product::staged_chunk(part));
    }
    const u32 query = smaller<u32>(thread_index() / kHeads, a_.queries - 1);
    queries.weight = a_.weights[request * a_.queries + query][thread_index() % kHeads];
    return queries;
  }

  WS_DEVICE void stage(const Queries& queries) const {
    sync_workgroup();  // The previous request's queries have been read.
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const u32 item = pass * kThreads + thread_index(), query = uniform(item / kQueryItems);
      if (query >= a_.queries) break;
      Product::stage(shared().queries[query], item % kQueryItems, queries.chunks[pass]);
    }
    shared().weights[thread_index()] = queries.weight;
    Product::finish_staging();
    sync_workgroup();
  }

  static constexpr bool kWholeStrips = Page::kSize % kWaveLanes == 0;  // In one page.
  static constexpr bool kWholeRuns = Page::kSize > 1;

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

  static WS_DEVICE Pages look_up(Buffer table, u32 tile) {
    Pages pages;
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      const bool is_new = run == 0 || !kWholeStrips;
      pages.numbers[run] = is_new ? table.load<u32>(4 * column_of(tile, run)) : pages.numbers[0];
    }
    return pages;
  }

  // Every load is issued, even for a tile from `to` on or a page that does not exist: with a
  // branch, the compiler would copy the keys' registers about. Those read nothing, or the cache's
  // start.
  WS_DEVICE Keys load_keys(Pages pages, u32 tile, u32 to) const {
    Keys keys;
    const u8* scale;
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      u32 number = column_of(tile, run) < a_.table_width && tile < to ? pages.numbers[run] : ~0u;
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
      return Buffer(page, exists ? Page::kSize * kChannels : 0).load<u32x4, kCache>(offset);
    } else {
      const auto word = [&](u32 n) { return load<u32>(page + offset + 4 * n); };
      return {word(0), word(1), word(2), word(3)};
    }
  }

  WS_DEVICE void write_logits(const Keys& keys, u32 request, int length, u32 tile) const {
    const u32 offset = sizeof(float) * (first_key(tile) + key_in_strip(lane_quarter()));
    int query = 0;
#pragma unroll 1
    do {
      const float sum =
          Product::score(shared().queries[query], shared().weights + query * kHeads, keys.chunks);
      const int seen = smaller(larger(length - a_.queries + query + 1, 0), a_.width);
      const Buffer row(a_.out[request * a_.queries + query], 4 * seen);
      row.store<Cache::kCoherent>(offset, keys.exists ? sum * keys.scale : -kInfinity);
    } while (++query < a_.queries);
  }

  const LogitsArguments a_;
};

}  // namespace ws::indexer
