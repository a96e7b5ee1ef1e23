// A *schedule* tells a grouped GEMM how many M tiles there are, what each is, and the tokens of its
// rows.
#pragma once

#include "../bitset_sort.hpp"
#include "../problem.hpp"
#include "tiling.hpp"

namespace ws::moe {

// The M tiles of a list that an earlier launch has written.
template <Tiling kTiling>
struct ListedSchedule {
  const TileList* list;

  WS_DEVICE u32 m_tiles() const { return load_record(list).m_tiles; }

  WS_DEVICE MTile m_tile(u32 index) const {
    return m_tile_of(load_record(list->entries() + index), index, kTiling.rows);
  }
};

// With the tokens from that launch's routes.
template <Tiling kTiling>
struct PreparedSchedule : ListedSchedule<kTiling> {
  static constexpr bool kLoadsTokens = true;

  Routes routes;

  // A function from a row of the M tile to its token plus one, or to zero past the last row.
  WS_DEVICE auto tokens(const MTile& m_tile) const {
    return [&](u32 row) { return routes.fetch<u32>(m_tile.first_row + row, row < m_tile.rows); };
  }
};

// From the workgroup's own sort of up to kTokens tokens.
template <Problem kProblem, Tiling kTiling, u32 kTokens>
struct SortedSchedule {
  using Sort = BitsetSort<kProblem, kTokens, kTiling.threads()>;
  static constexpr bool kLoadsTokens = false;

  struct RunPart : MTile {
    u32 earlier_rows;  // Of its run.
  };

  // For each producer wave, the tokens of its M tile's rows, plus one.
  struct Shared {
    u16 tokens[kTiling.producers][kTiling.rows];
  };

  using Runs = typename Sort::Runs;

  // Rows of bf16 are slow to load, so a shared expert's M tile would finish last. Where it could
  // hold every token, M tiles are therefore half as tall.
  WS_DEVICE explicit SortedSchedule(u32 tokens)
      : most_rows(tokens > kTiling.rows ? kTiling.rows : kTiling.rows / 2),
        runs(tokens > kTiling.rows ? Runs(kTiling.rows) : Runs(kTiling.rows / 2)) {}

  const u32 most_rows;
  const Runs runs;

  WS_DEVICE u32 m_tiles() const { return runs.m_tiles(); }

  WS_DEVICE RunPart m_tile(u32 index) const {
    const ListEntry entry = runs.find(index);
    const MTile m_tile = m_tile_of(entry, index, most_rows);
    return {m_tile, m_tile.first_row - entry.first_row};
  }

  // A lane tests one token in 64 against the expert's bitset, and writes it to its row in LDS.
  WS_DEVICE auto tokens(const RunPart& m_tile) const {
    u16* tokens = shared_memory<Shared>().tokens[wave_index()];
    const auto& words = Sort::set_of(m_tile.expert);
    u32 first_row = -m_tile.earlier_rows;
#pragma unroll
    for (u32 first = 0; first < kTokens; first += kWaveLanes) {
      const u32 high = first + 32 < kTokens ? words[first / 32 + 1] : 0;
      const u64 set = u64(high) << 32 | words[first / 32];
      const u32 row = first_row + count_earlier_lanes(set);
      if (set >> lane_index() & 1 && row < m_tile.rows) tokens[row] = first + lane_index() + 1;
      first_row += count_bits(set);
    }
    sync_wave();
    return [tokens, rows = m_tile.rows](u32 row) -> u32 { return row < rows ? tokens[row] : 0; };
  }
};

}  // namespace ws::moe
