// A ragged batch, its requests, and the part of one that a workgroup takes at a time.
//
// A *row* is one head of one query token. A *sweep* takes kSweepRows rows of a request over its
// whole sequence, in KV tiles, and a *segment* is a run of a sweep's tiles.
//
// The shape S gives kHeads (the query heads over one sequence), kPageSize, kTileTokens, kSweepRows,
// and three flags:
//   kCausal      a query does not see the tokens that follow it
//   kUniformQ    every request has max_q_len queries, and there is no qo_indptr
//   kPageTable   request n lists its pages in row n of a table; kv_indptr[n] is then its length
#pragma once

namespace ws::attention {

struct Batch {
  const int* qo_indptr;
  const int* kv_indptr;
  const int* last_page_lens;
  int requests;
  int query_tokens;
  int signed_q_len;  // max_q_len, negated if unsplit: few arguments arrive in registers.
  int listed_pages;  // How far kv_indptr may reach: into the page indices, or else into the cache.
  int table_pitch, table_width;  // With kPageTable, in pages.

  WS_DEVICE int max_q_len() const { return larger(signed_q_len, -signed_q_len); }
  // Whether each sweep stays in one workgroup, so that its bits depend on nothing else.
  WS_DEVICE bool unsplit() const { return signed_q_len < 0; }

  template <class S>
  WS_DEVICE int first_query(u32 index, int later = 0) const {
    return S::kUniformQ ? (index + later) * max_q_len() : load_invariant(qo_indptr + index + later);
  }
};

// A request's entries in the batch's arrays.
template <class S>
struct Bounds {
  int q_begin, q_end;
  int kv_begin, kv_end;
  int last_page;

  WS_DEVICE Bounds(const Batch& batch, u32 index)
      : q_begin(batch.first_query<S>(index)), q_end(batch.first_query<S>(index, 1)) {
    if constexpr (S::kPageTable) {
      const u32 length = load_invariant(batch.kv_indptr + index);
      const u32 pages = (length + S::kPageSize - 1) / S::kPageSize;
      kv_begin = index * batch.table_pitch;
      kv_end = length <= u32(batch.table_width * S::kPageSize) ? kv_begin + int(pages) : -1;
      last_page = length - (pages - 1) * S::kPageSize;
    } else {
      kv_begin = load_invariant(batch.kv_indptr + index);
      kv_end = load_invariant(batch.kv_indptr + index + 1);
      last_page = S::kPageSize == 1 ? 1 : load_invariant(batch.last_page_lens + index);
    }
  }
};

template <class S>
struct Request {
  int first_query;
  int queries;
  int first_page;
  int length;    // In tokens.
  float poison;  // Added to each row sum: 0, or NaN for an invalid request, which reads no cache.

  Request() = default;

  WS_DEVICE Request(const Batch& batch, const Bounds<S>& bounds) {
    const auto [q_begin, q_end, kv_begin, kv_end, last_page] = bounds;
    const bool empty = kv_end == kv_begin;
    first_query = smaller(larger(q_begin, 0), batch.query_tokens);
    queries = smaller(larger(q_end, first_query), batch.query_tokens) - first_query;
    // No short circuits: a branch would keep the loads from being issued together.
    const bool valid =
        (q_begin >= 0) & (q_end <= batch.query_tokens) & (queries <= batch.max_q_len()) &
        (empty | ((0 <= kv_begin) & (kv_begin < kv_end) & (kv_end <= batch.listed_pages) &
                  (u32(last_page) <= S::kPageSize)));
    const bool reads = valid & !empty;
    first_page = reads ? kv_begin : 0;
    length = reads ? (kv_end - kv_begin - 1) * S::kPageSize + last_page : 0;
    poison = valid ? 0 : kNaN;
  }

  // The request that `lane` holds, in all lanes.
  WS_DEVICE Request in_lane(int lane) const {
    Request held;
    held.first_query = read_lane(first_query, lane), held.queries = read_lane(queries, lane);
    held.first_page = read_lane(first_page, lane), held.length = read_lane(length, lane);
    held.poison = bit_cast<float>(read_lane(bit_cast<int>(poison), lane));
    return held;
  }

  WS_DEVICE int rows() const { return queries * S::kHeads; }
  // An empty sequence keeps one tile, wholly masked, so that some workgroup writes its zeros.
  WS_DEVICE int tiles() const { return larger(ceil_div(length, S::kTileTokens), 1u); }
};

template <class S>
struct Segment {
  Request<S> request;
  int first_row;  // Within the request.
  int first_tile;
  int tiles;
  int earlier_tiles;  // Of the workgroup's share.

  WS_DEVICE bool is_whole_sweep() const { return tiles == request.tiles(); }
  WS_DEVICE int rows() const { return smaller(request.rows() - first_row, S::kSweepRows); }
  WS_DEVICE int first_out_row() const { return request.first_query * S::kHeads + first_row; }
  WS_DEVICE int first_token(int tile) const { return (first_tile + tile) * S::kTileTokens; }

  // The request's row behind row `row` of the sweep. Spare rows repeat the last, and are not
  // stored.
  WS_DEVICE u32 request_row(int row) const { return first_row + smaller(row, rows() - 1); }

  // A causal mask aligns the last query with the sequence's end.
  WS_DEVICE int visible_tokens(int row) const {
    if constexpr (!S::kCausal) return request.length;
    return request.length - request.queries + int(request_row(row) / S::kHeads) + 1;
  }
};

}  // namespace ws::attention
