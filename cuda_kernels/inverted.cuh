// An inverted residual block as one kernel: a pointwise expansion, a depthwise convolution and,
// unless something else comes between, the pointwise projection.
//
// A block owns a tile of 4x4 depthwise patches. It holds the narrow input with its halo, and takes
// the wide channels through all three layers 32 at a time, so they never leave the multiprocessor.
#pragma once

#include "depthwise.cuh"
#include "gemm.cuh"

constexpr int CHUNK = 32, PATCHES = 16, INVERTED_THREADS = 128;

// The rows of a matrix that `place` picks.
template <class Source, class Place>
struct PlacedRows : Source {
  Place place;

  GQ_DEVICE typename Source::Row row(i32 batch, i32 index) const {
    return Source::row(batch, place(index));
  }
};

// A tile's output pixels, numbered so that the same pixel of every patch is adjacent.
template <class Patch>
struct PatchOrder {
  ImageTile<4 * Patch::TALL, 4 * Patch::WIDE> tile;

  GQ_DEVICE i32 operator()(u32 row) const {
    const u32 patch = row % PATCHES, pixel = row / PATCHES;
    const u32 y = patch / 4 * Patch::TALL + pixel / Patch::WIDE;
    return tile(y * 4 * Patch::WIDE + patch % 4 * Patch::WIDE + pixel % Patch::WIDE);
  }
};

struct NoProjection {
  using Tile = ::Tile<64, 16, 64, 16, 16, 1, 2>;  // only to give the unused sums a type
  static constexpr int COLUMNS = 0;
};

// With Splits, the blocks along the grid's y share the wide channels, and add up their sums.
template <class ProjectionTile, class Input, class ProjectionEpilogue, bool Splits>
struct Projection {
  using Tile = ProjectionTile;
  using Sums = typename Tile::Sums;
  static constexpr int COLUMNS = Tile::COLUMNS;
  Weights weights;
  ProjectionEpilogue epilogue;
  Split split;

  GQ_DEVICE void load(u8* panel, i32 channel) const {
    Loader<Weights, COLUMNS, CHUNK, INVERTED_THREADS, ProjectionEpilogue::RUN>(weights, 0, 0)
        .load(panel, channel);
  }

  GQ_DEVICE static void multiply(const u8* left, const u8* right, Sums& sums) {
    typename Sums::Left a;
    typename Sums::Right b;
    a.template load_left<CHUNK>(left, Tile::top(), 0);
    b.template load_right<CHUNK>(right, Tile::left(), 0);
    sums.template multiply<Input, i8>(a, b);
  }

  template <class Place>
  GQ_DEVICE void finish(Sums& sums, const Place& place) const {
    if (Splits && !split.join<Tile>(sums)) return;
    PlacedEpilogue<Sums, ProjectionEpilogue, Place> finisher(epilogue, 0, Tile::top(), Tile::left(),
                                                             place);
    finisher.preload_columns();
    finisher.preload_elements();
    finisher.finish(sums);
  }
};

// The input has Steps x 32 channels at most, in rows of Pitch bytes.
template <class A, int Steps, int Pitch, class Expansion, class Patch, class Filtered,
          class Project>
struct Inverted {
  static constexpr bool PROJECTS = Project::COLUMNS > 0;
  static constexpr int HALO_TALL = (4 * Patch::TALL - 1) * Patch::STRIDE_Y + Patch::HEIGHT;
  static constexpr int HALO_WIDE = (4 * Patch::WIDE - 1) * Patch::STRIDE_X + Patch::WIDTH;
  static constexpr int WARP_ROWS = (HALO_TALL * HALO_WIDE + 63) / 64 * 16,
                       HALO_ROWS = 4 * WARP_ROWS;
  // Bytes between expanded pixels, such that the four patches of a warp use different banks.
  static constexpr int PIXEL = Patch::WIDE * Patch::STRIDE_X == 2 ? 48 : 40;
  static constexpr int STAGE_BYTES = CHUNK * (Pitch + Project::COLUMNS);
  static constexpr int INPUT = 3 * STAGE_BYTES, EXPANDED = INPUT + HALO_ROWS * Pitch;
  static constexpr int FILTERED = EXPANDED + HALO_ROWS * PIXEL;
  using Halo = ImageTile<HALO_TALL, HALO_WIDE>;
  using Expanded = WarpSums<WARP_ROWS, CHUNK>;

  Upcoming upcoming;
  A a;
  Weights weights;
  Expansion expansion;
  const u32* filters;
  Filtered filtered;
  Project project;
  Geometry geometry;
  Divisor tiles_across, tiles_down;
  i32 share;  // the wide channels of one block

  // Weights go round three stages: a chunk's projection overlaps the next one's expansion.
  GQ_DEVICE void run() const {
    u8* shared = ptx::shared_memory();
    i32 image = upcoming.block();
    const i32 x = tiles_across.take(image) * 4 * Patch::WIDE;
    const i32 y = tiles_down.take(image) * 4 * Patch::TALL;
    const Extent in = geometry.image,
                 out{geometry.output_height.value, geometry.output_width.value};
    const Halo halo{
        {y * Patch::STRIDE_Y - geometry.before.y, x * Patch::STRIDE_X - geometry.before.x},
        in,
        image * in.y * in.x};
    const PatchOrder<Patch> outputs{{{y, x}, out, image * out.y * out.x}};
    const i32 first = blockIdx.y * share, end = min(first + share, expansion.columns);

    load_weights(shared, first);
    await_inputs(upcoming);
    const PlacedRows<A, Halo> pixels{a, halo};
    Loader<PlacedRows<A, Halo>, HALO_ROWS, Pitch, INVERTED_THREADS, 2>(pixels, 0, 0)
        .load(shared + INPUT, 0);
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    ptx::sync_block();

    typename Project::Tile::Sums sums;
    u32 stage = 0;
#pragma unroll 1
    for (i32 chunk = first; chunk < end; chunk += CHUNK) {
      const u32 next = stage == 2 * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
      if (chunk + CHUNK < end) load_weights(shared + next, chunk + CHUNK);
      ptx::cp_async_commit();
      const i32 channel = chunk + threadIdx.x % 8 * 4;
      const Patch patch(filters, expansion.columns, min(channel, expansion.columns - 4));
      const auto columns = filtered.load_columns(filtered.cursor(0, 0, channel));
      expand(shared + stage, halo, chunk);
      ptx::sync_block();
      filter(patch, columns, outputs, channel);
      ptx::cp_async_wait<0>();
      ptx::sync_block();
      if constexpr (PROJECTS)
        project.multiply(shared + FILTERED, shared + stage + CHUNK * Pitch, sums);
      stage = next;
    }
    if constexpr (PROJECTS) project.finish(sums, outputs);
  }

  GQ_DEVICE void load_weights(u8* stage, i32 chunk) const {
    Loader<Weights, CHUNK, Pitch, INVERTED_THREADS, Expansion::RUN>(weights, 0, chunk)
        .load(stage, 0);
    if constexpr (PROJECTS) project.load(stage + CHUNK * Pitch, chunk);
  }

  // Pixels outside the image get the depthwise layer's padding.
  GQ_DEVICE void expand(const u8* panel, const Halo& halo, i32 chunk) const {
    u8* shared = ptx::shared_memory();
    const int top = threadIdx.x / 32 * WARP_ROWS;
    PlacedEpilogue<Expanded, Expansion, Halo> finisher(expansion, 0, top, chunk, halo);
    finisher.preload_columns();
    finisher.preload_elements();
    const i32 own = chunk + Expanded::template column<8>(0), channels = expansion.columns;
    const u32 fill[] = {Patch::fill_at(filters, channels, min(own, channels - 4)),
                        Patch::fill_at(filters, channels, min(own + 4, channels - 4))};
    Expanded sums;
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      typename Expanded::Left left;
      typename Expanded::Right right;
      left.template load_left<Pitch>(shared + INPUT, top, step * MMA_DEPTH);
      right.template load_right<Pitch>(panel, 0, step * MMA_DEPTH);
      sums.template multiply<typename A::Element, i8>(left, right);
    }
    finisher.finish(sums, [&](int row, int column, const typename Expansion::Cursor& at,
                              const typename Expansion::Results& results) {
      const auto run = results.passed();
      *reinterpret_cast<uint2*>(shared + EXPANDED + row * PIXEL + (column - chunk)) =
          make_uint2(at.inside ? run.words[0] : fill[0], at.inside ? run.words[1] : fill[1]);
    });
  }

  GQ_DEVICE void filter(const Patch& patch, const typename Filtered::Columns& columns,
                        const PatchOrder<Patch>& outputs, i32 channel) const {
    u8* shared = ptx::shared_memory();
    const u32 index = threadIdx.x / 8, byte = threadIdx.x % 8 * 4;
    const u32 corner = index / 4 * Patch::TALL * Patch::STRIDE_Y * HALO_WIDE +
                       index % 4 * Patch::WIDE * Patch::STRIDE_X;
    const u8* pixels = shared + EXPANDED + corner * PIXEL + byte;
    patch.convolve(
        [&](int y, int x) {
          return *reinterpret_cast<const u32*>(pixels + (y * HALO_WIDE + x) * PIXEL);
        },
        [&](int y, int x, const i32* sums) {
          const int first_row = (y * Patch::WIDE + x) * PATCHES;
          const auto at = filtered.cursor(0, outputs(first_row + index), channel);
          const auto results = filtered.compute(columns, filtered.load_elements(at), sums);
          filtered.store(at, results);
          if constexpr (PROJECTS) {
            u8* target = shared + FILTERED + first_row * CHUNK + swizzled<CHUNK>(index, byte);
            results.passed().template write<4>(0, target);
          }
        });
  }
};
